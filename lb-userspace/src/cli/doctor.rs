//! `penstock doctor`: prints the findings, each with its fix.

use anyhow::{Result, ensure};
use serde_json::json;

use super::output::{BAD, GOOD, Output, WARNING, json_name, paint};
use crate::{
    agent::StateDir,
    diag::doctor::{self, Finding, Level},
    escape::Escaped,
};

#[derive(clap::Args)]
pub struct Options {
    /// An uplink to check; may be repeated [default: the agent's, or those that it would find]
    #[arg(long = "interface", env = "PENSTOCK_INTERFACE", value_name = "NAME")]
    #[arg(value_delimiter = ',')]
    interfaces: Vec<String>,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    output: Output,
}

pub async fn run(Options { interfaces, state, output }: &Options) -> Result<()> {
    let findings = doctor::check(&state.state_dir, interfaces).await?;
    let failures = findings.iter().filter(|finding| finding.level == Level::Failure).count();
    let text = String::from_iter(findings.iter().map(describe));
    output.output.print(&json!({"healthy": failures == 0, "findings": findings}), &text)?;
    ensure!(failures == 0, "{failures} of {} checks failed", findings.len());
    Ok(())
}

fn describe(Finding { level, check, detail, fix }: &Finding) -> String {
    let style = match level {
        Level::Ok => GOOD,
        Level::Warning => WARNING,
        Level::Failure => BAD,
    };
    let (check, detail) = (Escaped(check), Escaped(detail));
    let fix = fix.as_ref().map(|fix| format!("\t\tfix: {}\n", Escaped(fix))).unwrap_or_default();
    format!("{}\t{check}\t{detail}\n{fix}", paint(style, json_name(level)))
}
