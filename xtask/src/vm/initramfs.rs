//! What the guest starts from: busybox, the modules that reach this machine's files, and the steps
//! from there to the program.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{BOOTED, Kernel};
use crate::shell::{installed, quote, run};

/// The kernel loads all others when it needs them.
const MODULES: [&str; 5] = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay"];

/// How many times longer the lab waits for anything, under emulation.
const SLOWDOWN: u32 = 6;

/// Returns the archive, which it makes in `scratch`.
pub fn build(kernel: &Kernel, dir: &Path, command: &[String], scratch: &Path) -> Result<PathBuf> {
    let mut names = vec!["init".to_owned(), "busybox".to_owned()];
    let busybox = installed("busybox")?;
    fs::copy(&busybox, scratch.join("busybox"))?;

    let mut steps = vec!["#!/busybox sh".to_owned(), "set -e".to_owned()];
    for file in kernel.module_files(&MODULES)? {
        let name = file.file_name().context("a module has no name")?.to_string_lossy();
        fs::copy(&file, scratch.join(&*name))?;
        steps.push(format!("/busybox insmod /{name}"));
        names.push(name.into());
    }
    let set_up = [
        "mkdir /host /changes /new",
        "mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host",
        "mount -t tmpfs changes /changes",
        "mkdir /changes/files /changes/work",
        "mount -t overlay -o lowerdir=/host,upperdir=/changes/files,workdir=/changes/work root /new",
        "mount -t proc proc /new/proc",
        "mount -t sysfs sysfs /new/sys",
        "mount -t devtmpfs devtmpfs /new/dev",
        "chroot /new mkdir -p /lib/modules",
        &format!("chroot /new mount --bind {} /lib/modules", quote(kernel.modules().display())),
    ];
    steps.extend(set_up.map(|step| format!("/busybox {step}")));
    let session = quote(session(dir, command, &busybox));
    steps.push(format!("exec /busybox switch_root /new /bin/sh -c {session}\n"));
    fs::write(scratch.join("init"), steps.join("\n"))?;
    fs::set_permissions(scratch.join("init"), Permissions::from_mode(0o755))?;

    let (list, archive) = (scratch.join("list"), scratch.join("initramfs"));
    fs::write(&list, names.join("\n") + "\n")?;
    run(Command::new(busybox)
        .args(["cpio", "-o", "-H", "newc"])
        .current_dir(scratch)
        .stdin(File::open(list)?)
        .stdout(File::create(&archive)?))?;
    Ok(archive)
}

/// What runs once this machine's files are the root.
fn session(dir: &Path, command: &[String], busybox: &Path) -> String {
    let command: Vec<_> = command.iter().map(quote).collect();
    [
        format!("export PATH=/usr/sbin:/usr/bin:/sbin:/bin LAB_SLOWDOWN={SLOWDOWN}"),
        format!("echo {BOOTED} > /dev/ttyS1"),
        format!("cd {} && {}", quote(dir.display()), command.join(" ")),
        "echo $? > /dev/ttyS1".into(),
        // Waits for the console to drain.
        "stty sane".into(),
        format!("{} poweroff -f", quote(busybox.display())),
    ]
    .join("\n")
}
