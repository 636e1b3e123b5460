//! Octavia's pool settings: weights, backups, admin state, description and tags.

use std::io::ErrorKind;

use lab::{Attach, Lab, Service, VIPS, scenario};

use crate::backend_changes::Flows;

#[scenario(tc)]
fn weights_set_the_shares_and_zero_drains(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    let flows = Flows::open(&lab.client, VIPS, 20);

    let weighted = Service::web(&pods).ask("weights", "n1=3, 10.244.3.0/24=0, fd00:3::/64=0");
    let shares = |vip, count| {
        let held = lab.client.connect_many(vip, count, |stream| stream);
        pods.each_ref()
            .map(|pod| held.iter().filter(|stream| stream.greeting.pod == pod.name).count())
    };
    lab.apply(&weighted);
    flows.check();
    for vip in VIPS {
        // Five standard deviations.
        assert!(matches!(shares(vip, 400), [257..=343, _, 0]));
    }
    drop(flows);
    lab.apply(&weighted.clone().ask("method", "round-robin"));
    assert_eq!(VIPS.map(|vip| shares(vip, 40)), [[30, 10, 0]; 2]);

    lab.apply(&weighted.ask("method", "least-connections"));
    for vip in VIPS {
        let _busy: Vec<_> = lab.neighbour.connect_many(vip, 4, |stream| stream);
        assert!(matches!(shares(vip, 40), [29..=31, _, 0]));
    }
}

#[scenario(tc)]
fn a_pool_that_is_down_takes_nothing_new(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 2, ..attach.into() });
    let service =
        Service::web(&lab.pods([0, 1])).ask("description", "The shop").ask("tags", "web, eu");
    lab.apply(&service);
    let open = VIPS.map(|vip| (lab.client.connect(vip).unwrap(), lab.client.udp(vip).connected()));
    open.iter().for_each(|(_, flow)| drop(flow.greet().unwrap()));
    assert!(lab.nodes[0].agent.describe().contains("  The shop\n  tags: eu, web\n"));

    lab.apply(&service.clone().ask("admin-state", "down"));
    for (vip, (stream, flow)) in VIPS.into_iter().zip(&open) {
        assert_eq!(lab.client.connect(vip).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(flow.greet().unwrap_err().kind(), ErrorKind::ConnectionRefused);
        stream.echo(1_000).unwrap();
    }
    assert!(lab.nodes[0].agent.describe().contains("admin state is down"));
    lab.apply(&service.ask("admin-state", "up"));
    Flows::open(&lab.client, VIPS, 2).check();
}
