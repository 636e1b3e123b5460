//! A UDP client that never changes its port follows its pod's replacement.

use std::time::Duration;

use lab::{
    kubernetes::{Cluster, Server},
    wait_until,
};
use serde_json::json;

/// "should be able to preserve UDP traffic when server pod cycles for a LoadBalancer service on
/// different nodes"
#[test]
fn a_flow_moves_to_a_new_pod_on_another_node() {
    replace_the_pod(0, 1);
}

/// "should be able to preserve UDP traffic when server pod cycles for a LoadBalancer service on
/// the same nodes"
#[test]
fn a_flow_moves_to_a_new_pod_on_the_same_node() {
    replace_the_pod(2, 2);
}

fn replace_the_pod(old_node: usize, new_node: usize) {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let vips = namespace.expose(&[], json!({}), json!({}));
    let flows: Vec<_> = vips.iter().map(|&vip| cluster.lab.client.udp(vip)).collect();
    for flow in &flows {
        flow.socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        // Whatever a datagram leaves behind while there is no pod must not trap the flow.
        flow.greet().unwrap_err();
    }
    let wait_for_answers_of = |pod: &str| {
        wait_until(&format!("{pod} to answer"), || {
            flows.iter().all(|flow| flow.greet().is_ok_and(|greeting| greeting.pod == pod))
        });
    };

    let [old] = namespace.run([Server::on(old_node)]);
    wait_for_answers_of(&old.name);
    let [new] = namespace.run([Server::on(new_node)]);
    namespace.wait_until_served("web", &[old.clone(), new.clone()]);
    // Another pod is no reason to move.
    wait_for_answers_of(&old.name);
    namespace.delete(&format!("pods/{}", old.name));
    wait_for_answers_of(&new.name);
}
