//! `penstock capture`: what the programs make of each packet, as lines or as pcapng.

mod packet;
mod pcapng;

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use lb_common::maps::capture::Filter;

use self::{packet::Packet, pcapng::Pcapng};
use super::{
    output::{Format, Output, complain, print, print_json},
    selection::Selection,
};
use crate::{
    agent::StateDir, api::local, dataplane::bpf::Capture, diag, flags::duration, preflight,
    private_file, shutdown,
};

/// How many packets are taken between two looks at the clock.
const BATCH: u64 = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// Write pcapng to this file, or with - to standard output
    #[arg(long, short, value_name = "FILE")]
    write: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Only what is dropped or refused
    #[arg(long)]
    drops: bool,
    /// Stop after so many packets
    #[arg(long, short, default_value_t = 10_000)]
    count: u64,
    /// Or after so long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    output: Output,
}

pub async fn run(options: &Options) -> Result<()> {
    let status = local::status(&options.state.state_dir)?;
    let mut stop = pin!(shutdown::requested()?);
    let filter = Filter { only_drops: options.drops.into(), ..options.selection.filter()? };
    let pins = diag::pins(&status)?;
    let _only_one =
        preflight::lock(&pins.links()).ok().context("another capture is running; stop it first")?;
    let mut file = options.write.as_deref().map(open).transpose()?.map(Pcapng::new).transpose()?;
    let (mut capture, end) = (Capture::open(pins, filter)?, Instant::now() + options.duration);
    complain(format_args!("capturing on node {}", status.node), ());

    let mut taken = 0;
    while taken < options.count && Instant::now() < end && (&mut stop).now_or_never().is_none() {
        capture.wait()?;
        let next = || capture.take().map(|(header, frames)| Packet::new(&header, frames, &status));
        let limit = BATCH.min(options.count - taken) as usize;
        let batch = Vec::from_iter(std::iter::from_fn(next).take(limit));
        taken += batch.len() as u64;
        let written = match (&mut file, options.output.output) {
            (Some(file), _) => file.write(&batch),
            (None, Format::Text) => batch.iter().try_for_each(|it| print(&format!("{it}\n"))),
            (None, Format::Json) => {
                batch.iter().try_for_each(|it| print_json(&(serde_json::to_string(it)? + "\n")))
            }
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            other => other.context("cannot write the capture")?,
        }
    }
    complain(format_args!("{taken} packets; {} more came too fast", capture.lost()), Ok(()))
}

fn open(path: &Path) -> Result<Box<dyn Write>> {
    if path == Path::new("-") {
        let is_terminal = io::stdout().is_terminal();
        ensure!(!is_terminal, "pcapng is not for a terminal; pipe it to `tshark -r -`");
        return Ok(Box::new(io::stdout()));
    }
    // It holds other people's traffic.
    let file = private_file::create(path);
    Ok(Box::new(file.with_context(|| format!("cannot write {}", path.display()))?))
}
