//! One node answers for a VIP on its subnet, and says so when it takes it: by gratuitous ARP,
//! or by an unsolicited neighbour advertisement.

use std::time::{Duration, Instant};

use lab::{Attach, Config, Lab, Node, ROUTED_VIPS, Service, VIPS, scaled, scenario, wait_until};
use serde_json::json;

/// The router never asks again, so only an announcement can change its mind.
fn with_a_router_that_never_asks(config: impl Into<Config>) -> Lab {
    let lab = Lab::start(config);
    for family in ["ipv4", "ipv6"] {
        lab.router.sysctl(&format!("{family}/neigh/eth0/base_reachable_time_ms"), "3600000");
        lab.router.sysctl(&format!("{family}/neigh/eth0/delay_first_probe_time"), "3600");
    }
    lab.apply(&Service::web([&lab.host_network_pod(0)]));
    lab
}

/// "The router misses the gratuitous ARP" (metallb/metallb#2910).
#[scenario(native)]
fn a_router_that_misses_the_first_gratuitous_arps_hears_a_later_one(attach: Attach) {
    let (lab, vip) = (with_a_router_that_never_asks(attach), VIPS[0]);
    let first = lab.owner(vip);
    assert!(lab.client.can_ping(vip));

    let forms = ["request", "reply"].map(|form| {
        format!("oifname router-port arp operation {form} arp saddr ip {vip} arp daddr ip {vip}")
    });
    lab.drop_at_the_switch(&forms);
    lab.power_off(first);
    let (second, taken) = (lab.successor(vip, first), Instant::now());
    wait_until("three announcements of each form", || {
        lab.dropped().iter().all(|&count| count >= 3)
    });
    assert!(taken.elapsed() > Duration::from_secs(1), "they came all at once");
    assert!(lab.router.believes(vip, first), "the router needs no announcement");

    lab.drop_at_the_switch(&[]);
    wait_until("the router to hear", || lab.router.believes(vip, second));
}

#[scenario(tc)]
fn an_owner_announces_a_new_mac_address_and_a_link_that_is_back(attach: Attach) {
    let lab = with_a_router_that_never_asks(Config { nodes: 1, ..attach.into() });
    let node = &lab.nodes[0];
    let wait_for_the_router = || {
        wait_until("the router to hear", || VIPS.iter().all(|&vip| lab.router.believes(vip, node)))
    };
    assert!(VIPS.iter().all(|&vip| lab.client.can_ping(vip)));
    // What is left of the first burst has fewer.
    lab.drop_at_the_switch(
        &["02:00:00:00:aa:01", &node.mac()]
            .map(|mac| format!("oifname neighbour-port arp operation reply ether saddr {mac}")),
    );
    wait_until("the first burst to slacken", || lab.dropped()[1] >= 3);
    node.ip("link set eth0 address 02:00:00:00:aa:01");
    wait_for_the_router();
    wait_until("a new burst", || lab.dropped()[0] >= 3);

    lab.set_link(node, false);
    wait_until("it to let go", || VIPS.iter().all(|&vip| node.agent.owner(vip).is_none()));
    for vip in VIPS {
        lab.router.ip(&format!("neigh replace {vip} dev eth0 lladdr 02:00:00:00:aa:02 nud stale"));
    }
    lab.set_link(node, true);
    wait_for_the_router();
}

#[scenario(tc)]
fn a_switch_that_forgets_quickly_keeps_an_idle_owner(attach: Attach) {
    let flags = vec!["--announce-interval=300ms"];
    let lab = with_a_router_that_never_asks(Config { nodes: 1, flags, ..attach.into() });
    let (node, vip) = (&lab.nodes[0], VIPS[0]);
    let is_known = || lab.switch.run("bridge fdb show br switch").contains(&node.mac());
    assert!(lab.client.can_ping(vip));
    lab.switch.ip(
        "link set switch type bridge ageing_time 200\nlink set n1-port type bridge_slave flood off",
    );

    lab.drop_at_the_switch(&[format!(
        "oifname neighbour-port arp operation reply arp saddr ip {vip}"
    )]);
    wait_until("more announcements than a burst has, and twice the switch's memory", || {
        lab.dropped()[0] >= 9
    });
    assert!(is_known() && lab.client.can_ping(vip));

    node.agent.kill();
    wait_until("the switch to forget a node that announces nothing", || !is_known());
    assert!(lab.client.is_ignored_by(vip));
}

/// "The IPv6 VIP cannot be resolved or does not fail over" (cilium/cilium#44311).
#[scenario(native)]
fn an_ipv6_vip_is_found_and_followed_through_a_snooping_switch(attach: Attach) {
    let (lab, vip) = (with_a_router_that_never_asks(Config { nodes: 2, ..attach.into() }), VIPS[1]);
    lab.switch.ip("link set switch type bridge mcast_snooping 1 mcast_query_response_interval 20 mcast_startup_query_interval 50 mcast_query_interval 50 mcast_querier 1");
    for host in ["router", "neighbour", "n1", "n2"] {
        lab.switch.ip(&format!("link set {host}-port type bridge_slave mcast_flood off"));
    }
    let has_joined = |node: &Node| {
        let entry = format!("port {}-port grp ff02::1:ff00:200", node.name());
        lab.switch.run("bridge mdb show").contains(&entry)
    };
    let is_found_afresh = || {
        lab.neighbour.ip("neigh flush dev eth0");
        lab.neighbour
            .command("ping")
            .args(["-c1", "-W1", &vip.to_string()])
            .output()
            .unwrap()
            .status
            .success()
    };

    let first = lab.owner(vip);
    wait_until("the owner to be found", || has_joined(first) && is_found_afresh());
    assert!(lab.client.can_ping(vip));
    lab.power_off(first);
    let (off, second) = (Instant::now(), lab.successor(vip, first));
    wait_until("the router to hear", || lab.router.believes(vip, second));
    // The second announcement would come later.
    assert!(off.elapsed() < scaled(Duration::from_millis(1700)), "{:?}", off.elapsed());

    second.agent.kill();
    assert!(second.run("ip maddr show dev eth0").contains("ff02::1:ff00:200"));
    wait_until("its datapath alone to be found", is_found_afresh);
    second.ip("neigh flush proxy dev eth0");
    wait_until("a node outside the group not to be", || !has_joined(second) && !is_found_afresh());
}

#[scenario(native)]
fn a_pool_says_whether_its_addresses_are_announced(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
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
