//! `penstock drain`: has the agent give up all new traffic, and waits for the old to end.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

use super::output::{Format, print};
use crate::{
    api::{DrainAction, Request, local, status::DrainProgress},
    escape::Escaped,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The shortest time between two lines of progress.
const PRINT_INTERVAL: Duration = Duration::from_secs(1);

fn print_result(progress: &DrainProgress, format: Format, text: &str) -> Result<()> {
    format.print(progress, text)?;
    match &progress.obstacle {
        Some(obstacle) => bail!("the agent obeys, but would forget that in a restart: {obstacle}"),
        None => Ok(()),
    }
}

pub fn run(state_dir: &Path, undo: bool, timeout: Duration, format: Format) -> Result<()> {
    let call = |action| local::call(state_dir, None, Request::Drain(action));
    if undo {
        let progress: DrainProgress = call(DrainAction::Undrain)?;
        let text = format!("Node {} takes traffic again.\n", Escaped(&progress.node));
        return print_result(&progress, format, &text);
    }

    let (began, mut progress) = (Instant::now(), call(DrainAction::Drain)?);
    let is_under_way = |it: &DrainProgress| it.draining && !it.drained && it.obstacle.is_none();
    let mut shown: Option<(Instant, String)> = None;
    while is_under_way(&progress) && began.elapsed() < timeout {
        let line = remaining(&progress);
        let is_due =
            shown.as_ref().is_none_or(|(at, old)| at.elapsed() >= PRINT_INTERVAL && *old != line);
        if is_due && format == Format::Text {
            let _ = print(&format!("{:>4}s  {line}\n", began.elapsed().as_secs()));
            shown = Some((Instant::now(), line));
        }
        thread::sleep(POLL_INTERVAL);
        progress = call(DrainAction::Progress)?;
    }

    let node = Escaped(&progress.node);
    let text = format!("Node {node} is drained, until `penstock drain --undo`.\n");
    print_result(&progress, format, if progress.drained { &text } else { "" })?;
    ensure!(progress.draining, "someone has undone the drain");
    let advice = match progress.addresses + progress.backends {
        0 => "",
        _ => "; no other node can take its addresses or stand in for its backends",
    };
    ensure!(
        progress.drained,
        "after {}, node {node} has {}{advice}; it goes on draining until `penstock drain --undo`",
        humantime::format_duration(timeout),
        remaining(&progress)
    );
    Ok(())
}

fn remaining(DrainProgress { addresses, backends, flows, .. }: &DrainProgress) -> String {
    format!("{addresses} addresses, {backends} backends in rotation and {flows} flows")
}
