//! What must hold before the agent or `cleanup` touches anything, and what `doctor` checks first.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

const OLDEST_KERNEL: (u32, u32) = (6, 1);

const NET_ADMIN: u64 = 1 << 12;
const NET_RAW: u64 = 1 << 13;
const SYS_ADMIN: u64 = 1 << 21;
const PERFMON: u64 = 1 << 38;
const BPF: u64 = 1 << 39;

/// Returns its release.
pub fn kernel() -> Result<String> {
    let system = nix::sys::utsname::uname()?;
    let release = system.release().to_string_lossy();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let (major, minor) = OLDEST_KERNEL;
    ensure!(
        (numbers.next(), numbers.next()) >= (Some(major), Some(minor)),
        "this kernel is Linux {release}, and Penstock needs {major}.{minor} or newer"
    );
    Ok(release.into())
}

pub fn privileges() -> Result<()> {
    let status =
        fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let needed = [
        ("CAP_NET_ADMIN", NET_ADMIN),
        ("CAP_NET_RAW", NET_RAW),
        ("CAP_BPF", BPF | SYS_ADMIN),
        ("CAP_PERFMON", PERFMON | SYS_ADMIN),
    ];
    let lacking = needed.iter().filter(|(_, any)| effective.unwrap_or(0) & any == 0);
    let missing = lacking.map(|(name, _)| name).join(", ");
    ensure!(missing.is_empty(), "missing privileges: run as root, or grant {missing}");
    Ok(())
}

/// Makes this process the only one that uses a directory, until the result is dropped.
pub fn lock(dir: &Path) -> Result<File> {
    let shown = dir.display();
    let file = File::open(dir).with_context(|| format!("cannot open {shown}"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("an agent is running with {shown}; stop it first"),
        Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {shown}")),
    }
}
