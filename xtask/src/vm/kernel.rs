//! Debian's kernels, unpacked into a directory and never installed.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    shell::{installed, output, run},
    tools,
};

const PACKAGE_PREFIX: &str = "linux-image-";

#[derive(Clone, Copy, PartialEq, Debug, clap::ValueEnum)]
pub enum Series {
    /// The oldest that Penstock runs on: tc has no links, and the verifier is the strictest
    #[value(name = "6.1")]
    Oldest,
    #[value(name = "6.12")]
    Recent,
}

impl fmt::Display for Series {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Oldest => "6.1",
            Self::Recent => "6.12",
        })
    }
}

pub struct Kernel {
    /// As `uname -r` prints it.
    pub release: String,
    root: PathBuf,
}

impl Kernel {
    /// The newest of a series that apt knows, downloaded unless it is in `dir` already.
    pub fn fetch(series: Series, dir: &Path) -> Result<Self> {
        let attempt = || -> Result<Self> {
            let release = newest_release(series)?;
            let kernel = Self { root: dir.join(&release), release };
            if !kernel.root.exists() {
                kernel.download(dir)?;
            }
            Ok(kernel)
        };
        // The lists may be missing, or name a package that the archive has dropped.
        attempt().or_else(|_| tools::update_apt().and_then(|()| attempt()))
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// What would be `/lib/modules`.
    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules")
    }

    /// The files of these modules, each after those that it needs. One that is built in has none.
    pub fn module_files(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let mut modprobe = Command::new(installed("modprobe")?);
        modprobe.args(["--show-depends", "--all", "--set-version", &self.release]);
        let steps = output(modprobe.arg("--dirname").arg(&self.root).args(names))
            .with_context(|| format!("Linux {} lacks one of {names:?}", self.release))?;
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.trim().strip_prefix("insmod ")) {
            if !files.contains(&file.into()) {
                files.push(file.into());
            }
        }
        Ok(files)
    }

    /// The directory appears whole or not at all.
    fn download(&self, dir: &Path) -> Result<()> {
        let package = format!("{PACKAGE_PREFIX}{}", self.release);
        eprintln!("xtask: unpacking {package} into {}", self.root.display());
        fs::create_dir_all(dir)?;
        let scratch = tempfile::tempdir_in(dir)?;
        run(Command::new("apt-get").args(["download", "-qq", &package]).current_dir(&scratch))?;
        let archive = fs::read_dir(&scratch)?.next().context("apt-get downloaded nothing")??;
        let root = scratch.path().join("root");
        run(Command::new("dpkg-deb").arg("--extract").arg(archive.path()).arg(&root))?;
        // From Debian 13 on, the modules are below /usr.
        if !root.join("lib").exists() {
            std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
        }
        run(Command::new(installed("depmod")?).arg("--basedir").arg(&root).arg(&self.release))?;
        Ok(fs::rename(root, &self.root)?)
    }
}

fn newest_release(series: Series) -> Result<String> {
    let prefix = format!("{PACKAGE_PREFIX}{series}.");
    let names = output(Command::new("apt-cache").args(["pkgnames", &prefix])).unwrap_or_default();
    newest(names.lines()).map(str::to_owned).with_context(|| {
        format!("apt has no {prefix}*-amd64; add Debian 12 and its security updates to its sources")
    })
}

/// Of the plain flavour: `6.1.0-40-amd64` or `6.12.48+deb12-amd64`, but not `…-cloud-amd64`.
fn newest<'a>(packages: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let numbered = |package: &'a str| {
        let release = package.strip_prefix(PACKAGE_PREFIX)?;
        let version = release.strip_suffix("-amd64")?.replace("+deb", ".");
        let numbers: Result<Vec<u32>, _> = version.split(['.', '-']).map(str::parse).collect();
        Some((numbers.ok()?, release))
    };
    packages.filter_map(numbered).max().map(|(_, release)| release)
}

#[cfg(test)]
mod tests {
    use super::newest;

    #[test]
    fn the_newest_plain_kernel_is_chosen_by_number() {
        let packages = [
            "linux-image-6.12.99+deb12-amd64",
            "linux-image-6.12.100+deb12-amd64",
            "linux-image-6.12.101+deb12-cloud-amd64",
            "linux-image-6.12.101+deb12-amd64-dbg",
        ];
        assert_eq!(newest(packages.into_iter()), Some("6.12.100+deb12-amd64"));
        let packages = ["linux-image-6.1.0-10-amd64", "linux-image-6.1.0-9-amd64"];
        assert_eq!(newest(packages.into_iter()), Some("6.1.0-10-amd64"));
    }
}
