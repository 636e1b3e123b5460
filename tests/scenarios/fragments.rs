//! "Fragments are dropped" (cilium/cilium#25709).

use std::{collections::BTreeSet, net::SocketAddr};

use lab::{
    Attach, Lab, PORT, ROUTED_VIPS, Service, TARGET_PORT,
    frames::{Wire, fragments},
    scenario, uninterrupted, wait_until,
};

fn sizes() -> impl Iterator<Item = usize> {
    (1473..=1480).chain([4_000, 65_000])
}

/// A datagram that the pod only notes, or with `=` echoes.
fn datagram(kind: char, len: usize) -> String {
    std::iter::once(kind).chain(('a'..='w').cycle()).take(len).collect()
}

#[scenario(both)]
fn datagrams_of_any_size_reach_their_flows_pod(attach: Attach) {
    let lab = Lab::start(attach);
    let [pods @ .., other] = lab.pods([0, 1, 2, 1]);
    lab.route_vips_to(0);
    for method in ["five-tuple", "round-robin"] {
        lab.apply(&Service::web(&pods).at("web", ROUTED_VIPS).ask("method", method));
        for vip in ROUTED_VIPS {
            for client in [&lab.client, &other, &lab.nodes[0]] {
                let mut met = BTreeSet::new();
                while met.len() < pods.len() {
                    let flow = client.udp(vip);
                    let first = flow.greet().unwrap().pod;
                    if !met.insert(first.clone()) {
                        continue;
                    }
                    for len in sizes() {
                        let (cell, echo) = (
                            format!("{} to {first} by {vip}, {len} bytes", client.name),
                            datagram('=', len),
                        );
                        assert!(
                            flow.exchange(echo.as_bytes()).expect(&cell) == echo.as_bytes(),
                            "{cell}"
                        );
                        let greeting = flow.exchange(datagram('?', len).as_bytes()).expect(&cell);
                        assert!(
                            greeting.starts_with(first.as_bytes())
                                && flow.greet().unwrap().pod == first,
                            "{cell}"
                        );
                    }
                }
            }
            lab.client.run(&format!("ping -c 1 -W 10 -s 4000 {vip}"));
        }
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(both)]
fn fragments_may_come_in_any_order(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 2, ..attach.into() });
    let [backend] = lab.pods([1]);
    // Conntrack would put the fragments in order.
    lab.nodes[1].nft("flush ruleset\n");
    lab.apply(&Service::web([&backend]).at("web", ROUTED_VIPS));
    let orders: [fn(&mut [Vec<u8>]); 3] = [|_| {}, <[_]>::reverse, |parts| parts.rotate_left(1)];
    let mut ids = 1..;
    for (entry, vip) in [0, 1].into_iter().flat_map(|entry| ROUTED_VIPS.map(|vip| (entry, vip))) {
        lab.route_vips_to(entry);
        let flow = lab.client.udp(vip).connected();
        let own = flow.greet().unwrap().saw;
        let directions = [
            (&lab.client, Wire::between(own, (vip, PORT))),
            (&backend.netns, Wire::between((backend.address_like(vip), TARGET_PORT), own)),
        ];
        for (len, order) in sizes().flat_map(|len| orders.map(|order| (len, order))) {
            // The pod echoes the request, so either way the client gets the datagram.
            for (sender, wire) in directions {
                let (whole, mut received) = (datagram('=', len), vec![0; 1 << 16]);
                let mut parts = fragments(
                    &wire.udp(whole.as_bytes()),
                    ids.next().unwrap(),
                    if vip.is_ipv4() { 1480 } else { 1448 },
                );
                order(&mut parts);
                parts.insert(1, wire.udp(b"=small"));
                sender.send_raw(wire.dst.ip(), parts);
                let mut receive = || {
                    let len = uninterrupted(|| flow.socket.recv(&mut received))
                        .unwrap_or_else(|error| panic!("{len} bytes, {wire:?}: {error}"));
                    String::from_utf8_lossy(&received[..len]).into_owned()
                };
                assert!(BTreeSet::from([receive(), receive()]) == [whole, "=small".into()].into());
            }
        }
    }

    // What a backend sends on its own account arrives as it was sent.
    for to in lab.nodes[0].addresses {
        let flow = lab.nodes[0].udp_from(9000, (backend.address_like(to), 9000).into()).connected();
        let mut parts = fragments(
            &Wire::between((backend.address_like(to), 9000), (to, 9000)).udp(&[7; 3_000]),
            1,
            1_000,
        );
        parts.reverse();
        backend.send_raw(to, parts);
        assert_eq!(uninterrupted(|| flow.socket.recv(&mut [0; 4_000])).unwrap(), 3_000);
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn what_is_lost_is_counted(attach: Attach) {
    let lab = Lab::start(lab::Config { nodes: 2, ..attach.into() });
    let [backend] = lab.pods([1]);
    lab.apply(&Service::web([&backend]).at("web", ROUTED_VIPS));
    lab.route_vips_to(0);
    let (entry, flows) = (&lab.nodes[0].agent, ROUTED_VIPS.map(|vip| lab.client.udp(vip)));
    let orphans = |count: u16| {
        for vip in ROUTED_VIPS {
            let whole =
                Wire::between(SocketAddr::new(lab.client.address_like(vip), 1), (vip, PORT))
                    .udp(&[0; 100]);
            lab.client.send_raw(vip, (1..=count).map(|id| fragments(&whole, id, 64).remove(1)));
        }
    };
    let drops = |reason: &str| entry.status()["drops"][reason].as_u64().unwrap();

    // More datagrams lack their first fragment than the agent waits for.
    orphans(200);
    let large = datagram('=', 5_000);
    flows.iter().for_each(|flow| drop(flow.exchange(large.as_bytes()).unwrap()));
    wait_until("the orphans to be given up", || {
        drops("fragment") + drops("fragment_memory") + drops("fragment_limit") == 400
    });
    assert!(drops("fragment") > 0 && drops("fragment_memory") > 0);

    // Only such fragments need the agent.
    entry.kill();
    let counted = || lab.nodes[0].pinned_drops(lb_common::pinned::counters::Reason::NoAgent);
    wait_until("the programs to miss the agent", || {
        orphans(1);
        counted() > 0
    });
    flows.iter().for_each(|flow| drop(flow.greet().unwrap()));
    entry.start();
    flows.iter().for_each(|flow| drop(flow.exchange(large.as_bytes()).unwrap()));
}
