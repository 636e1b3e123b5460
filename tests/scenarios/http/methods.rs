//! A Service's policies hold for an HTTP pool as for any other.

use std::{collections::BTreeMap, io::Write, net::IpAddr};

use lab::{Attach, Config, Lab, Service, VIPS, scenario, wait_until};

use super::{SERVER_PORT, curl, events, nginx, pool, serve, url, wire};

const VIP: IpAddr = VIPS[0];

/// How many of 12 requests on one connection each pod gets.
fn shares(lab: &Lab) -> Vec<usize> {
    let mut shares = BTreeMap::new();
    for seen in curl(&lab.client, &[&url(VIP, "/[1-12]")]) {
        *shares.entry(seen["pod"].to_string()).or_default() += 1;
    }
    shares.into_values().collect()
}

#[scenario(native)]
fn methods_weights_health_and_the_limit_apply(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let pods = lab.pods([0, 1, 1]);
    let [_first, _second, third] = pods.each_ref().map(nginx);
    let service = pool(&pods).ask("health-protocol", "none");
    let in_turn = service.clone().ask("method", "ROUND_ROBIN");

    let by_address = || {
        let ask = |alias: &IpAddr| {
            curl(&lab.client, &["--interface", &alias.to_string(), &url(VIP, "/")])
        };
        Vec::from_iter(lab.aliases(VIP)[..8].iter().map(|alias| ask(alias)[0]["pod"].clone()))
    };
    lab.apply(&Service::web(&pods).to_port(SERVER_PORT).ask("method", "SOURCE_IP"));
    let in_the_kernel = by_address();
    serve(&lab, &service.clone().ask("method", "SOURCE_IP"));
    assert_eq!(by_address(), in_the_kernel);

    serve(&lab, &in_turn);
    assert_eq!(shares(&lab), [4, 4, 4]);
    let weights = format!("{}=3,{}=0", pods[0].addresses[0], pods[2].addresses[0]);
    serve(&lab, &in_turn.clone().ask("weights", &weights));
    assert_eq!(shares(&lab), [9, 3]);
    serve(&lab, &in_turn.clone().ask("persistence", "SOURCE_IP"));
    assert_eq!(shares(&lab), [12]);

    serve(&lab, &service.clone().ask("method", "LEAST_CONNECTIONS"));
    assert_eq!(shares(&lab), [4, 4, 4]);
    let busy = pods[2].listen(SERVER_PORT + 1);
    let mut mixed = service.clone().ask("method", "LEAST_CONNECTIONS").to_port(SERVER_PORT + 1);
    mixed = mixed.with(&pods[1..]);
    let calm = pods[1].listen(SERVER_PORT + 1);
    serve(&lab, &mixed.clone().with(&pods[2..]));
    let mut waiting = lab.client.dial(VIP).unwrap();
    waiting.write_all(wire::GET).unwrap();
    let held = busy.accept().unwrap();
    serve(&lab, &mixed);
    for _ in 0..4 {
        let mut client = wire::ask(&lab, wire::GET);
        wire::answer(&calm, b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");
        assert_eq!(wire::status(&mut client), 204);
    }
    drop(held);
    assert_eq!(wire::status(&mut waiting), 502);
    drop(waiting);

    serve(&lab, &in_turn);
    drop(third);
    assert_eq!(shares(&lab), [6, 6]);
    let retries = events(&lab, "retry");
    assert!(retries > 0);
    let probed = in_turn.ask("health-protocol", "tcp").ask("health-interval", "100ms");
    serve(&lab, &probed);
    wait_until("the probes to tell", || lab.agents().all(|agent| agent.in_rotation(VIP) == 2));
    assert_eq!((shares(&lab), events(&lab, "retry")), (vec![6, 6], retries));

    serve(&lab, &probed.ask("connection-limit", "1"));
    let mut only = wire::ask(&lab, wire::GET);
    assert_eq!(wire::status(&mut only), 200);
    assert!(lab.client.is_ignored_by(VIP));
    drop(only);
    assert_eq!(shares(&lab), [6, 6]);
}
