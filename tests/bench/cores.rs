//! Whether two CPUs that handle different flows get in each other's way.

use std::{thread, time::Instant};

use lab::{Attach, Config, Lab, ROUTED_VIPS, Service, VIPS};

use crate::{
    feeder::{Expected, Feeder, Load},
    report::{Rounds, Table},
    steer::far_service,
};

const ROUNDS: usize = 9;

/// Millions of packets a second, with each feeder on a CPU of its own. It goes by the wall
/// clock, so that feeders which took turns would gain nothing.
fn together(feeders: &mut [Feeder], load: &Load, clients: u32) -> f64 {
    let began = Instant::now();
    thread::scope(|scope| {
        for (number, feeder) in feeders.iter_mut().enumerate() {
            scope.spawn(move || {
                crate::pin_on(crate::cpus::<2>()[number]);
                feeder.gross(&load.clients(number as u32 * clients, clients))
            });
        }
    });
    feeders.len() as f64 * f64::from(load.repeats) / began.elapsed().as_secs_f64() / 1e6
}

pub fn run() -> Table {
    let lab = Lab::start(Config { nodes: 2, ..Attach::Native.into() });
    let node = &lab.nodes[0];
    lab.apply(&far_service(&lab));
    let pod = lab.pod(0);
    lab.apply(&Service::web([&pod]).at("near", VIPS));
    let translated = Expected::Translated(pod.addresses[0]);

    let mut table = Table::new(
        "Millions of packets a second, the feeder's work included",
        ["one CPU", "two", "ratio"],
    );
    let mut feeders = [Feeder::of(node), Feeder::of(node)];
    for (name, mut load, clients, millions) in [
        ("not ours", Load::segments(node, node.addresses[0], Expected::Untouched), 1_000, 20),
        ("steer", Load::segments(node, ROUTED_VIPS[0], Expected::Encapsulated), 1_000, 12),
        ("deliver", Load::datagrams(node, VIPS[0], translated), 1_000, 4),
        ("deliver a SYN flood", Load::syns(node, VIPS[0], translated), 1 << 27, 1),
    ] {
        // Long enough to drown the milliseconds that each run waits before it begins.
        load.repeats = millions * 1_000_000;
        let rounds = Rounds::of(ROUNDS, 2, |more| together(&mut feeders[..=more], &load, clients));
        let [one, two] = [0, 1].map(|index| rounds.figure(|round| round[index]));
        table.push(name, [one, two, rounds.figure(|round| round[1] / round[0])]);
    }
    lab.assert_no_drops_but(&[]);
    table
}
