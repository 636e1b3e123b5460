//! `cargo xtask bench`. Times swing between runs, so contestants are interleaved within one, and
//! compared by their medians. `docs/performance.md` has the method.

mod bystander;
mod steer;

fn main() {
    // A lab belongs to its thread, and so does the choice of processor.
    for part in [steer::run, bystander::run] {
        std::thread::spawn(part).join().unwrap();
    }
}

/// Measures each of `N` contestants `rounds` times, in turn. Returns each one's median.
fn interleave<const N: usize>(rounds: usize, mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..rounds {
        // Nobody always goes first.
        for contestant in (round..round + N).map(|turn| turn % N) {
            samples[contestant].push(measure(contestant));
        }
    }
    samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[samples.len() / 2]
    })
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
