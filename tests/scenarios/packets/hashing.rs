//! Which fields of a first packet choose its backend.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use lab::{Attach, Config, Lab, PORT, Service, VIPS, frames::Wire, programs::Fate, scenario};

#[scenario(both)]
fn each_method_hashes_its_own_tuple(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (pods, node) = (lab.pods([0, 0, 0]), &lab.nodes[0]);
    let (hook, dst_mac) = (node.ingress(attach), node.device("eth0").1);
    // Each flow has a port of its own, so that none is known already.
    let mut ports = 40_000..;
    for (method, ports_count, protocol_counts) in
        [("TWO_TUPLE", false, false), ("THREE_TUPLE", false, true), ("FIVE_TUPLE", true, true)]
    {
        lab.apply(&Service::web(&pods).hashing(method));
        for vip in VIPS {
            let mut pod_of = |client: IpAddr, frame: fn(Wire) -> Vec<u8>| {
                let from = SocketAddr::new(client, ports.next().unwrap());
                let wire = Wire { dst_mac, ..Wire::between(from, (vip, PORT)) };
                let fate = hook.run(&frame(wire));
                let is_for = |pod: &lab::Pod| {
                    let dst = (pod.address_like(vip), lab::TARGET_PORT).into();
                    fate == Fate::Passed(frame(Wire { dst, ..wire }))
                };
                pods.iter().position(is_for).unwrap_or_else(|| panic!("{fate:?}"))
            };
            let (mut reached, mut by_port, mut by_protocol) = (BTreeSet::new(), false, false);
            let prefix = if vip.is_ipv4() { "198.51.100." } else { "2001:db8:1::" };
            for client in (20..50).map(|n| format!("{prefix}{n}").parse().unwrap()) {
                let tcp = [(); 4].map(|()| pod_of(client, |it| it.tcp("S", 1, 0, &[], b"")));
                by_port |= tcp.iter().any(|pod| *pod != tcp[0]);
                by_protocol |= pod_of(client, |it| it.udp(b"!")) != tcp[0];
                reached.extend(tcp);
            }
            assert_eq!(
                (reached.len(), by_port, by_protocol),
                (3, ports_count, protocol_counts),
                "{method} to {vip}"
            );
        }
    }
}
