//! `cargo xtask bench`. Times swing from second to second, so contestants take turns, and are
//! compared within each round. `docs/performance.md` has the method.

mod bystander;
mod features;
mod feeder;
mod kubernetes;
mod steer;

use std::{path::PathBuf, thread};

use clap::Parser;

#[derive(Parser)]
struct Options {
    /// Another `penstock` binary to compare with
    #[arg(long)]
    against: Option<PathBuf>,
    /// Measure instead how soon a new Service works, in a real Kubernetes cluster
    #[arg(long)]
    kubernetes: bool,
}

fn main() {
    let Options { against, kubernetes } = Options::parse();
    if kubernetes {
        return kubernetes::run();
    }
    // A lab belongs to its thread, and so does the choice of processor.
    thread::spawn(steer::run).join().unwrap();
    thread::spawn(|| features::run(against)).join().unwrap();
    thread::spawn(bystander::run).join().unwrap();
}

/// Measures each of `N` contestants once a round, in turn.
fn interleave<const N: usize>(
    rounds: usize,
    mut measure: impl FnMut(usize) -> f64,
) -> Vec<[f64; N]> {
    let round = |round: usize| {
        let mut results = [0.0; N];
        // Nobody always goes first.
        for contestant in (round..round + N).map(|turn| turn % N) {
            results[contestant] = measure(contestant);
        }
        results
    };
    (0..rounds).map(round).collect()
}

/// The median over the rounds of what `figure` makes of each.
fn median<const N: usize>(rounds: &[[f64; N]], figure: impl Fn([f64; N]) -> f64) -> f64 {
    let mut figures: Vec<_> = rounds.iter().copied().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Keeps this thread, and those that it starts, on one processor.
fn pin() {
    use nix::{
        sched::{CpuSet, sched_getcpu, sched_setaffinity},
        unistd::Pid,
    };

    let mut one = CpuSet::new();
    one.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &one).unwrap();
}
