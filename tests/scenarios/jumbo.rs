//! An MTU of 9000, which makes XDP see a frame in pieces.

use lab::{Attach, Config, Lab, Pod, ROUTED_VIPS, Service, scenario};

use crate::backend_changes::Flows;

#[scenario(both)]
fn jumbo_frames_pass_from_the_start(attach: Attach) {
    let lab = Lab::wire(Config { nodes: 2, ..attach.into() });
    let pods = lab.pods([0, 1]);
    lab.raise_mtu(&pods);
    serve(&lab, &pods);
    lab.assert_carries_jumbo_frames(&pods);
    assert_mode_is_as_asked(&lab);
}

#[scenario(native)]
fn jumbo_frames_pass_once_the_mtu_is_raised(attach: Attach) {
    let lab = Lab::wire(Config { nodes: 2, ..attach.into() });
    let pods = lab.pods([0, 1]);
    serve(&lab, &pods);
    let flows = Flows::open(&lab.client, ROUTED_VIPS, 5);
    lab.raise_mtu(&pods);
    lab.assert_carries_jumbo_frames(&pods);
    flows.check();
    assert_mode_is_as_asked(&lab);
}

fn serve(lab: &Lab, pods: &[Pod]) {
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    lab.apply(&Service::web(pods).at("web", ROUTED_VIPS));
    lab.route_vips_to(0);
}

fn assert_mode_is_as_asked(lab: &Lab) {
    let expected = match lab.config.attach {
        Attach::Native => serde_json::json!([{"name": "eth0", "mode": "native"}]),
        Attach::Tc => {
            serde_json::json!([{"name": "eth0", "mode": "tc", "reason": "asked for with --attach tc"}])
        }
    };
    lab.agents().for_each(|agent| assert_eq!(agent.status()["interfaces"], expected));
}
