//! Builds the last release from the repository's history, for the tests that upgrade from it.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    PACKAGES,
    shell::{cargo, output, run, target_dir},
};

const VERSION: &str = "0.1.0";
const COMMIT: &str = "ba0266b09064d802cd5b8a6cfc6167e75dfaf704";

/// Makes `target/releases/VERSION/penstock`, unless that is there.
pub fn build() -> Result<()> {
    let folder = target_dir().join("releases").join(VERSION);
    let (binary, work) = (folder.join("penstock"), folder.join("work"));
    if binary.is_file() {
        return Ok(());
    }
    eprintln!("xtask: building release {VERSION}, once");
    fs::create_dir_all(&work)?;
    check_out(&work)?;
    mark_version(&work.join("Cargo.toml"))?;
    run(cargo()
        .current_dir(&work)
        .env("CARGO_INCREMENTAL", "0")
        // With a test among the targets, the dependencies have the features of ours.
        .args(["build", "--bin=penstock", "--test=check", "--target-dir=target"])
        .args(PACKAGES)
        // The built dependencies are shared, and our own binary is left in its place.
        .arg(format!("--config=build.build-dir={:?}", target_dir())))?;
    fs::rename(work.join("target/debug/penstock"), binary)?;
    Ok(fs::remove_dir_all(work)?)
}

fn check_out(folder: &Path) -> Result<()> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        git
    };
    output(git().args(["cat-file", "-e", COMMIT])).with_context(|| {
        format!(
            "git does not find commit {COMMIT}, which is release {VERSION}; use a clone with its \
             whole history, or run `git fetch --unshallow` in a shallow one"
        )
    })?;
    let archive = folder.join("source.tar");
    run(git().args(["archive", COMMIT, "--output"]).arg(&archive))?;
    Ok(tar::Archive::new(fs::File::open(archive)?).unpack(folder)?)
}

/// Cargo tells a workspace's crates apart by name and version, and not by where the workspace is.
/// With the same version as ours, it would take our build of them for the release's.
fn mark_version(manifest: &Path) -> Result<()> {
    let (text, line) = (fs::read_to_string(manifest)?, format!("\nversion = \"{VERSION}\"\n"));
    ensure!(text.contains(&line), "commit {COMMIT} does not have version {VERSION}");
    let marked = format!("\nversion = \"{VERSION}+release\"\n");
    Ok(fs::write(manifest, text.replace(&line, &marked))?)
}
