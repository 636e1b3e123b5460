//! Which nodes take a Service's traffic from outside.

use lab::{Attach, Lab, Netns, ROUTED_VIPS, Service, VIPS, scenario};
use serde_json::json;

use crate::methods::pods_met;

fn distinct(client: &Netns, vip: std::net::IpAddr) -> Vec<String> {
    std::collections::BTreeSet::from_iter(pods_met(client, vip, 60)).into_iter().collect()
}

#[scenario(native)]
fn only_selected_nodes_take_traffic_from_outside(attach: Attach) {
    let lab = Lab::start(attach);
    let [pods @ .., other] = lab.pods([0, 1, 2, 0]);
    for (node, labels) in
        lab.nodes.iter().zip([json!({"zone": "a"}), json!({"zone": "b", "edge": "yes"}), json!({})])
    {
        *node.labels.lock().unwrap() = labels;
    }
    lab.declare_nodes(&lab.nodes);

    for (key, selector, chosen) in [
        ("oci.oraclecloud.com/node-label-selector", "zone in (a, b), !edge", 0),
        ("loadbalancer.openstack.org/node-selector", "zone=b,edge=", 1),
        ("oci-network-load-balancer.oraclecloud.com/node-label-selector", "zone notin (a,b)", 2),
    ] {
        for (policy, outside) in [("Cluster", &pods[..]), ("Local", &pods[chosen..=chosen])] {
            let service =
                Service::web(&pods).annotate(key, selector).set("externalTrafficPolicy", policy);
            lab.apply(&service);
            lab.apply(&service.at("routed", ROUTED_VIPS));
            lab.route_vips_to(chosen);
            for vip in VIPS {
                assert_eq!(lab.owner(vip).name(), lab.nodes[chosen].name(), "{selector}");
            }
            for vip in VIPS.into_iter().chain(ROUTED_VIPS) {
                assert!(
                    distinct(&lab.client, vip).iter().eq(outside.iter().map(|pod| &pod.name)),
                    "{selector}, {policy}"
                );
                for client in [&other.netns, &lab.nodes[(chosen + 1) % 3]] {
                    assert_eq!(distinct(client, vip).len(), 3, "inside, every pod serves");
                    (0..10).for_each(|_| drop(client.udp(vip).greet().unwrap()));
                }
            }
        }
        let drops = lab.count(["drops", "excluded"]);
        lab.route_vips_to((chosen + 1) % 3);
        assert!(ROUTED_VIPS.iter().all(|&vip| lab.client.is_ignored_by(vip)));
        assert!(lab.count(["drops", "excluded"]) >= drops + 2);
    }
}
