//! `cargo xtask chaos`. `docs/reliability.md` has the method.

use std::{fs, path::PathBuf, process::ExitCode, time::Duration};

use clap::Parser;
use lab::{
    Attach,
    chaos::{Run, Schedule, Setup, soak},
};

/// Holds streams and a flow of new connections through faults that overlap at random
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Options {
    /// The same seed gives the same schedule
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many faults to inflict
    #[arg(long, value_name = "N", default_value_t = 50)]
    faults: usize,
    /// Go on for this long instead, and watch what two agents use
    #[arg(long, value_name = "TIME", conflicts_with = "faults")]
    soak: Option<humantime::Duration>,
    /// The mean time from one fault to the next
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = gap)]
    gap: Duration,
    /// How many streams to hold
    #[arg(long, value_name = "N", default_value_t = 1_000)]
    streams: usize,
    /// How the agents attach their programs
    #[arg(long, value_name = "MODE", default_value = "native")]
    attach: Attach,
    /// Another `penstock` binary, to upgrade to and from
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Write the faults, the losses and the agents' logs there, in the order of time
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
}

fn gap(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.ok_or("write a time such as 2s")
}

fn main() -> ExitCode {
    lab::use_default_tables();
    let Options { seed, faults, soak, gap, streams, attach, against, log } = Options::parse();
    let mut setup = Setup { against, ..attach.into() };
    setup.load.streams = streams;
    let (mut run, trends) = match soak {
        Some(span) => {
            let (run, trends) = soak::run(setup, span.into(), seed, gap);
            (run, Some(trends))
        }
        None => (Run::start(setup, &Schedule::of(faults, seed, gap)), None),
    };
    let report = run.finish();
    println!("\n{report}");
    trends.iter().for_each(|trends| println!("{trends}"));
    if let Some(file) = log {
        fs::write(file, run.history(&report)).expect("cannot write --log");
    }
    let is_well = report.is_clean() && trends.is_none_or(|trends| trends.are_flat());
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
