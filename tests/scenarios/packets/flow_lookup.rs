//! The look-up of a moved flow among up to 500 nodes, under a fake clock, on a network that loses,
//! delays and splits. The loaded programs take every step: n1 asks, n2 answers for whichever node
//! holds the flow, and n3 for all the others. They are the tc programs, to which XDP leaves some steps.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Range,
};

use fastrand::Rng;
use lab::{
    Attach, Config, Lab, PORT, ROUTED_VIPS, Service, TARGET_PORT,
    frames::Wire,
    programs::{Fate, Hook},
};
use serde_json::{Value, json};

/// Of a tunnelled IPv4 packet.
const SOURCE: Range<usize> = 26..30;
const DESTINATION: Range<usize> = 30..34;
const KIND: usize = 43;
const NAMED: Range<usize> = 70..74;
const ASK: u8 = 2;
const FOUND: u8 = 3;

const QUERIER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 11);
/// In microseconds.
const RETRANSMISSION: u64 = 200_000;

fn address(node: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + node)
}

fn field(frame: &[u8], at: Range<usize>) -> Ipv4Addr {
    <[u8; 4]>::try_from(&frame[at]).unwrap().into()
}

fn readdressed(mut frame: Vec<u8>, from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    frame[SOURCE].copy_from_slice(&from.octets());
    frame[DESTINATION].copy_from_slice(&to.octets());
    frame
}

fn sent(fate: Fate) -> Vec<u8> {
    let Fate::Sent(frame) = fate else { panic!("{fate:?}") };
    frame
}

struct Flow {
    segment: Vec<u8>,
    /// `None` for one that nobody holds.
    holder: Option<Ipv4Addr>,
}

#[derive(Debug, PartialEq)]
enum End {
    Delivered,
    Reset,
}

/// One copy of a segment on its way.
#[derive(Default)]
struct Trip {
    frame: Vec<u8>,
    asked: Vec<Ipv4Addr>,
    hops: u32,
}

struct Network {
    hooks: [Hook; 3],
    size: u32,
    random: Rng,
    loss: f32,
}

impl Network {
    /// Sends a segment until something comes of it. The `cut` nodes hear nothing for a second.
    fn transmit(&mut self, flow: &Flow, cut: &BTreeSet<Ipv4Addr>) -> (End, Trip) {
        let steered = sent(self.hooks[0].run(&flow.segment));
        let steered = readdressed(steered, address(1), QUERIER);
        // Two segments set out together, and more follow as the client hears nothing.
        let times = [0, 1].into_iter().chain((1..200).map(|round| round * RETRANSMISSION));
        let trip = |time| (time, Trip { frame: steered.clone(), ..Trip::default() });
        let mut under_way: BTreeMap<u64, Trip> = times.map(trip).collect();

        while let Some((now, mut trip)) = under_way.pop_first() {
            let (to, is_query) = (field(&trip.frame, DESTINATION), trip.frame[KIND] == ASK);
            trip.hops += 1;
            assert!(trip.hops <= 2 * (self.size + 4), "the look-up goes round in circles");
            if self.random.f32() < self.loss || (cut.contains(&to) && now < 1_000_000) {
                continue;
            }
            trip.asked.extend(is_query.then_some(to));
            trip.frame = match self.hop(to, std::mem::take(&mut trip.frame), flow) {
                Fate::Passed(_) => return (End::Delivered, trip),
                Fate::Sent(frame) if IpAddr::from(field(&frame, SOURCE)) == ROUTED_VIPS[0] => {
                    return (End::Reset, trip);
                }
                fate => sent(fate),
            };
            let mut times = now + self.random.u64(20..200)..;
            under_way.insert(times.find(|time| !under_way.contains_key(time)).unwrap(), trip);
        }
        panic!("the client has given up");
    }

    fn hop(&self, to: Ipv4Addr, frame: Vec<u8>, flow: &Flow) -> Fate {
        if to == QUERIER {
            return self.hooks[0].run(&frame);
        }
        let actor = if flow.holder == Some(to) { 1 } else { 2 };
        match self.hooks[actor].run(&readdressed(
            frame,
            QUERIER,
            [192, 0, 2, 11 + actor as u8].into(),
        )) {
            Fate::Sent(mut answer) => {
                if answer[KIND] == FOUND {
                    answer[NAMED].copy_from_slice(&to.octets());
                }
                Fate::Sent(readdressed(answer, to, QUERIER))
            }
            fate => fate,
        }
    }
}

