//! The directory in which programs, links and maps outlive the agent.
//!
//! ```text
//! links/<device index>-<hook>    an attachment; it stays when the layout changes
//! v<layout version>/<name>       a program or a map
//! v<layout version>/<name>_next  a flow table, while it replaces another
//! v<layout version>/loading/     the maps of programs that are being loaded
//! ```

use std::{
    fs, hint, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::pin::PinError;
use lb_common::pinned::layout::Layout;
use nix::{
    mount::{MsFlags, mount, umount},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};
use tracing::info;

const USUAL_MOUNT: &str = "/sys/fs/bpf";
/// The source of a bpffs that we mounted, by which `cleanup` knows it.
const OUR_MOUNT: &str = "penstock";

/// The layout is read from the binary at run time, so that the tests can make a release with
/// another layout by editing a copy.
pub fn layout() -> Layout {
    static LAYOUT: Layout = Layout::CURRENT;
    *hint::black_box(&LAYOUT)
}

#[derive(Clone)]
pub struct Pins(PathBuf);

fn is_bpffs(path: &Path) -> bool {
    statfs(path).is_ok_and(|fs| fs.filesystem_type() == BPF_FS_MAGIC)
}

impl Pins {
    /// Makes the directory, on a new bpffs if it would not lie on one.
    pub fn prepare(dir: &Path) -> Result<Self> {
        let pins = Self(std::path::absolute(dir)?);
        if !pins.0.ancestors().find(|dir| dir.exists()).is_some_and(is_bpffs) {
            let target = pins.mount_point();
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            fs::create_dir_all(target)
                .and_then(|()| Ok(mount(Some(OUR_MOUNT), target, Some("bpf"), flags, Some("mode=700"))?))
                .with_context(|| format!("cannot mount a bpffs at {}; mount one there, or give --pin-dir a directory on one", target.display()))?;
            info!("mounted a bpffs at {}", target.display());
        }
        for dir in [pins.links(), pins.layout_dir(layout().version)] {
            fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        Ok(pins)
    }

    /// The directory, if an agent has made it.
    pub fn existing(dir: &Path) -> Option<Self> {
        is_bpffs(dir).then(|| fs::canonicalize(dir).ok().map(Self))?
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn links(&self) -> PathBuf {
        self.0.join("links")
    }

    fn layout_dir(&self, layout: u32) -> PathBuf {
        self.0.join(format!("v{layout}"))
    }

    /// The layouts that have a directory.
    fn layouts(&self) -> io::Result<Vec<u32>> {
        let version =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix('v')?.parse().ok();
        Ok(fs::read_dir(&self.0)?.flatten().filter_map(version).collect())
    }

    pub fn of(&self, object: &str) -> PathBuf {
        self.in_layout(layout().version, object)
    }

    pub fn in_layout(&self, layout: u32, object: &str) -> PathBuf {
        self.layout_dir(layout).join(object.to_lowercase())
    }

    /// The pins with any of these names, and the layout of each.
    pub fn in_any_layout(&self, objects: &[impl AsRef<str>]) -> io::Result<Vec<(u32, PathBuf)>> {
        let pins = |layout| {
            objects.iter().map(move |object| (layout, self.in_layout(layout, object.as_ref())))
        };
        Ok(self.layouts()?.into_iter().flat_map(pins).filter(|(_, pin)| pin.exists()).collect())
    }

    /// Pins an object with `pin`, in place of an earlier agent's and without a gap.
    pub fn replace(
        &self,
        path: &Path,
        pin: impl FnOnce(&Path) -> Result<(), PinError>,
    ) -> Result<()> {
        let new = self.of("new");
        let _ = fs::remove_file(&new);
        pin(&new).with_context(|| format!("cannot pin {}", path.display()))?;
        Ok(fs::rename(new, path)?)
    }

    pub fn remove_other_layouts(&self) -> io::Result<()> {
        let mut others = self.layouts()?.into_iter().filter(|&other| other != layout().version);
        others.try_for_each(|other| fs::remove_dir_all(self.layout_dir(other)))
    }

    fn mount_point(&self) -> &Path {
        if self.0.starts_with(USUAL_MOUNT) { Path::new(USUAL_MOUNT) } else { &self.0 }
    }

    /// Removes what an agent of any release pinned, and a bpffs of ours that nobody else uses.
    pub fn remove(self) -> io::Result<()> {
        let dirs = self.layouts()?.into_iter().map(|layout| self.layout_dir(layout));
        for dir in dirs.chain([self.links()]).filter(|dir| dir.exists()) {
            fs::remove_dir_all(dir)?;
        }
        // Each of these fails, as it should, while the directory holds anything else.
        let _ = fs::remove_dir(&self.0);
        let target = self.mount_point();
        let ours =
            format!("{OUR_MOUNT} {} bpf ", target.display().to_string().replace(' ', "\\040"));
        let mounted_by_us =
            fs::read_to_string("/proc/self/mounts")?.lines().any(|line| line.starts_with(&ours));
        // The kernel itself may put `maps.debug` and `progs.debug` there.
        let is_kernels = |entry: fs::DirEntry| entry.path().extension() == Some("debug".as_ref());
        if mounted_by_us && fs::read_dir(target)?.flatten().all(is_kernels) {
            umount(target)?;
            let _ = fs::remove_dir(&self.0);
        }
        Ok(())
    }
}
