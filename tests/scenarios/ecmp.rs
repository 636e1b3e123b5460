//! A router spreads flows over the nodes, and moves them whenever its next hops change
//! (metallb/metallb#3).

use std::{
    io::ErrorKind,
    net::IpAddr,
    time::{Duration, Instant},
};

use lab::{
    Attach, Config, Lab, PORT, ROUTED_VIPS, Service, TARGET_PORT, items,
    load::{Load, Shape},
    scenario, wait_until,
};

use crate::methods::pod_of_each;

const SHAPE: Shape = Shape { streams: 180, pause: Duration::from_millis(200), rate: 50 };

/// Off the nodes' subnet.
fn vips(number: usize) -> [IpAddr; 2] {
    [format!("203.0.113.1{number}"), format!("2001:db8:2::1{number}")].map(|it| it.parse().unwrap())
}

/// Each gets addresses of its own. Returns all of those.
fn place(services: &mut [Service]) -> Vec<IpAddr> {
    for (number, service) in services.iter_mut().enumerate() {
        (service.name, service.vips) = (format!("web{number}"), vips(number));
    }
    services.iter().flat_map(|service| service.vips).collect()
}

fn load_from_many(lab: &Lab, vips: &[IpAddr]) -> Load {
    let clients = ROUTED_VIPS.map(|vip| lab.aliases(vip)).concat();
    Load::among(&lab.client, &clients, vips, SHAPE)
}

/// How many packets have entered the balancer at a node.
fn entered(lab: &Lab, node: usize) -> u64 {
    let status = lab.nodes[node].agent.status();
    let frontends = items(&status["services"]).flat_map(|service| items(&service["frontends"]));
    frontends.map(|frontend| frontend["requests"]["packets"].as_u64().unwrap()).sum()
}

#[scenario(tc)]
fn connections_outlive_changes_of_next_hops(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2, 0, 1, 2]);
    let mut services =
        ["FIVE_TUPLE", "THREE_TUPLE", "TWO_TUPLE"].map(|by| Service::web(&pods[..3]).hashing(by));
    let all = place(&mut services);
    services.iter().for_each(|service| lab.apply(service));
    lab.spread_over(&all, 0..3);
    let (load, began) = (load_from_many(&lab, &all), Instant::now());
    assert!((0..3).all(|node| entered(&lab, node) > 50), "the router does not spread");

    lab.spread_over(&all, 0..2);
    load.check();
    assert_eq!(lab.count(["flow_events", "detoured"]), 0, "every node hashes alike");

    lab.spread_over(&all, 0..3);
    services.iter().for_each(|service| lab.apply(&service.clone().with(&pods)));
    lab.spread_over(&all, 1..3);
    load.assert_unharmed(began);
    assert!(lab.count(["flow_events", "detoured"]) > 20, "hashing alone would have done");
    assert!(!load.has_moved_a_udp_flow());
    lab.assert_no_drops_but(&[]);
    drop(load);

    // A client meets one pod, whichever node it enters by.
    let sticky = Service::web(&pods).at("sticky", ROUTED_VIPS).ask("method", "round-robin");
    lab.apply(&sticky.set("sessionAffinity", "ClientIP"));
    for vip in [ROUTED_VIPS, vips(1), vips(2)].concat() {
        let clients = lab.aliases(vip);
        let [first, others @ ..] = [0, 1, 2].map(|node| {
            lab.spread_over(&[vip], [node]);
            pod_of_each(&lab, &clients, vip)
        });
        assert!(others.iter().all(|met| *met == first), "{vip}: {first:?}, then {others:?}");
    }

    // The client's kernel heeds a reset only if it comes from the VIP.
    let orphans = vips(0).map(|vip| lab.client.connect_many(vip, 20, |stream| stream));
    lab.nodes.iter().for_each(|node| node.lose_flows());
    lab.spread_over(&all, [0, 2]);
    for stream in orphans.iter().flatten() {
        assert_eq!(stream.echo(100).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

/// The controls for the last scenario.
#[scenario(full)]
fn without_the_flow_lookup_scaling_strands_connections_and_with_nat_a_lost_hop_resets_them(
    attach: Attach,
) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2, 0, 1, 2]);
    let service = Service::web(&pods[..3]).at("web", ROUTED_VIPS);
    lab.apply(&service);
    lab.spread_over(&ROUTED_VIPS, 0..3);
    let load = Load::shaped(&lab.client, &ROUTED_VIPS, SHAPE);

    // The switch loses every query of a flow look-up, which is kind 2 in the tunnel's header.
    lab.switch.nft(
        "table bridge deaf { chain crossing { type filter hook forward priority 0;
            udp dport 7680 @th,72,8 2 drop; }; }\n",
    );
    lab.spread_over(&ROUTED_VIPS, 0..2);
    load.check();
    lab.apply(&service.with(&pods));
    let scaled = Instant::now();
    wait_until("segments to be sent again and again", || {
        lab.count(["flow_events", "asked"]) > 2 * SHAPE.streams as u64
    });
    assert!(load.stalled(scaled) > 20);
    lab.switch.nft("delete table bridge deaf\n");
    load.check();
    drop(load);

    // As kube-proxy balances: the node that a connection enters by holds its state.
    let ([vip, _], [pod, _]) = (vips(0), pods[0].addresses);
    for node in &lab.nodes {
        node.nft(&format!(
            "table ip proxy {{
                chain to {{ type nat hook prerouting priority dstnat; ip daddr {vip} tcp dport {PORT} dnat to {pod}:{TARGET_PORT}; }}
                chain from {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
            }}\n"
        ));
    }
    lab.spread_over(&[vip], 0..3);
    let streams = lab.client.connect_many(vip, 40, |stream| stream);
    lab.spread_over(&[vip], 0..2);
    let error = streams.iter().find_map(|stream| stream.echo(100).err());
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::ConnectionReset));
}

#[scenario(native)]
fn connections_outlive_the_power_of_their_scheduler_node(attach: Attach) {
    let lab = Lab::start(Config { nodes: 4, ..attach.into() });
    let web = Service::web(&lab.pods([0, 1, 1]));
    let mut services = [
        web.clone().ask("connection-limit", "1000"),
        web.clone().ask("method", "round-robin"),
        web.clone().ask("method", "least-connections"),
        web.set("sessionAffinity", "ClientIP"),
    ];
    let all = place(&mut services);
    services.iter().for_each(|service| lab.apply(service));
    lab.spread_over(&all, 0..2);
    let load = load_from_many(&lab, &all);

    // These have no backend and are no next hop. They are only scheduler nodes.
    let lost = &lab.nodes[2..];
    let chosen_for: Vec<_> = lost.iter().flat_map(|node| node.chosen_for()).collect();
    for Service { name, vips, .. } in &services {
        assert!(vips.iter().any(|vip| chosen_for.contains(vip)), "they chose nothing for {name}");
    }
    lost.iter().for_each(|node| lab.power_off(node));
    load.check();

    // They choose again, and remember nothing.
    lost.iter().for_each(|node| lab.power_on(node));
    lab.settle();
    load.assert_unharmed(Instant::now());
}