fn look_up_among(size: u32, loss: f32, seed: u64) {
    let flags = vec!["--node-timeout=1h"];
    let lab = Lab::wire(Config { node_families: [true, false], flags, ..Attach::Tc.into() });
    let (pod, querier, vip) = (lab.host_network_pod(1), &lab.nodes[0].agent, ROUTED_VIPS[0]);
    let node = |name: String, address: Ipv4Addr| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": {"addresses": [{"type": "InternalIP", "address": address}]}});
    let nodes = (1..size).map(|number| node(format!("v{number}"), address(number)));
    let nodes: Value = nodes.chain([node("n1".into(), QUERIER)]).collect();
    lab.declare_nodes(&lab.nodes);
    querier.write(
        "nodes.json",
        &json!({"apiVersion": "v1", "kind": "List", "items": nodes}).to_string(),
    );
    // The router is the next hop to those nodes. An agent may be ready before it has resolved that.
    assert!(lab.nodes[0].can_ping(lab.router.addresses[0]));
    lab.start_agents();
    let service = Service::web([&pod]).at("web", ROUTED_VIPS).over("TCP");
    lab.nodes[1..].iter().for_each(|node| node.agent.apply(&service));

    let hooks = [0, 1, 2].map(|node| lab.nodes[node].ingress(Attach::Tc));
    let mut network = Network { hooks, size, random: Rng::with_seed(seed), loss };
    let (mut ports, dst_mac) = (40_000.., lab.nodes[0].device("eth0").1);
    let mut open = |network: &Network, is_held: bool| {
        let src = SocketAddr::new(lab.client.addresses[0], ports.next().unwrap());
        let wire = Wire { src_mac: [2; 6], dst_mac, src, dst: (vip, PORT).into(), hop_limit: 60 };
        let syn = sent(network.hooks[0].run(&wire.tcp("S", 100, 0, &[], b"")));
        let holder = is_held.then(|| field(&syn, DESTINATION));
        let flow = Flow { segment: wire.tcp("A", 101, 901, &[], b"data"), holder };
        if let Some(holder) = holder {
            network.hop(holder, syn, &flow);
            let delivered = Wire { dst: (pod.addresses[0], TARGET_PORT).into(), ..wire };
            lab.nodes[1].egress().run(&delivered.answer().tcp("SA", 900, 101, &[], b""));
        }
        flow
    };

    // Four times over, every backend is replaced by one on any node, and the flows say nothing.
    let mut generations: Vec<Vec<Flow>> = Vec::new();
    for generation in 0..5 {
        let mut moved = service.clone();
        moved.endpoints = Vec::from_iter((1..=8).map(|number| {
            let mut endpoint = service.endpoints[0].clone();
            let v4 = Ipv4Addr::new(10, 9, generation, number);
            endpoint.addresses = [v4.into(), format!("fd00:9::{v4}").parse().unwrap()];
            endpoint.node = format!("v{}", network.random.u32(1..size));
            endpoint
        }));
        querier.apply(&moved);
        generations
            .push((0..if generation < 4 { 4 } else { 0 }).map(|_| open(&network, true)).collect());
    }
    querier.kill();

    let mut most_asked = 0;
    for (flow, age) in
        generations.iter().rev().zip(0..).flat_map(|(all, age)| all.iter().map(move |it| (it, age)))
    {
        let cut = (0..2).map(|_| address(network.random.u32(1..size))).chain(flow.holder).collect();
        let (end, Trip { asked, .. }) = network.transmit(flow, &cut);
        assert_eq!(end, End::Delivered, "seed {seed}");
        assert!(age > 1 || asked.len() <= 2, "one change cost {} queries", asked.len());
        most_asked = most_asked.max(asked.len());
        let (end, again) = network.transmit(flow, &BTreeSet::new());
        assert_eq!((end, again.hops), (End::Delivered, 2), "the answer is remembered");
    }
    assert!(most_asked > size as usize / 2, "no flow was hard to find");

    let orphan = open(&network, false);
    let (end, Trip { asked, .. }) = network.transmit(&orphan, &[address(2)].into());
    assert_eq!(end, End::Reset);
    assert_eq!(
        BTreeSet::from_iter(asked),
        (1..size).map(address).collect(),
        "it was reset too soon"
    );
}

#[test]
fn among_ten_nodes_that_lose_much_every_flow_is_found() {
    look_up_among(10, 0.05, 1);
}

#[test]
fn among_five_hundred_nodes_every_flow_is_found() {
    look_up_among(500, 0.000_5, 2);
}
