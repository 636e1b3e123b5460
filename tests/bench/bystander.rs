//! What Penstock costs traffic that is not its own: one TCP stream to a node's own address, against
//! the same to a node with an empty program.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Instant,
};

use lab::{Attach, Config, Lab, Netns, Service};

use crate::{
    helpers::Attached,
    report::{Rounds, Table},
};

const ROUNDS: usize = 201;
const CHUNK: usize = 1 << 17;

pub fn run() -> Table {
    let mut table = Table::new(
        "Gbit/s of one TCP stream that is not ours, with both ends on one CPU",
        ["Penstock", "empty program", "ratio"],
    );
    for (attach, name, chunks) in [(Attach::Native, "native XDP", 128), (Attach::Tc, "tc", 1024)] {
        let rounds = crate::apart(|| compare(attach, chunks));
        let [ours, empty] = [0, 1].map(|index| rounds.figure(|round| round[index]));
        table.push(name, [ours, empty, rounds.figure(|round| round[0] / round[1])]);
    }
    table
}

fn compare(attach: Attach, chunks: usize) -> Rounds {
    let lab = Lab::wire(Config { nodes: 2, ..attach.into() });
    let pods = lab.pods([0, 1]);
    lab.nodes[0].agent.start();
    lab.nodes[0].agent.apply(&Service::web(&pods[..1]));
    let empty = if attach == Attach::Native { "empty" } else { "empty_tc" };
    let _empty = Attached::new(empty, &lab.nodes[1], "eth0");

    crate::pin();
    Rounds::of(ROUNDS, 2, |node| throughput(&lab.neighbour, &lab.nodes[node], chunks))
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
