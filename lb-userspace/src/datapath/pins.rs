//! The folder in which programs, links and maps outlive the agent.
//!
//! ```text
//! links/<device index>-<hook>    an attachment; it stays when the layout changes
//! v<layout version>/<name>       a program or a map
//! ```

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use lb_common::LAYOUT_VERSION;
use nix::{
    mount::{MsFlags, mount, umount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};
use tracing::info;

const USUAL_MOUNT: &str = "/sys/fs/bpf";
/// The source of a bpffs that we mounted, by which `cleanup` knows it.
const OUR_MOUNT: &str = "penstock";

#[derive(Clone)]
pub struct Pins(PathBuf);

fn is_bpffs(path: &Path) -> bool {
    statfs(path).is_ok_and(|fs| fs.filesystem_type() == BPF_FS_MAGIC)
}

impl Pins {
    /// Makes the folder, on a new bpffs if it would not lie on one.
    pub fn prepare(dir: &Path) -> Result<Self> {
        let pins = Self(std::path::absolute(dir)?);
        if !pins.0.ancestors().find(|dir| dir.exists()).is_some_and(is_bpffs) {
            let target = pins.mount_point();
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            fs::create_dir_all(target)
                .and_then(|()| Ok(mount(Some(OUR_MOUNT), target, Some("bpf"), flags, Some("mode=700"))?))
                .with_context(|| format!("cannot mount a bpffs at {}; mount one there, or give --pin-dir a folder on one", target.display()))?;
            info!("mounted a bpffs at {}", target.display());
        }
        for dir in [pins.links(), pins.layout()] {
            fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        Ok(pins)
    }

    /// The folder, if an agent has made it.
    pub fn existing(dir: &Path) -> Option<Self> {
        is_bpffs(dir).then(|| fs::canonicalize(dir).ok().map(Self))?
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn links(&self) -> PathBuf {
        self.0.join("links")
    }

    fn layout(&self) -> PathBuf {
        self.0.join(format!("v{LAYOUT_VERSION}"))
    }

    pub fn of(&self, object: &str) -> PathBuf {
        self.layout().join(object.to_lowercase())
    }

    /// Pins an object with `pin`, in place of an earlier agent's and without a gap.
    pub fn replace(
        &self,
        object: &str,
        pin: impl FnOnce(&Path) -> Result<(), aya::pin::PinError>,
    ) -> Result<()> {
        let new = self.layout().join("new");
        let _ = fs::remove_file(&new);
        pin(&new).with_context(|| format!("cannot pin {object}"))?;
        Ok(fs::rename(new, self.of(object))?)
    }

    fn mount_point(&self) -> &Path {
        if self.0.starts_with(USUAL_MOUNT) { Path::new(USUAL_MOUNT) } else { &self.0 }
    }

    /// Removes what an agent of any release pinned, and a bpffs of ours that nobody else uses.
    pub fn remove(self) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name == "links"
                || name.strip_prefix('v').is_some_and(|version| version.parse::<u32>().is_ok())
            {
                fs::remove_dir_all(entry.path())?;
            }
        }
        // Each of these fails, as it should, while the folder holds anything else.
        let _ = fs::remove_dir(&self.0);
        let target = self.mount_point();
        let ours =
            format!("{OUR_MOUNT} {} bpf ", target.display().to_string().replace(' ', "\\040"));
        let mounted_by_us =
            fs::read_to_string("/proc/self/mounts")?.lines().any(|line| line.starts_with(&ours));
        // The kernel itself may put `maps.debug` and `progs.debug` there.
        let is_kernels = |entry: fs::DirEntry| {
            entry.path().extension().is_some_and(|extension| extension == "debug")
        };
        if mounted_by_us && fs::read_dir(target)?.flatten().all(is_kernels) {
            umount(target)?;
            let _ = fs::remove_dir(&self.0);
        }
        Ok(())
    }
}
