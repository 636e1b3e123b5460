//! What Penstock costs traffic that is not its own: one TCP stream to a node's own address, against
//! the same to a node with an empty program.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Instant,
};

use aya::programs::{SchedClassifier, TcAttachType, Xdp, XdpMode, tc};
use lab::{Attach, Config, Lab, Netns, Service, programs};

const ROUNDS: usize = 201;
const CHUNK: usize = 1 << 17;

pub fn run() {
    println!("\nGbit/s of one TCP stream that is not ours, both ends on one processor");
    println!("(medians of {ROUNDS} rounds)\n");
    println!("{:28}{:>10}{:>16}{:>10}", "", "Penstock", "empty program", "ratio");
    for (attach, name, chunks) in [(Attach::Native, "native XDP", 128), (Attach::Tc, "tc", 1024)] {
        let rounds = thread::spawn(move || compare(attach, chunks)).join().unwrap();
        let [ours, empty] = [0, 1].map(|index| crate::median(&rounds, |round| round[index]));
        let ratio = crate::median(&rounds, |[ours, empty]| ours / empty);
        println!("{name:28}{ours:>10.2}{empty:>16.2}{ratio:>10.3}");
    }
}

fn compare(attach: Attach, chunks: usize) -> Vec<[f64; 2]> {
    let lab = Lab::wire(Config { nodes: 2, ..attach.into() });
    let pods = lab.pods([0, 1]);
    lab.nodes[0].agent.start();
    lab.nodes[0].agent.apply(&Service::web(&pods[..1]));

    let mut helpers = programs::helpers();
    lab.nodes[1].enter(|| {
        if attach == Attach::Native {
            let empty: &mut Xdp = helpers.program_mut("empty").unwrap().try_into().unwrap();
            empty.load().and_then(|()| empty.attach("eth0", XdpMode::Driver)).unwrap();
        } else {
            let empty: &mut SchedClassifier =
                helpers.program_mut("empty_tc").unwrap().try_into().unwrap();
            tc::qdisc_add_clsact("eth0").unwrap();
            empty.load().and_then(|()| empty.attach("eth0", TcAttachType::Ingress)).unwrap();
        }
    });

    crate::pin();
    crate::interleave(ROUNDS, |node| throughput(&lab.neighbour, &lab.nodes[node], chunks))
}

fn throughput(from: &Netns, to: &Netns, chunks: usize) -> f64 {
    let listener = to.enter(|| TcpListener::bind((to.addresses[0], 0))).unwrap();
    let mut sender = from.enter(|| TcpStream::connect(listener.local_addr()?)).unwrap();
    let (mut receiver, _) = listener.accept().unwrap();
    let started = Instant::now();
    thread::scope(|scope| {
        scope.spawn(move || {
            let chunk = vec![0; CHUNK];
            (0..chunks).for_each(|_| sender.write_all(&chunk).unwrap());
        });
        let mut chunk = vec![0; CHUNK];
        (0..chunks).for_each(|_| receiver.read_exact(&mut chunk).unwrap());
    });
    (8 * CHUNK * chunks) as f64 / started.elapsed().as_nanos() as f64
}
