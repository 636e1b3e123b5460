//! Starts the build of the eBPF programs early.
//!
//! Cargo gets to our build scripts after nearly all dependencies, when nothing is left for the other
//! CPUs to do. The programs take a minute from cold, on one CPU.

#[expect(dead_code, reason = "the rest is for build scripts")]
#[path = "../../lb-ebpf/compile.rs"]
mod compile;

use std::{env::consts::ARCH, process::Command};

use anyhow::Result;

use crate::{
    shell::{cargo, output, target_dir, together},
    tools,
};

/// Compiles the programs while `build` runs. Its build scripts find them done, or wait for them.
pub fn compile_during<T>(build: impl FnOnce() -> Result<T>) -> Result<T> {
    tools::for_building()?;
    let compile = || {
        let (big_endian, dir) = (cfg!(target_endian = "big"), target_dir().join("kernel"));
        // Build scripts have this variable, and aya's crates are compiled again if it differs.
        let host = output(Command::new("rustc").arg("--print=host-tuple")).unwrap_or_default();
        // A build script meets any error again, and reports it.
        output(compile::configure(cargo().env("HOST", host), big_endian, ARCH, &dir));
        Ok(())
    };
    together(compile, build)
}
