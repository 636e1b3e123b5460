//! `cargo xtask`: builds, tests and shows Penstock, installing what that takes.

mod shell;
mod tools;

use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::shell::{as_root, cargo, is_root, release_binary, replace_self, run};

/// lb-ebpf is built by the others' build scripts. Always naming the same packages lets the steps
/// share their dependencies' builds.
const PACKAGES: [&str; 2] = ["--workspace", "--exclude=lb-ebpf"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/penstock, with the eBPF programs inside
    Build,
    /// Build the agent and run it on this machine
    Run {
        /// Flags for `penstock agent`
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Show three nodes at work, in network namespaces
    Demo {
        /// Leave the lab up to play with
        #[arg(long)]
        keep: bool,
        /// Take down a lab that was left up
        #[arg(long, conflicts_with = "keep")]
        down: bool,
    },
    /// Check formatting and lints, then run the unit tests and the scenarios
    Test {
        /// Run only the tests whose names contain this, and skip the checks
        filter: Option<String>,
    },
    /// Measure what a packet costs
    Bench,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Build => build(),
        Task::Run { arguments } => {
            let flags = arguments.strip_prefix(&["agent".to_owned()]).unwrap_or(&arguments);
            build().and_then(|()| {
                replace_self(
                    as_root(release_binary("penstock"), "to load the programs")?
                        .arg("agent")
                        .args(flags),
                )
            })
        }
        Task::Demo { keep, down } => {
            in_the_lab("demo", keep.then_some("--keep").or(down.then_some("--down")))
        }
        Task::Test { filter } => test(filter.as_deref()),
        Task::Bench => in_the_lab("bench", None),
    };
    result.map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn build() -> Result<()> {
    tools::for_building()?;
    run(cargo().args(["build", "--release", "--bin=penstock"]).args(PACKAGES))
}

fn in_the_lab(program: &str, flag: Option<&str>) -> Result<()> {
    tools::for_building()?;
    tools::for_the_lab()?;
    run(cargo().args(["build", "--release", "--bin=penstock", "--bin", program]).args(PACKAGES))?;
    replace_self(as_root(release_binary(program), "to make network namespaces")?.args(flag))
}

fn test(filter: Option<&str>) -> Result<()> {
    tools::for_building()?;
    tools::for_the_lab()?;
    if filter.is_none() {
        lint()?;
    }
    let test = |targets: &[&str]| {
        let mut command = cargo();
        command.args(["test", "--locked"]).args(PACKAGES).args(targets).args(filter);
        command
    };
    run(cargo().args(["build", "--locked", "--all-targets"]).args(PACKAGES))?;
    run(&mut test(&["--lib", "--test=check"]))?;

    let mut scenarios: Command = test(&["--test=scenarios"]);
    if !is_root() {
        eprintln!("xtask: asking for root, to run the scenarios in network namespaces");
        scenarios.args(["--config", "target.'cfg(all())'.runner = 'sudo'"]);
    }
    run(&mut scenarios)
}

fn lint() -> Result<()> {
    tools::for_linting()?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    run(cargo().args([
        "clippy",
        "--locked",
        "--workspace",
        "--all-targets",
        "--",
        "--deny=warnings",
    ]))?;
    // Again as the kernel's target sees it: some of it is compiled only there.
    let kernel =
        ["--package=lb-ebpf", "--profile=ebpf", "--target=bpfel-unknown-none", "-Zbuild-std=core"];
    run(cargo()
        .env("RUSTC_BOOTSTRAP", "1")
        .arg("clippy")
        .args(kernel)
        .args(["--", "--deny=warnings"]))
}
