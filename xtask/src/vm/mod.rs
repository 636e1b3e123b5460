//! Runs a program of this machine on another kernel, under QEMU.
//!
//! The guest sees this machine's files, keeps its own changes to them in memory, and has no network
//! but a hub between two virtio devices.

mod initramfs;
mod kernel;

use std::{
    env, fmt, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;

use self::kernel::Kernel;
pub use self::kernel::Series;
use crate::{shell::target_dir, tools};

/// A guest that prints nothing for this long has hung.
const SILENCE: Duration = Duration::from_secs(15 * 60);

/// What the guest writes to its second serial port before it runs the program.
const BOOTED: &str = "booted";

/// The context of every error from before the program's start, which is the machine's fault.
#[derive(Debug)]
pub struct CannotBoot(Series);

impl fmt::Display for CannotBoot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "this machine cannot boot Debian's Linux {}", self.0)
    }
}

/// Installs QEMU and fetches the kernel, unless they are there.
pub fn prepare(series: Series) -> Result<Kernel> {
    tools::for_the_vm()?;
    Kernel::fetch(series, &target_dir().join("vm"))
}

/// Runs `command` as root, in the current directory, and fails if that does.
pub fn run(series: Series, command: &[String]) -> Result<()> {
    let (mut guest, scratch) = boot(series, command).context(CannotBoot(series))?;
    let relayed = relay_console(&mut guest);
    if relayed.is_err() {
        guest.kill()?;
    }
    guest.wait()?;
    judge(series, &fs::read_to_string(scratch.path().join("status")).unwrap_or_default(), relayed)
}

/// Returns QEMU, and the directory that has its files.
fn boot(series: Series, command: &[String]) -> Result<(Child, TempDir)> {
    let kernel = prepare(series)?;
    let scratch = tempfile::tempdir_in(target_dir().join("vm"))?;
    let initramfs = initramfs::build(&kernel, &env::current_dir()?, command, scratch.path())?;
    eprintln!("xtask: booting Linux {}", kernel.release);
    let mut qemu = qemu(&kernel, &initramfs, &scratch.path().join("status"));
    Ok((qemu.spawn().context("cannot run QEMU")?, scratch))
}

/// `status` is what the guest has written to its second serial port.
fn judge(series: Series, status: &str, relayed: Result<()>) -> Result<()> {
    let Some(code) = status.strip_prefix(BOOTED).map(str::trim) else {
        let cause = relayed.err().unwrap_or(anyhow!("the guest ended before it ran anything"));
        return Err(cause.context(CannotBoot(series)));
    };
    relayed?;
    ensure!(!code.is_empty(), "Linux {series} stopped before the program did");
    ensure!(code == "0", "on Linux {series}, it ended with status {code}");
    Ok(())
}

/// The first serial port is the console. The second takes the program's exit status.
fn qemu(kernel: &Kernel, initramfs: &Path, status: &Path) -> Command {
    let mut qemu = Command::new("qemu-system-x86_64");
    // Emulation works wherever CI does; nested KVM can hang.
    qemu.args(["-accel", "tcg", "-smp", "2", "-m", "6G"])
        .args(["-nodefaults", "-no-reboot", "-display", "none"])
        .args(["-serial", "stdio", "-serial", &format!("file:{}", status.display())])
        .args(["-append", "console=ttyS0 loglevel=3 panic=-1 oops=panic mitigations=off"])
        .arg("-virtfs")
        .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap");
    qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(initramfs);
    for end in 0..2 {
        // The scenarios know them by these addresses.
        let device = format!("virtio-net-pci,netdev=end{end},mac=02:70:65:6e:00:0{end},romfile=");
        qemu.args(["-netdev", &format!("hubport,id=end{end},hubid=0")]).args(["-device", &device]);
    }
    qemu.stdin(Stdio::null()).stdout(Stdio::piped());
    qemu
}

fn relay_console(guest: &mut Child) -> Result<()> {
    let console = BufReader::new(guest.stdout.take().context("QEMU has no console")?);
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        console.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    loop {
        match lines.recv_timeout(SILENCE) {
            Ok(line) => println!("{}", String::from_utf8_lossy(&line).trim_end()),
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => bail!("the guest has been silent for {SILENCE:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_guest_that_never_reached_the_program_is_the_machines_fault() {
        let blames_the_machine = |status, relayed| {
            judge(Series::Oldest, status, relayed).err().map(|error| error.is::<CannotBoot>())
        };
        assert_eq!(blames_the_machine("booted\r\n0\r\n", Ok(())), None);
        assert_eq!(blames_the_machine("", Ok(())), Some(true));
        assert_eq!(blames_the_machine("", Err(anyhow!("silence"))), Some(true));
        // A test has failed, the kernel has crashed, or the program hangs.
        assert_eq!(blames_the_machine("booted\r\n101\r\n", Ok(())), Some(false));
        assert_eq!(blames_the_machine("booted\r\n", Ok(())), Some(false));
        assert_eq!(blames_the_machine("booted\r\n", Err(anyhow!("silence"))), Some(false));
    }
}
