//! `penstock drain`.

use std::{process::Output, thread};

use lab::{Attach, Config, Lab, Service, VIPS, scenario, wait_until};
use serde_json::{Value, json};

use crate::failover::on;

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[scenario(native)]
fn a_drain_moves_what_is_new_waits_for_the_rest_and_can_be_undone(attach: Attach) {
    let (lab, vip) = (Lab::start(attach), VIPS[0]);
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods).ask("method", "round-robin"));
    let (node, mut streams) = (lab.owner(vip), lab.client.connect_many(vip, 12, |stream| stream));
    let own = &on(&pods, node).name;
    let is_served_here = || lab.client.spread(vip, 12).contains_key(own);

    let Output { status, stdout, stderr } = node.agent.penstock(&["drain", "--timeout=2s"]);
    assert_eq!(status.code(), Some(1));
    assert!(text(&stdout).starts_with("   0s  "), "{}", text(&stdout));
    assert!(
        text(&stderr).contains("0 addresses, 0 backends in rotation and 4 flows"),
        "{}",
        text(&stderr)
    );
    assert_ne!(lab.owner(vip).name(), node.name());
    assert!(!is_served_here());
    streams.iter().for_each(|stream| stream.echo(5_000).unwrap());

    node.agent.stop();
    node.agent.start();
    assert!(node.agent.describe().contains(": draining"));
    let printed = node.agent.penstock(&["status", "--output=json"]).stdout;
    assert_eq!(serde_json::from_slice::<Value>(&printed).unwrap()["draining"], true);
    let Output { status, stdout, .. } = thread::scope(|scope| {
        let drain = scope.spawn(|| node.agent.penstock(&["drain", "--output=json"]));
        streams.retain(|stream| stream.greeting.pod != *own);
        drain.join().unwrap()
    });
    assert!(status.success());
    assert_eq!(
        serde_json::from_slice::<Value>(&stdout).unwrap(),
        json!({"node": node.name(), "draining": true, "drained": true, "addresses": 0, "backends": 0, "flows": 0, "obstacle": null})
    );

    assert!(node.agent.penstock(&["drain", "--undo"]).status.success());
    node.agent.kill();
    node.agent.start();
    wait_until("its pod to be back", is_served_here);
    streams.iter().for_each(|stream| stream.echo(5_000).unwrap());
}

#[scenario(tc)]
fn the_only_node_goes_on_serving_and_says_why(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    lab.apply(&Service::web(&lab.pods([0])));
    let Output { status, stderr, .. } = lab.nodes[0].agent.penstock(&["drain", "--timeout=1500ms"]);
    assert!(!status.success() && text(&stderr).contains("no other node can take its addresses"));
    VIPS.into_iter().for_each(|vip| drop(lab.client.connect(vip).unwrap()));
}
