//! What a plain hashed Service pays for the features that other Services use.

use std::{
    net::IpAddr,
    path::PathBuf,
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

use lab::{Attach, Config, Lab, ROUTED_VIPS, Service, VIPS, items};

use crate::{
    feeder::{Expected, Feeder, Load, REPEATS},
    report::{Rounds, Table},
    steer::far_service,
};

const ROUNDS: usize = 21;
const LOADS: [&str; 3] = ["steer, 10,000 flows", "deliver, 1 flow", "not ours"];

const FEATURES: [&[(&str, &str)]; 6] = [
    &[("method", "round-robin"), ("weights", "n1=3"), ("affinity", "1h")],
    &[("method", "least-connections"), ("connection-limit", "100")],
    &[("proxy-protocol", "v2"), ("idle-timeout", "1m")],
    &[("preserve-source", "false")],
    &[("preserve-destination", "true")],
    &[("source-ranges", "198.51.100.0/24"), ("node-selector", "edge")],
];

enum Setup {
    Alone,
    AmongFeatures,
    Other(PathBuf),
}

/// A lab on a thread of its own, which times a load when asked to.
struct Contestant {
    loads: Sender<usize>,
    times: Receiver<f64>,
}

impl Contestant {
    fn start<'scope>(scope: &'scope thread::Scope<'scope, '_>, setup: Setup) -> Self {
        let ((loads, asked), (answer, times)) = (mpsc::channel(), mpsc::channel());
        scope.spawn(move || serve(&setup, &asked, &answer));
        let contestant = Self { loads, times };
        contestant.time(0);
        contestant
    }

    fn time(&self, load: usize) -> f64 {
        self.loads.send(load).unwrap();
        self.times.recv().unwrap()
    }
}

fn serve(setup: &Setup, asked: &Receiver<usize>, answer: &Sender<f64>) {
    let lab = Lab::wire(Config { nodes: 2, ..Attach::Native.into() });
    if let Setup::Other(binary) = setup {
        lab.nodes.iter().for_each(|node| node.agent.set_binary(binary.clone()));
    }
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    let (node, near) = (&lab.nodes[0], lab.pods([0]));
    lab.apply(&far_service(&lab));
    lab.apply(&Service::web(&near).at("near", VIPS));
    if matches!(setup, Setup::AmongFeatures) {
        let hosts = [0, 1].map(|node| lab.host_network_pod(node));
        for (n, annotations) in (1..).zip(FEATURES) {
            let vips =
                [IpAddr::from([100, 65, 0, n]), [0x2001, 0xdb8, 9, 0, 0, 0, 0, n.into()].into()];
            let service = Service::web(&hosts).at(&format!("feature{n}"), vips);
            lab.apply(
                &annotations.iter().fold(service, |service, (key, value)| service.ask(key, value)),
            );
        }
    }

    let loads = [
        Load::segments(node, ROUTED_VIPS[0], Expected::Encapsulated).clients(0, 10_000),
        Load::datagrams(node, VIPS[0], Expected::Translated(near[0].addresses[0])),
        Load::segments(node, node.addresses[0], Expected::Untouched).clients(0, 10_000),
    ];
    let (mut feeder, mut delivered) = (Feeder::of(node), 0);
    for load in asked {
        delivered += u64::from(load == 1) * u64::from(REPEATS);
        answer.send(feeder.time(&loads[load])).unwrap();
    }

    let status = node.agent.status();
    let near = items(&status["services"]).find(|service| service["name"] == "near").unwrap();
    assert_eq!(near["frontends"][1]["backends"][0]["requests"]["packets"], delivered);
    lab.assert_no_drops_but(&[]);
}

pub fn run(against: Option<PathBuf>) -> Table {
    // All of them inherit this, the agents too. Those are idle, and take their share of every turn.
    crate::pin();
    let columns = ["alone, ns", "among all features"].into_iter();
    let mut table = Table::new(
        "A packet of a plain hashed Service in XDP, and ratios to the first column",
        columns.chain(against.as_ref().map(|_| "the other binary")),
    );
    thread::scope(|scope| {
        let setups =
            [Setup::Alone, Setup::AmongFeatures].into_iter().chain(against.map(Setup::Other));
        let contestants: Vec<_> = setups.map(|setup| Contestant::start(scope, setup)).collect();
        for (load, name) in LOADS.into_iter().enumerate() {
            let rounds =
                Rounds::of(ROUNDS, contestants.len(), |index| contestants[index].time(load));
            let ratios = (1..contestants.len()).map(|index| rounds.figure(|it| it[index] / it[0]));
            table.push(name, [rounds.figure(|round| round[0])].into_iter().chain(ratios));
        }
    });
    table
}
