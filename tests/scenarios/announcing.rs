//! One node answers for a VIP on its subnet, and says so when it takes it.

use std::collections::BTreeSet;

use lab::{Attach, Config, Lab, Node, ROUTED_VIPS, Service, VIPS, wait_until};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::moving::Flows;

in_both_modes!(one_node_answers_and_its_successor_announces_itself);

fn mac_text(node: &Node) -> String {
    node.device("eth0").1.map(|octet| format!("{octet:02x}")).join(":")
}

fn one_node_answers_and_its_successor_announces_itself(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    // The router never asks again, so only an announcement can change its mind.
    for family in ["ipv4", "ipv6"] {
        lab.router.sysctl(&format!("{family}/neigh/eth0/base_reachable_time_ms"), "3600000");
        lab.router.sysctl(&format!("{family}/neigh/eth0/delay_first_probe_time"), "3600");
    }
    let flows = Flows::open(&lab.client, VIPS, 10);

    for vip in VIPS {
        let router_believes =
            |node: &Node| lab.router.run(&format!("ip neigh show {vip}")).contains(&mac_text(node));
        let only = |node: &Node| BTreeSet::from([node.name().to_owned()]);
        let first = lab.owner(vip);
        assert_eq!(lab.responders(vip), only(first));

        // Its agent hangs. Its datapath must yield the address without that agent's help.
        first.agent.signal(Signal::SIGSTOP);
        let others = || lab.nodes.iter().filter(|node| node.name() != first.name());
        let second = lab::wait_for("another node to take over", || {
            others().find(|node| router_believes(node))
        });
        wait_until("the old owner to fall silent", || lab.responders(vip) == only(second));
        flows.check();

        first.agent.signal(Signal::SIGCONT);
        lab.settle();
        let last = lab.owner(vip);
        wait_until("one node to answer again", || {
            lab.responders(vip) == only(last) && router_believes(last)
        });
        flows.check();
    }
}

#[test]
fn a_pool_says_whether_its_addresses_are_announced() {
    let lab = Lab::start(Config { nodes: 2, ..Attach::Native.into() });
    let pods = lab.pods([0, 1]);
    lab.declare_pool(
        "near",
        json!({"addresses": ["192.0.2.200/32", "2001:db8::200/128"], "announce": "Routed"}),
    );
    lab.declare_pool(
        "far",
        json!({"addresses": ["203.0.113.0/24", "2001:db8:2::/64"], "announce": "Layer2"}),
    );
    let local = Service::web(&pods).set("externalTrafficPolicy", "Local");
    lab.apply(&local.clone().at("near", VIPS));
    lab.apply(&local.at("far", ROUTED_VIPS));

    for vip in VIPS {
        assert!(lab.agents().all(|agent| agent.owner(vip).is_none()));
        assert!(lab.neighbour.is_ignored_by(vip));
        for (node, pod) in lab.nodes.iter().zip(&pods) {
            lab.router.ip(&format!("route replace {vip} via {}", node.address_like(vip)));
            assert_eq!(lab.client.spread(vip, 20), [(pod.name.clone(), 20)].into());
        }
    }
    for vip in ROUTED_VIPS {
        for host in [&lab.router, &lab.neighbour] {
            host.ip(&format!("route add {vip} dev eth0"));
        }
        assert_eq!(lab.responders(vip), [lab.owner(vip).name().to_owned()].into());
        assert_eq!(lab.client.spread(vip, 40).len(), 2);
    }
}
