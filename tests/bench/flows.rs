//! Many established flows on one node. Each goes through its handshake in the loaded programs.

use std::{
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use lab::{
    Agent, Attach, Config, Lab, PORT, Service, TARGET_PORT, VIPS,
    frames::Wire,
    programs::{Fate, Hook},
    wait_until,
};

use crate::{
    feeder::FIRST_CLIENT,
    idle::{cpu_share, mebibytes},
    report::{Figure, Table},
};

const ROWS: [&str; 8] = [
    "held, and each delivered to",
    "kernel maps, MiB",
    "agent's peak, MiB",
    "% of a CPU for the flow GC",
    "`penstock flows` finds one among them, s",
    "from the last reset until all are removed, s",
    "the agent's answers meanwhile, ms",
    "the slowest, ms",
];

/// Each answer comes from the loop that also elects and reconciles.
fn answer_times(agent: &Agent, work: impl FnOnce() + Send) -> Figure {
    let ask = || {
        thread::sleep(Duration::from_millis(10));
        let began = Instant::now();
        assert_eq!(agent.status()["ready"], true);
        began.elapsed().as_secs_f64() * 1e3
    };
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        std::iter::repeat_with(ask).take_while(|_| !worker.is_finished()).collect()
    })
}

fn measure(flows: u32) -> [Figure; 8] {
    let lab = Lab::start(Config { nodes: 1, ..Attach::Native.into() });
    let (node, pod) = (&lab.nodes[0], lab.pod(0));
    lab.apply(&Service::web([&pod]));
    let (ingress, egress, agent) = (node.ingress(Attach::Native), node.egress(), &node.agent);
    let (dst_mac, backend) =
        (node.device("eth0").1, SocketAddr::new(pod.addresses[0], TARGET_PORT));
    let pass = |hook: &Hook, [before, after]: [Wire; 2], flags, seq, ack| {
        let [frame, expected] = [before, after].map(|wire| wire.tcp(flags, seq, ack, &[], b""));
        assert_eq!(hook.try_run_inside(&frame), Some(Fate::Passed(expected)));
    };
    let for_each = |work: &(dyn Fn([Wire; 2]) + Sync)| {
        let clients = (FIRST_CLIENT.to_bits()..).take(flows as usize).map(Ipv4Addr::from_bits);
        let wires =
            clients.map(|it| Wire { dst_mac, ..Wire::between((it, 40_000), (VIPS[0], PORT)) });
        node.enter(|| wires.for_each(|wire| work([wire, Wire { dst: backend, ..wire }])));
    };
    let wait_for_a_count = |count: u32| {
        wait_until("the flow GC's count", || agent.status()["flows"]["established"] == count);
    };

    for_each(&|way @ [sent, delivered]| {
        pass(&ingress, way, "S", 0, 0);
        pass(&egress, [delivered.answer(), sent.answer()], "SA", 0, 1);
        pass(&ingress, way, "A", 1, 1);
    });
    wait_for_a_count(flows);
    let (maps, share) = (mebibytes(agent.map_memory()), cpu_share([agent]));
    for_each(&|way| pass(&ingress, way, "A", 1, 1));
    let held = agent.status()["flows"]["established"].as_f64().unwrap();

    let began = Instant::now();
    assert_eq!(agent.json(&["flows", "--host", &FIRST_CLIENT.to_string()]).1["matched"], 1);
    let listing = began.elapsed().as_secs_f64();

    let mut removal = Duration::ZERO;
    let answers = answer_times(agent, || {
        for_each(&|way| pass(&ingress, way, "R", 1, 0));
        let began = Instant::now();
        wait_for_a_count(0);
        removal = began.elapsed();
    });
    lab.assert_no_drops_but(&[]);
    let peak = mebibytes(agent.process("VmHWM"));
    [
        held.into(),
        maps.into(),
        peak.into(),
        share,
        listing.into(),
        removal.as_secs_f64().into(),
        answers,
        answers.highest.into(),
    ]
}

pub fn run() -> Table {
    let columns = [100_000, 1_000_000].map(|flows| crate::apart(|| measure(flows)));
    Table::new("Established TCP flows on one node, at default settings", ["100,000", "1,000,000"])
        .with_rows(ROWS, &columns)
}
