//! Runs the checks and the tests, on this machine's kernel and on Debian's.

use std::{
    panic::resume_unwind,
    process::Command,
    thread::{self, available_parallelism},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    PACKAGES, release,
    shell::{cargo, is_root, output, run, target_dir},
    tools,
    vm::Series,
};

const SCENARIOS: &str = "--test=scenarios";
const KUBERNETES: &str = "--test=kubernetes";
const UPGRADE: &str = "--test=upgrade";
/// What needs more than this machine's kernel can be counted on for.
const VM_ONLY: &str = "--test=vm";

const SCRIPTS: [&str; 5] = [
    ".ci/run",
    "tests/src/kubernetes/node.sh",
    "deploy/debian/postinst",
    "deploy/debian/prerm",
    "deploy/debian/postrm",
];

/// What every full run repeats on the oldest kernel.
const ON_THE_OLDEST: [(&str, &str); 2] =
    [(VM_ONLY, "verifier"), (SCENARIOS, "attaching::auto_falls_back_to_tc_and_says_why")];

/// The scenarios that are about rewriting packets, which XDP and tc each do in their own way.
const IN_BOTH_MODES: [&str; 10] = [
    "attaching",
    "forwarding",
    "fragments",
    "hairpin",
    "jumbo",
    "packets",
    "path_mtu",
    "port_security",
    "proxy",
    "translating",
];

pub fn here(filter: Option<&str>) -> Result<()> {
    let units = || run(tests(&["--lib", "--bin=xtask", "--test=check"]).args(filter));
    if filter.is_some() {
        prepare()?;
        units()?;
    } else {
        let installs = [tools::for_the_tests, tools::for_kubernetes, tools::for_the_vm];
        together(|| installs.into_iter().try_for_each(|install| install()), compile)?;
        lint()?;
        together(on_the_oldest, units)?;
    }

    // Each spends a third of its time or more waiting.
    let threads = format!("--test-threads={}", available_parallelism()?.get() * 3 / 2);
    let run_as_root = |target, names: Vec<String>| match names[..] {
        [] => Ok(()),
        _ => run(tests_as_root(&[target]).args(["--", "--exact", &threads]).args(names)),
    };
    if has_tests(KUBERNETES, filter.unwrap_or_default())? {
        tools::for_kubernetes()?;
        // The shared cluster lasts as long as its process, and is never idle.
        let (shared, others) = (list(KUBERNETES, filter.unwrap_or_default())?.into_iter())
            .partition::<Vec<_>, _>(|name| name.starts_with("cluster::"));
        run_as_root(KUBERNETES, shared)?;
        run_as_root(KUBERNETES, others)?;
    }
    let scenarios = list(SCENARIOS, filter.unwrap_or_default())?;
    run_as_root(SCENARIOS, if filter.is_some() { scenarios } else { one_mode_each(scenarios) })
}

/// Of the scenarios that have both modes, all but [`IN_BOTH_MODES`] take them in turn.
fn one_mode_each(mut names: Vec<String>) -> Vec<String> {
    let needs_both = |name: &&str| IN_BOTH_MODES.contains(&name.split("::").next().unwrap_or(name));
    let twins =
        names.iter().filter_map(|name| name.strip_suffix("::tc")).filter(|it| !needs_both(it));
    let modes = ["tc", "native"].into_iter().cycle();
    let spared = Vec::from_iter(twins.zip(modes).map(|(name, mode)| format!("{name}::{mode}")));
    eprintln!("xtask: {} scenarios run in one mode; `cargo xtask test ::` runs both", spared.len());
    names.retain(|name| !spared.contains(name));
    names
}

fn together(
    first: impl FnOnce() -> Result<()> + Send,
    second: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        second().and(first.join().unwrap_or_else(|cause| resume_unwind(cause)))
    })
}

fn on_the_oldest() -> Result<()> {
    ON_THE_OLDEST.into_iter().try_for_each(|(target, name)| {
        ensure!(has_tests(target, name)?, "no test's name contains {name}");
        boot(Series::Oldest, target, name)
    })
}

/// From the last release and back. They check that no packet is lost, so they run one at a time.
pub fn upgrade(filter: &str) -> Result<()> {
    prepare()?;
    ensure!(has_tests(UPGRADE, filter)?, "no upgrade test's name contains {filter}");
    tools::for_kubernetes()?;
    release::build()?;
    run(tests_as_root(&[UPGRADE]).args(["--", "--test-threads=1", filter]))
}

