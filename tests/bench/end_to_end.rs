//! Real connections from a client, through an entry node, to a pod on another node.
//!
//! Every link has the same offloads. Client, balancer and server share one CPU, so each figure
//! shows what the whole way costs.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream},
    thread,
    time::Instant,
};

use lab::{Attach, Config, Lab, Node, PORT, Pod, ROUTED_VIPS, Service, daemons::Server};

use crate::report::{Rounds, Table};

const ROUNDS: usize = 21;
const SERVER_PORT: u16 = 9000;
const CONNECTIONS: usize = 400;
const EXCHANGES: usize = 2_000;
const MESSAGE: usize = 64;
const CHUNK: usize = 1 << 17;
const CHUNKS: usize = 256;

/// The first byte of a connection.
const GREET: u8 = b'g';
const ECHO: u8 = b'e';
const DOWNLOAD: u8 = b'd';
const UPLOAD: u8 = b'u';

type Measure = fn(IpAddr) -> f64;

/// With whether more is better.
const MEASURES: [(&str, Measure, bool); 4] = [
    ("connections a second", connection_rate, true),
    ("download, Gbit/s", |vip| throughput(vip, DOWNLOAD), true),
    ("upload, Gbit/s", |vip| throughput(vip, UPLOAD), true),
    ("p99 round trip, µs", latency, false),
];

/// The rules that kube-proxy's nftables mode has for a load balancer with one endpoint, in short.
pub fn kube_proxy(node: &Node, vip: &str, endpoint: &str) {
    node.nft(&format!(
        "table ip proxy {{
           chain endpoint {{ meta l4proto {{ tcp, udp }} dnat to {endpoint}; }}
           chain service {{ meta mark set mark or 0x4000; numgen random mod 1 vmap {{ 0 : goto endpoint }}; }}
           map services {{ type ipv4_addr . inet_proto . inet_service : verdict;
             elements = {{ {vip} . tcp . {PORT} : goto service, {vip} . udp . {PORT} : goto service }}; }}
           chain arriving {{ type nat hook prerouting priority dstnat; ip daddr . meta l4proto . th dport vmap @services; }}
           chain leaving {{ type nat hook postrouting priority srcnat;
             mark and 0x4000 != 0 meta mark set mark xor 0x4000 masquerade fully-random; }}
         }}\n"
    ));
}

fn start_haproxy(node: &Node, vip: &str, endpoint: &str) -> Server {
    let configuration = format!(
        "global\n maxconn 100\n nbthread 1\nlisten web\n mode tcp\n option splice-auto\n timeout client 10s
         timeout server 10s\n timeout connect 10s\n bind {vip}:{PORT}\n server pod {endpoint}\n"
    );
    node.ip(&format!("addr add {vip}/32 dev lo"));
    Server::haproxy(node, PORT, &configuration)
}

/// Serves one connection at a time, for as long as the benchmark runs.
fn serve(pod: &Pod) {
    let listener = pod.enter(|| TcpListener::bind((pod.addresses[0], SERVER_PORT))).unwrap();
    let answer = |mut stream: TcpStream, chunk: &mut [u8]| {
        stream.set_nodelay(true)?;
        stream.read_exact(&mut chunk[..1])?;
        match chunk[0] {
            ECHO => (0..EXCHANGES).try_for_each(|_| {
                stream.read_exact(&mut chunk[..MESSAGE])?;
                stream.write_all(&chunk[..MESSAGE])
            }),
            DOWNLOAD => (0..CHUNKS).try_for_each(|_| stream.write_all(chunk)),
            UPLOAD => (0..CHUNKS).try_for_each(|_| stream.read_exact(chunk)),
            _ => Ok(()),
        }?;
        stream.write_all(b"!")
    };
    thread::spawn(move || {
        let mut chunk = vec![0; CHUNK];
        listener.incoming().for_each(|stream| answer(stream.unwrap(), &mut chunk).unwrap());
    });
}

