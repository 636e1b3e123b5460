//! `penstock drain`: has the agent give up all new traffic, and waits for the old to end.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use super::output::{Format, print, print_json};
use crate::{
    agent::drain::Progress,
    api::local::{self, Request},
    escape::Escaped,
};

const PACE: Duration = Duration::from_millis(250);
/// The shortest time between two lines of progress.
const LINE_PACE: Duration = Duration::from_secs(1);

fn ask(state_dir: &Path, request: Request) -> Result<Progress> {
    serde_json::from_str(&local::ask(state_dir, request)?)
        .context("cannot understand the agent's answer")
}

fn conclude(progress: &Progress, format: Format, text: Option<String>) -> Result<()> {
    match format {
        Format::Json => print_json(progress)?,
        Format::Text => text.iter().for_each(|text| print(text)),
    }
    match &progress.obstacle {
        Some(obstacle) => bail!("the agent obeys, but would forget that in a restart: {obstacle}"),
        None => Ok(()),
    }
}

pub fn undo(state_dir: &Path, format: Format) -> Result<()> {
    let progress = ask(state_dir, Request::Undrain)?;
    let text = format!("Node {} takes traffic again.\n", Escaped(&progress.node));
    conclude(&progress, format, Some(text))
}

pub fn run(state_dir: &Path, timeout: Duration, format: Format) -> Result<()> {
    // An agent that is stuck would find the order later, long after this command has failed.
    ask(state_dir, Request::Progress)?;
    let (began, mut progress) = (Instant::now(), ask(state_dir, Request::Drain)?);
    let mut shown: Option<(Instant, String)> = None;
    while progress.is_under_way() && began.elapsed() < timeout {
        let line = left(&progress);
        let is_due =
            shown.as_ref().is_none_or(|(at, old)| at.elapsed() >= LINE_PACE && *old != line);
        if is_due && format == Format::Text {
            print(&format!("{:>4}s  {line}\n", began.elapsed().as_secs()));
            shown = Some((Instant::now(), line));
        }
        thread::sleep(PACE);
        progress = ask(state_dir, Request::Progress)?;
    }

    let node = Escaped(&progress.node);
    let text = format!("Node {node} is drained, until `penstock drain --undo`.\n");
    conclude(&progress, format, progress.drained.then_some(text))?;
    ensure!(progress.draining, "someone has undone the drain");
    let advice = match progress.addresses + progress.backends {
        0 => "",
        _ => "; no other node can take its addresses or stand in for its backends",
    };
    ensure!(
        progress.drained,
        "after {}, node {node} has {}{advice}; it goes on draining until `penstock drain --undo`",
        humantime::format_duration(timeout),
        left(&progress)
    );
    Ok(())
}

fn left(Progress { addresses, backends, flows, .. }: &Progress) -> String {
    format!("{addresses} addresses, {backends} backends in rotation and {flows} flows")
}
