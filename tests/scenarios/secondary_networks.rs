//! "Replies leave by the wrong NIC, or rp_filter drops them" (metallb/metallb#533).

use std::{io::ErrorKind, net::IpAddr};

use lab::{Attach, Config, Lab, PORT, Pod, ROUTED_VIPS, Service, VIPS, manifests, scenario};

use crate::hairpin::check;

/// Plugs the router and each node's `eth1` into a second switch, on which the router has the subnets
/// of [`ROUTED_VIPS`]. The default routes stay on `eth0`, and the router checks reverse paths.
pub fn with_a_secondary_network(attach: Attach, nodes_have_addresses: bool) -> Lab {
    let lab = wire_a_secondary_network(attach, nodes_have_addresses);
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    lab
}

fn wire_a_secondary_network(attach: Attach, nodes_have_addresses: bool) -> Lab {
    let lab = Lab::wire(Config { nodes: 2, flags: vec!["--interface=eth0,eth1"], ..attach.into() });
    lab.switch.ip("link add secondary type bridge mcast_snooping 0\nlink set secondary up");
    for (host, number) in [(&lab.router, 254), (&lab.nodes[0], 11), (&lab.nodes[1], 12)] {
        let name = &host.name;
        lab.switch.ip(&format!("link add {name}-second type veth peer name eth1 netns {name}\nlink set {name}-second master secondary up"));
        host.ip("link set eth1 up");
        if attach == Attach::Native {
            lab.switch.run(&format!("ethtool -K {name}-second tx off gro on"));
        }
        if nodes_have_addresses || name == "router" {
            host.ip(&format!(
                "addr add 203.0.113.{number}/24 dev eth1\naddr add 2001:db8:2::{number}/64 dev eth1"
            ));
        }
    }
    // IPv6 has no `rp_filter`.
    lab.router.nft("table ip6 strict { chain input { type filter hook prerouting priority 0; ip6 saddr 2001:db8::/32 meta l4proto { tcp, udp } fib saddr . iif oif missing drop; }; }\n");
    lab
}

/// With a backend on either node, so that one is local to the entry node and one is not.
fn serves(lab: &Lab, vips: [IpAddr; 2]) {
    let settings = || {
        Vec::from_iter(lab.nodes.iter().map(|node| {
            [
                "ip rule",
                "ip -6 rule",
                "grep -r . /proc/sys/net/ipv4/conf/all /proc/sys/net/ipv4/conf/eth1",
            ]
            .map(|line| node.run(line))
        }))
    };
    let (before, pods) = (settings(), lab.pods([0, 1]));
    let service = |backend: &Pod| Service::web([backend]).at("web", vips);
    for backend in pods.iter().chain(&[0, 1].map(|node| lab.host_network_pod(node))) {
        lab.apply(&service(backend));
        for vip in vips {
            [&lab.client, &pods[0], &pods[1]].iter().for_each(|client| check(client, vip, backend));
            let large = vec![b'='; 9_000];
            assert!(lab.client.udp(vip).exchange(&large).unwrap() == large);
            assert_eq!(
                lab.client.connect_from(0, (vip, PORT + 1).into()).unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );

            let forgotten = lab.client.connect(vip).unwrap();
            lab.nodes.iter().for_each(|node| node.lose_flows());
            assert_eq!(forgotten.echo(100).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    }
    lab.apply(&service(&pods[0]).with(&pods).ask("method", "round-robin"));
    vips.iter().for_each(|&vip| assert_eq!(lab.client.spread(vip, 4).len(), 2));
    assert_eq!(settings(), before);
    lab.assert_no_drops_but(&["closed_port", "unknown_flow"]);
}

#[scenario(tc)]
fn a_vip_works_on_an_uplink_with_no_address(attach: Attach) {
    let lab = with_a_secondary_network(attach, false);
    serves(&lab, ROUTED_VIPS);
    // The first network's VIPs go on using that.
    let [backend] = lab.pods([1]);
    lab.apply(&Service::web([&backend]).at("main", VIPS));
    VIPS.iter().for_each(|&vip| check(&lab.client, vip, &backend));
}

#[scenario(native)]
fn a_vip_works_on_a_second_subnet(attach: Attach) {
    serves(&with_a_secondary_network(attach, true), ROUTED_VIPS);
}

#[scenario(tc)]
fn a_vip_may_be_routed_over_a_secondary_network(attach: Attach) {
    let lab = with_a_secondary_network(attach, true);
    lab.router
        .ip("route add 100.64.0.1 via 203.0.113.11\nroute add 2001:db8:3::1 via 2001:db8:2::11");
    serves(&lab, ["100.64.0.1", "2001:db8:3::1"].map(|vip| vip.parse().unwrap()));
}

/// XDP could send such a request straight back out, and would not note how it came.
#[scenario(native)]
fn the_tunnel_may_share_the_secondary_network_with_the_clients(attach: Attach) {
    let lab = wire_a_secondary_network(attach, true);
    let nodes = manifests::nodes(&lab.nodes, [true; 2]);
    let nodes = nodes.replace("192.0.2.", "203.0.113.").replace("2001:db8::", "2001:db8:2::");
    lab.write("nodes.json", &nodes);
    lab.start_agents();
    for backend in &lab.pods([0, 1]) {
        lab.apply(&Service::web([backend]).at("web", ROUTED_VIPS));
        ROUTED_VIPS.iter().for_each(|&vip| check(&lab.client, vip, backend));
    }
}
