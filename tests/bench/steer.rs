//! What one packet costs in the XDP program that an agent has attached, with the maps that it has
//! filled and its counters on.

use std::net::{IpAddr, Ipv4Addr};

use aya::{
    Ebpf,
    maps::{Array, MapData, ProgramArray},
    programs::{ProgramFd, TestRun, TestRunOptions, Xdp},
};
use lab::{Attach, Config, Lab, PORT, ROUTED_VIPS, Service, frames::Wire, programs};
use lb_common::bench::Feed;

const BACKENDS: u8 = 100;
const REPEATS: u32 = 2_000_000;
const ROUNDS: usize = 9;
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);

const XDP_ABORTED: u32 = 0;
const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;

struct Feeder {
    helpers: Ebpf,
    feed: Array<MapData, [u8; size_of::<Feed>()]>,
    subject: ProgramArray<MapData>,
    device: u32,
}

impl Feeder {
    fn new(device: u32) -> Self {
        let mut helpers = programs::helpers();
        for name in ["feeder", "empty"] {
            <&mut Xdp>::try_from(helpers.program_mut(name).unwrap()).unwrap().load().unwrap();
        }
        let feed = helpers.take_map("FEED").unwrap().try_into().unwrap();
        let subject = helpers.take_map("SUBJECT").unwrap().try_into().unwrap();
        Self { helpers, feed, subject, device }
    }

    fn program(&self, name: &str) -> &Xdp {
        self.helpers.program(name).unwrap().try_into().unwrap()
    }

    /// Nanoseconds per packet, the feeder's included. Checks that every packet met its `verdict`,
    /// so that a drop cannot count as speed.
    fn time(&mut self, subject: Option<&ProgramFd>, verdict: u32, frame: &[u8], flows: u32) -> f64 {
        match subject {
            Some(program) => self.subject.set(0, program, 0).unwrap(),
            None => drop(self.subject.clear_index(&0)),
        }
        let feed = Feed {
            frame: bytemuck::pod_read_unaligned(frame),
            first_source: FIRST_CLIENT.into(),
            flows,
            ..Feed::default()
        };
        self.feed.set(0, bytemuck::cast::<_, [u8; size_of::<Feed>()]>(feed), 0).unwrap();

        let context = programs::xdp_context(self.device, frame.len());
        let options = TestRunOptions {
            data_in: Some(frame),
            ctx_in: Some(bytemuck::cast_slice(&context)),
            repeat: REPEATS,
            ..TestRunOptions::new()
        };
        // The kernel's own figure is rounded to whole nanoseconds.
        let started = std::time::Instant::now();
        let result = self.program("feeder").test_run(options).unwrap();
        let took = started.elapsed();

        let Feed { grown, .. } = bytemuck::cast(self.feed.get(&0, 0).unwrap());
        let wrapped = if verdict == XDP_TX { u64::from(REPEATS) - 1 } else { 0 };
        assert_eq!((result.return_value, grown), (verdict, wrapped));
        took.as_nanos() as f64 / f64::from(REPEATS)
    }
}

pub fn run() {
    let lab = Lab::start(Config { nodes: 2, ..Attach::Native.into() });
    let mut service = Service::web(&lab.pods([1]))
        .at("web", ROUTED_VIPS)
        .annotate("loadbalancer.openstack.org/enable-health-monitor", "false");
    let model = service.endpoints.remove(0);
    service.endpoints.extend((0..BACKENDS).map(|n| {
        let mut endpoint = model.clone();
        endpoint.addresses = [format!("10.244.2.{}", 100 + n), format!("fd00:2::1:{n}")]
            .map(|address| address.parse().unwrap());
        endpoint
    }));
    lab.apply(&service);

    let node = &lab.nodes[0];
    let (device, dst_mac) = node.device("eth0");
    let frame = |to: IpAddr| {
        let wire = Wire {
            src_mac: [2; 6],
            dst_mac,
            src: (FIRST_CLIENT, 40_000).into(),
            dst: (to, PORT).into(),
            hop_limit: 64,
        };
        wire.tcp("A", 1, 1, &[], &[0; 10])
    };
    let (steered, other) = (frame(ROUTED_VIPS[0]), frame(node.addresses[0]));
    let (penstock, mut feeder) = (node.xdp_program(), Feeder::new(device));
    let empty = feeder.program("empty").fd().unwrap().try_clone().unwrap();

    println!("ns per 64-byte IPv4 TCP packet in XDP, {BACKENDS} backends on another node");
    println!("(medians of {ROUNDS} rounds of {REPEATS}; the feeder's own cost is subtracted)\n");
    println!("{:28}{:>10}{:>16}{:>10}", "", "Penstock", "empty program", "feeder");
    node.enter(|| {
        crate::pin();
        for (load, frame, verdict, flows) in [
            ("steer, 1 flow", &steered, XDP_TX, 1),
            ("steer, 10,000 flows", &steered, XDP_TX, 10_000),
            ("steer, 1,000,000 flows", &steered, XDP_TX, 1_000_000),
            ("not ours, 1,000,000 flows", &other, XDP_PASS, 1_000_000),
        ] {
            let contestants = [
                (Some(penstock.fd().unwrap()), verdict),
                (Some(&empty), XDP_PASS),
                (None, XDP_ABORTED),
            ];
            let rounds = crate::interleave(ROUNDS, |index| {
                feeder.time(contestants[index].0, contestants[index].1, frame, flows)
            });
            let [ours, empty] =
                [0, 1].map(|index| crate::median(&rounds, |round| round[index] - round[2]));
            let alone = crate::median(&rounds, |[_, _, alone]| alone);
            println!("{load:28}{ours:>10.1}{empty:>16.1}{alone:>10.1}");
        }
    });

    let status = node.agent.status();
    let counted = status["services"][0]["frontends"][0]["requests"]["packets"].as_u64();
    assert_eq!(counted, Some(3 * ROUNDS as u64 * u64::from(REPEATS)));
    assert_eq!(status["flow_events"]["opened"], 0);
    lab.assert_no_drops_but(&[]);
}
