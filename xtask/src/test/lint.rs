//! The checks of the source that the build has not made already.

use std::process::Command;

use anyhow::Result;

use crate::{
    shell::{REPOSITORY, cargo, target_dir},
    tools,
};

const SCRIPTS: [&str; 5] = [
    ".ci/run",
    "tests/src/kubernetes/node.sh",
    "deploy/debian/postinst",
    "deploy/debian/prerm",
    "deploy/debian/postrm",
];

const MEMBERS: [&str; 5] = ["lb-common", "lb-ebpf", "lb-userspace", "tests", "xtask"];

/// Each with its name.
pub fn all() -> Result<impl Iterator<Item = (&'static str, Command)>> {
    let auditors = tools::for_auditing()?;
    let with = |mut command: Command, arguments: &[&str]| {
        command.current_dir(REPOSITORY).args(arguments);
        command
    };
    let auditor = |name| Command::new(auditors.join(name));
    // Advisories need their database from the network: `cargo deny check advisories`.
    let checks = ["--locked", "check", "bans", "licenses", "sources"];

    // The other crates have been through clippy as they were built.
    let mut clippy = with(cargo(), &["clippy", "--package=lb-ebpf", "--profile=ebpf"]);
    clippy.env("RUSTC_BOOTSTRAP", "1").args(["--target=bpfel-unknown-none", "-Zbuild-std=core"]);
    clippy.arg("--target-dir").arg(target_dir().join("kernel")).args(["--", "--deny=warnings"]);

    let all = [
        ("cargo fmt", with(cargo(), &["fmt", "--all", "--check"])),
        ("shellcheck", with(Command::new("shellcheck"), &SCRIPTS)),
        ("cargo deny", with(auditor("cargo-deny"), &checks)),
        ("cargo machete", with(auditor("cargo-machete"), &[&["--"], &MEMBERS[..]].concat())),
        ("clippy on lb-ebpf", clippy),
    ];
    Ok(all.into_iter())
}
