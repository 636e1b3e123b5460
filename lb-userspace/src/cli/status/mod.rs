//! `penstock status`: calls the agent, and prints its response for a person or a script.

mod report;
mod watch;

use std::{fmt, time::Duration};

use anyhow::{Context, Result};

use super::output::{Format, Output, print, print_json};
use crate::{
    agent::StateDir,
    api::{Request, local, status::Status},
    escape,
    flags::duration,
};

#[derive(clap::Args)]
pub struct Options {
    /// Show rates, anew each time that this has passed; in JSON, a line each time
    #[arg(long, short, value_name = "TIME", num_args = 0..=1, default_missing_value = "1s")]
    #[arg(value_parser = duration)]
    watch: Option<Duration>,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    output: Output,
}

pub fn run(Options { watch, state, output }: &Options) -> Result<()> {
    if let Some(interval) = *watch {
        return watch::run(&state.state_dir, interval, output.output);
    }
    // As it is, since a later agent may have more to say than this release knows.
    let json = local::call_raw(&state.state_dir, None, Request::Status)?;
    // Nearly every string in it is someone else's, so none is left to the report to escape.
    let status: Status = serde_json::from_str(&json)
        .and_then(|response| serde_json::from_value(escape::strings(response)))
        .context("cannot understand the agent's answer")?;
    let _ = match output.output {
        Format::Json => print_json(&(json + "\n")),
        Format::Text => print(&fmt::from_fn(|out| report::write(out, &status)).to_string()),
    };
    Ok(())
}
