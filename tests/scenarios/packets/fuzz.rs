//! Random frames through every loaded program, held against what must be true of any frame.

mod frames;
mod oracle;
mod reference;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    net::IpAddr,
};

use fastrand::Rng;
use lab::{Attach, Config, Lab, Service, VIPS, programs::Fate, wait_until};
use lb_common::pinned::counters::{Event, Reason};
use serde_json::json;

/// Enough to meet all of [`USUAL_DROPS`] and [`USUAL_EVENTS`].
const QUICK: u64 = 20_000;

const USUAL_DROPS: &[Reason] = &[
    Reason::Malformed,
    Reason::IpOptions,
    Reason::SourceRange,
    Reason::ClosedPort,
    Reason::UnknownProtocol,
    Reason::TooBig,
    Reason::TunnelSender,
    Reason::TunnelCookie,
    Reason::TunnelVersion,
    Reason::TunnelFrontend,
    Reason::BeforeHeader,
];
const USUAL_EVENTS: &[Event] =
    &[Event::Established, Event::Queried, Event::Detoured, Event::Punted, Event::Relayed];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum HookPoint {
    Xdp,
    Ingress,
    Egress,
    FromPod,
    ToPod,
}

impl HookPoint {
    const ALL: [Self; 5] = [Self::Xdp, Self::Ingress, Self::Egress, Self::FromPod, Self::ToPod];

    fn faces_the_network(self) -> bool {
        matches!(self, Self::Xdp | Self::Ingress)
    }
}

/// The addresses of a lab of two nodes, seen from the first. Pairs are IPv4, then IPv6.
struct World {
    mac: [u8; 6],
    node: [IpAddr; 2],
    peer: [IpAddr; 2],
    client: [IpAddr; 2],
    /// On this node, and on the peer.
    pods: [[IpAddr; 2]; 2],
    services: Vec<Service>,
    /// Of the Service whose replies go by the peer.
    relayed: [IpAddr; 2],
    /// Of the Service that admits only the client's network.
    filtered: [IpAddr; 2],
}

fn vips(number: u8) -> [IpAddr; 2] {
    [format!("203.0.113.{number}"), format!("2001:db8:2::{number}")].map(|vip| vip.parse().unwrap())
}

impl World {
    fn new(lab: &Lab) -> Self {
        let (pods, filtered, relayed) = (lab.pods([0, 1]), vips(5), vips(9));
        *lab.nodes[1].labels.lock().unwrap() = json!({"edge": "true"});
        lab.declare_nodes(&lab.nodes);
        lab.declare_pool("all", json!({"addresses": ["0.0.0.0/0", "::/0"]}));
        let ranges = relayed.map(|vip| format!("{vip}-{vip}"));
        lab.declare_pool("relayed", json!({"addresses": ranges, "replies": "EntryNode"}));

        let near = || Service::web(&pods[..1]);
        let ranges = ["198.51.100.0/24", "2001:db8:1::/64"];
        let services = vec![
            // This node owns these, and so answers ARP and NDP.
            near().at("near", VIPS).ask("node-selector", "!edge"),
            Service::web(&pods[1..]).at("far", vips(1)),
            Service::web(&pods).at("chosen", vips(2)).ask("method", "round-robin"),
            near().at("proxied", vips(3)).ask("proxy-protocol", "v1"),
            near().at("sctp", vips(4)).over("SCTP"),
            near().at("closed", filtered).set("loadBalancerSourceRanges", &ranges[..]),
            near().at("relayed", relayed).ask("node-selector", "edge"),
        ];
        services.iter().for_each(|service| lab.write(&service.file(), &service.manifest()));
        services.iter().for_each(|service| lab.apply(service));
        wait_until("the first node to own", || {
            VIPS.iter().all(|&vip| lab.owner(vip).name() == "n1")
        });
        Self {
            mac: lab.nodes[0].device("eth0").1,
            node: lab.nodes[0].addresses,
            peer: lab.nodes[1].addresses,
            client: lab.client.addresses,
            pods: pods.map(|pod| pod.addresses),
            services,
            relayed,
            filtered,
        }
    }

    fn service_at(&self, address: IpAddr) -> Option<&Service> {
        self.services.iter().find(|service| service.vips.contains(&address))
    }

    fn is_a_vip(&self, address: IpAddr) -> bool {
        self.service_at(address).is_some()
    }
}

/// `cargo xtask fuzz` sets these, for the property tests and for this one.
fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |number| number.parse().unwrap())
}

fn describe(case: u64, frame: &[u8], fate: &Fate) -> String {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let fate = match fate {
        Fate::Passed(out) => format!("passed  {}", hex(out)),
        Fate::Sent(out) => format!("sent    {}", hex(out)),
        Fate::Dropped => "dropped".into(),
    };
    format!("case {case}:\n  came    {}\n  {fate}", hex(frame))
}

#[test]
fn no_frame_makes_a_program_misbehave() {
    let (seed, cases) = (setting("PROPTEST_RNG_SEED", 1), setting("PROPTEST_CASES", QUICK));
    let lab = Lab::wire(Config { nodes: 2, ..Attach::Tc.into() });
    // Left to choose, an agent on a veth attaches with tc and loads the XDP program too.
    lab.nodes.iter().for_each(|node| node.agent.set_flags(&[]));
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    let (world, node) = (World::new(&lab), &lab.nodes[0]);
    let hooks = [
        node.ingress(Attach::Native),
        node.ingress(Attach::Tc),
        node.egress(),
        node.classifier("penstock_pod_in"),
        node.classifier("penstock_pod_out"),
    ];
    let (drops, events) = (node.counters("drops"), node.counters("events"));
    let accounted = || {
        Reason::ALL.iter().map(|&reason| drops(reason as u32)).sum::<u64>()
            + events(Event::Punted as u32)
    };

    let (mut faults, mut rewriters) = (BTreeMap::new(), BTreeSet::new());
    node.enter(|| {
        let (mut rng, mut before) = (Rng::with_seed(seed), accounted());
        for case in 0..cases.max(QUICK) {
            let (point, frame) = frames::any(&world, &mut rng);
            let Some(fate) = hooks[point as usize].try_run_inside(&frame) else { continue };
            let now = accounted();
            let is_counted = std::mem::replace(&mut before, now) < now;
            if let Err(fault) = oracle::judge(&world, point, &frame, &fate, is_counted) {
                faults.entry((fault, point)).or_insert_with(|| describe(case, &frame, &fate));
            }
            if matches!(&fate, Fate::Passed(out) if *out != frame) {
                rewriters.insert(point);
            }
        }
    });

    for ((fault, point), first) in &faults {
        eprintln!("{point:?}: {fault}. First in {first}");
    }
    assert!(faults.is_empty(), "with seed {seed}");
    assert_eq!(Vec::from_iter(rewriters), HookPoint::ALL, "the hooks that translated a frame");
    for &reason in USUAL_DROPS {
        assert!(drops(reason as u32) > 0, "no frame was dropped as {reason:?}");
    }
    for &event in USUAL_EVENTS {
        assert!(events(event as u32) > 0, "no frame was {event:?}");
    }
    // The agent has cut or held all that was punted.
    assert!(node.agent.status()["ready"] == true && !node.agent.log().contains("panicked"));
}