/// The fuzzers are the tests in modules named `fuzz`.
pub fn fuzz(filter: Option<&str>, seed: u64, cases: u32) -> Result<()> {
    prepare()?;
    let settings = [("PROPTEST_RNG_SEED", seed.to_string()), ("PROPTEST_CASES", cases.to_string())];
    let mut found = false;
    for target in ["--lib", SCENARIOS] {
        let mut names = list(target, "::fuzz::")?;
        names.retain(|name| name.contains(filter.unwrap_or_default()));
        if !names.is_empty() {
            let mut command = if target == SCENARIOS { tests_as_root } else { tests }(&[target]);
            run(command.envs(settings.clone()).args(["--", "--exact"]).args(names))?;
            found = true;
        }
    }
    ensure!(found, "no fuzzer's name contains {}", filter.unwrap_or_default());
    Ok(())
}

/// On one kernel, or on all. A failure does not keep the rest from running.
pub fn in_the_vm(only: Option<Series>, filter: &str) -> Result<()> {
    tools::for_the_vm()?;
    prepare()?;
    if list(VM_ONLY, filter)?.iter().any(|test| test.starts_with("ipvs::")) {
        tools::for_kubernetes()?;
    }
    let mut targets = Vec::new();
    for target in [VM_ONLY, SCENARIOS] {
        if has_tests(target, filter)? {
            targets.push(target);
        }
    }
    ensure!(!targets.is_empty(), "no scenario's name contains {filter}");

    let mut failed = Vec::new();
    for &series in only.as_ref().map_or(Series::value_variants(), std::slice::from_ref) {
        for target in &targets {
            if boot(series, target, filter).is_err() {
                failed.push(format!("{target} on Linux {series}"));
            }
        }
    }
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

fn prepare() -> Result<()> {
    tools::for_the_tests()?;
    compile()
}

fn compile() -> Result<()> {
    tools::for_building()?;
    tools::for_linting()?;
    run(cargo_with_clippy().args(["build", "--locked", "--all-targets"]).args(PACKAGES))
}

/// clippy is the compiler of our own crates, as under `cargo clippy -- --deny=warnings`. That would
/// go through all the dependencies a second time.
fn cargo_with_clippy() -> Command {
    let mut command = cargo();
    command.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "--deny=warnings");
    command
}

fn tests(targets: &[&str]) -> Command {
    let mut command = cargo_with_clippy();
    command.args(["test", "--locked"]).args(PACKAGES).args(targets);
    command
}

fn tests_as_root(targets: &[&str]) -> Command {
    const SUDO: &str = "sudo --preserve-env=UPDATE_DOCS,PROPTEST_RNG_SEED,PROPTEST_CASES";

    let mut command = tests(targets);
    if !is_root() {
        eprintln!("xtask: asking for root, to run the scenarios in network namespaces");
        command.args(["--config", &format!("target.'cfg(all())'.runner = '{SUDO}'")]);
    }
    command
}

fn has_tests(target: &str, filter: &str) -> Result<bool> {
    Ok(!list(target, filter)?.is_empty())
}

fn list(target: &str, filter: &str) -> Result<Vec<String>> {
    let list = output(tests(&[target]).args(["--", "--list", filter]));
    let list = list.context("cannot list the tests")?;
    Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}

/// Has cargo run a target's tests through `xtask vm`, one at a time.
fn boot(series: Series, target: &str, filter: &str) -> Result<()> {
    // Not `current_exe`: the build has replaced that file.
    let xtask = target_dir().join("debug/xtask");
    let runner = format!("target.'cfg(all())'.runner = [{xtask:?}, 'vm', '--kernel={series}']");
    run(tests(&[target]).args([
        "--config",
        &runner,
        "--",
        "--test-threads=1",
        "--color=never",
        filter,
    ]))
}

fn lint() -> Result<()> {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let auditors = tools::for_auditing()?;
    run(Command::new("shellcheck").current_dir(root).args(SCRIPTS))?;
    // Advisories need their database from the network: `cargo deny check advisories`.
    let checks = ["--locked", "check", "bans", "licenses", "sources"];
    run(Command::new(auditors.join("cargo-deny")).current_dir(root).args(checks))?;
    let members = ["lb-common", "lb-ebpf", "lb-userspace", "tests", "xtask"];
    run(Command::new(auditors.join("cargo-machete")).current_dir(root).arg("--").args(members))?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    // The rest has been through clippy as it was built.
    let kernel =
        ["--package=lb-ebpf", "--profile=ebpf", "--target=bpfel-unknown-none", "-Zbuild-std=core"];
    run(cargo()
        .env("RUSTC_BOOTSTRAP", "1")
        .arg("clippy")
        .args(kernel)
        .arg("--target-dir")
        .arg(target_dir().join("kernel"))
        .args(["--", "--deny=warnings"]))
}