/// Seconds for a connection in which `talk` is all that is said.
fn converse(vip: IpAddr, purpose: u8, talk: impl FnOnce(&mut TcpStream)) -> f64 {
    let (began, mut stream) = (Instant::now(), TcpStream::connect((vip, PORT)).unwrap());
    stream.set_nodelay(true).and(stream.write_all(&[purpose])).unwrap();
    talk(&mut stream);
    let mut last = Vec::new();
    stream.read_to_end(&mut last).unwrap();
    assert_eq!(last, b"!");
    began.elapsed().as_secs_f64()
}

fn connection_rate(vip: IpAddr) -> f64 {
    CONNECTIONS as f64 / (0..CONNECTIONS).map(|_| converse(vip, GREET, |_| {})).sum::<f64>()
}

fn throughput(vip: IpAddr, direction: u8) -> f64 {
    let mut chunk = vec![0; CHUNK];
    let mut step = |stream: &mut TcpStream| match direction {
        DOWNLOAD => stream.read_exact(&mut chunk),
        _ => stream.write_all(&chunk),
    };
    let took = converse(vip, direction, |stream| (0..CHUNKS).for_each(|_| step(stream).unwrap()));
    (8 * CHUNK * CHUNKS) as f64 / took / 1e9
}

fn latency(vip: IpAddr) -> f64 {
    let (mut times, mut message) = (Vec::new(), [0; MESSAGE]);
    converse(vip, ECHO, |stream| {
        times.extend((0..EXCHANGES).map(|_| {
            let began = Instant::now();
            stream.write_all(&message).and_then(|()| stream.read_exact(&mut message)).unwrap();
            began.elapsed()
        }));
    });
    times.sort();
    times[EXCHANGES * 99 / 100].as_secs_f64() * 1e6
}

fn compare(attach: Attach, mode: &str) -> Table {
    let lab = Lab::wire(Config { nodes: 5, ..attach.into() });
    let [ours, backend_node, nftables, haproxy, _] = &lab.nodes[..] else { unreachable!() };
    if attach == Attach::Native {
        // As on the nodes' links. Penstock's replies cross no other, and would stay GSO packets.
        lab.switch.run("ethtool -K neighbour-port tx off gro on");
    }
    let pods = lab.pods([1, 4]);
    lab.declare_nodes(&lab.nodes[..2]);
    [ours, backend_node].iter().for_each(|node| node.agent.spawn());
    lab.settle();
    let service = Service::web(&pods[..1]).at("web", ROUTED_VIPS).over("TCP").to_port(SERVER_PORT);
    lab.apply(&service.annotate("loadbalancer.openstack.org/enable-health-monitor", "false"));

    crate::pin();
    pods.iter().for_each(serve);
    let vips = [&*ROUTED_VIPS[0].to_string(), "203.0.113.3", "203.0.113.4"].map(str::to_owned);
    let endpoint = format!("{}:{SERVER_PORT}", pods[1].addresses[0]);
    kube_proxy(nftables, &vips[1], &endpoint);
    let _haproxy = start_haproxy(haproxy, &vips[2], &endpoint);
    for (vip, node) in vips.iter().zip([ours, nftables, haproxy]) {
        node.sysctl("ipv4/conf/all/send_redirects", "0");
        node.sysctl("ipv4/conf/eth0/send_redirects", "0");
        lab.neighbour.ip(&format!("route add {vip} via {}", node.addresses[0]));
    }

    let mut table = Table::new(
        format!("End to end, with {mode}; a ratio above 1 is in Penstock's favour"),
        ["Penstock", "nftables", "HAProxy", "to nftables", "to HAProxy"],
    );
    for (name, measure, more_is_better) in MEASURES {
        let rounds =
            lab.neighbour.enter(|| Rounds::of(ROUNDS, 3, |it| measure(vips[it].parse().unwrap())));
        let lead = |other: usize| {
            rounds
                .figure(|round| (round[0] / round[other]).powi(if more_is_better { 1 } else { -1 }))
        };
        let own = [0, 1, 2].map(|index| rounds.figure(|round| round[index]));
        table.push(name, own.into_iter().chain([lead(1), lead(2)]));
    }
    lab.assert_no_drops_but(&[]);
    table
}

pub fn run() -> [Table; 2] {
    [(Attach::Native, "native XDP"), (Attach::Tc, "tc")]
        .map(|(attach, mode)| crate::apart(|| compare(attach, mode)))
}
