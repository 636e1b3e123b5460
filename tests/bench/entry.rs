//! What it costs an entry node to forward a packet that a real socket has sent.
//!
//! The sender is on the far end of the node's own link, and so is a sink for what comes back. All of
//! it runs on one CPU, inside the sender's system call. What a node adds is the time beyond
//! that to a node which drops the packet at its first hook of the same kind.

use std::{
    net::{Ipv4Addr, UdpSocket},
    time::Instant,
};

use aya::util::KernelVersion;
use lab::{Attach, Config, Lab, Node, PORT, ROUTED_VIPS};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};

use crate::{
    end_to_end::kube_proxy,
    helpers::Attached,
    report::{Rounds, Table},
    steer::far_service,
};

/// Many short ones, so that a round's contestants meet the same machine.
const ROUNDS: usize = 401;
/// Half of what a veth's ring holds.
const WINDOW: u64 = 128;
const PACKETS: u64 = 16 * WINDOW;
const PAYLOAD: usize = 22;
/// The length of a frame, bare and in the tunnel.
const BARE: u32 = 64;
const ENCAPSULATED: u32 = 124;
/// A driver, too, hands over up to 64 packets at a time.
const BURST: u64 = 32;
const SENDER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 77);

struct Contestant {
    socket: UdpSocket,
    sink: Attached,
}

impl Contestant {
    fn new(lab: &Lab, node: &Node, vip: &str, sink: Attached) -> Self {
        let (port, mac) = (format!("{}-port", node.name()), node.mac());
        lab.switch
            .ip(&format!("route add {vip} dev {port}\nneigh add {vip} dev {port} lladdr {mac}"));
        let socket = lab.switch.enter(|| UdpSocket::bind((SENDER, 0))).unwrap();
        socket.connect((vip, PORT)).unwrap();
        Self { socket, sink }
    }

    /// Each system call sends a `burst`, which the kernel cuts up before the link.
    fn time(&self, burst: u64) -> f64 {
        setsockopt(&self.socket, UdpGsoSegment, &(PAYLOAD as i32)).unwrap();
        let payload = vec![0; PAYLOAD * burst as usize];
        let (before, began) = (self.sink.swallowed(), Instant::now());
        for sent in (WINDOW..=PACKETS).step_by(WINDOW as usize) {
            (0..WINDOW / burst)
                .for_each(|_| assert_eq!(self.socket.send(&payload).unwrap(), payload.len()));
            // The kernel may have left them to a thread of its own.
            while self.sink.swallowed() < before + sent {
                assert!(began.elapsed() < lab::PATIENCE, "packets were lost");
                std::thread::yield_now();
            }
        }
        began.elapsed().as_nanos() as f64 / PACKETS as f64
    }
}

pub fn run() -> Table {
    let lab = Lab::wire(Config { nodes: 6, ..Attach::Native.into() });
    let [ours, backend_node, theirs, xdp_floor, tc_floor, mirror] = &lab.nodes[..] else {
        unreachable!()
    };
    lab.declare_nodes(&lab.nodes[..2]);
    [ours, backend_node].iter().for_each(|node| node.agent.spawn());
    lab.settle();
    lab.apply(&far_service(&lab));
    kube_proxy(theirs, "203.0.113.3", "10.244.2.100:8080");
    theirs.run("ping -c 1 192.0.2.12");
    lab.switch.ip(&format!("addr add {SENDER}/32 dev lo"));

    let sink = |name, (host, device), len, to: &str| {
        Attached::new(name, host, device).taking(len, to.parse().unwrap())
    };
    let vip = ROUTED_VIPS[0].to_string();
    let contestants = [
        (ours, &*vip, sink("sink", (&lab.switch, "n1-port"), ENCAPSULATED, "192.0.2.12")),
        (xdp_floor, "203.0.113.4", sink("sink", (xdp_floor, "eth0"), BARE, "203.0.113.4")),
        (theirs, "203.0.113.3", sink("sink_tc", (&lab.switch, "n3-port"), BARE, "10.244.2.100")),
        (tc_floor, "203.0.113.5", sink("sink_tc", (tc_floor, "eth0"), BARE, "203.0.113.5")),
        (mirror, "203.0.113.6", sink("sink", (&lab.switch, "n6-port"), BARE, "203.0.113.6")),
    ]
    .map(|(node, vip, sink)| Contestant::new(&lab, node, vip, sink));
    let _mirror = Attached::new("mirror", mirror, "eth0");
    crate::pin();

    let mut table = Table::new(
        "Nanoseconds for a 64-byte UDP packet from a socket, through an entry node",
        ["forwarded", "dropped at once", "added", "share of nftables'"],
    );
    // Earlier kernels cut up no datagram for a device that leaves checksums to them.
    let has_bursts = KernelVersion::current().unwrap() >= KernelVersion::new(6, 11, 0);
    for (burst, manner) in
        [(1, "one at a time")].into_iter().chain(has_bursts.then_some((BURST, "in bursts")))
    {
        let rounds = Rounds::of(ROUNDS, contestants.len(), |index| contestants[index].time(burst));
        // Each contestant, and the one that drops at its hook.
        let nftables = [2, 3];
        for (name, pair) in [("Penstock", [0, 1]), ("XDP_TX alone", [4, 1]), ("nftables", nftables)]
        {
            let added = |round: &[f64], [whole, floor]: [usize; 2]| round[whole] - round[floor];
            let [whole, floor] = pair.map(|index| rounds.figure(|round| round[index]));
            let share = rounds.figure(|round| added(round, pair) / added(round, nftables));
            table.push(
                &format!("{name}, {manner}"),
                [whole, floor, rounds.figure(|round| added(round, pair)), share],
            );
        }
    }
    lab.assert_no_drops_but(&[]);
    table
}
