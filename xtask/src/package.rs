//! A tarball and a Debian package of the agent, for plain hosts.

use std::{
    env::consts::ARCH,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::image::architecture;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

const UNIT: &str = "lib/systemd/system/penstock.service";

/// From the repository, to their places below a prefix such as `/usr`.
const FILES: [(&str, &str); 6] = [
    ("deploy/penstock.service", UNIT),
    ("README.md", "share/doc/penstock/README.md"),
    ("LICENSE-MIT", "share/doc/penstock/LICENSE-MIT"),
    ("LICENSE-APACHE", "share/doc/penstock/LICENSE-APACHE"),
    ("examples/web.yaml", "share/doc/penstock/examples/web.yaml"),
    ("examples/nodes.yaml", "share/doc/penstock/examples/nodes.yaml"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/penstock"),
    ("zsh", "share/zsh/vendor-completions/_penstock"),
    ("fish", "share/fish/vendor_completions.d/penstock.fish"),
];

const MAINTAINER_SCRIPTS: [&str; 3] = ["postinst", "prerm", "postrm"];

/// It unpacks into `/usr/local`. `level` is that of gzip, from 1 to 9.
pub fn tarball(program: &Path, dir: &Path, level: u8) -> Result<PathBuf> {
    let (stage, name) = (tempfile::tempdir()?, format!("penstock-{VERSION}"));
    lay_out(program, &stage.path().join(&name))?;
    let file = dir.join(format!("{name}-{ARCH}-linux.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args([
        "--create",
        &format!("--use-compress-program=gzip -{level}"),
        "--sort=name",
        "--owner=0",
        "--group=0",
        "--file",
    ])
    .arg(&file);
    output(tar.arg("--directory").arg(stage.path()).arg(name)).map(|_| file)
}

pub fn deb(program: &Path, dir: &Path, level: u8) -> Result<PathBuf> {
    let stage = tempfile::tempdir()?;
    let (root, debian) = (stage.path().join("root"), Path::new(REPOSITORY).join("deploy/debian"));
    lay_out(program, &root.join("usr"))?;
    let unit = root.join("usr").join(UNIT);
    fs::write(&unit, fs::read_to_string(&unit)?.replace("/usr/local/bin/", "/usr/bin/"))?;
    fs::create_dir_all(root.join("etc/penstock/manifests"))?;
    copy(&debian.join("copyright"), &root.join("usr/share/doc/penstock/copyright"), 0o644)?;
    for script in MAINTAINER_SCRIPTS {
        copy(&debian.join(script), &root.join("DEBIAN").join(script), 0o755)?;
    }
    let architecture = architecture().replace("ppc64le", "ppc64el");
    let fields = format!("Package: penstock\nVersion: {VERSION}\nArchitecture: {architecture}\n");
    let control = fields + &fs::read_to_string(debian.join("control"))?;
    write(&root.join("DEBIAN/control"), control.as_bytes(), 0o644)?;

    let file = dir.join(format!("penstock_{VERSION}_{architecture}.deb"));
    let mut dpkg = Command::new("dpkg-deb");
    output(
        dpkg.args(["--build", "--root-owner-group", "-Zgzip", &format!("-z{level}")])
            .arg(root)
            .arg(&file),
    )
    .map(|_| file)
}

fn lay_out(program: &Path, prefix: &Path) -> Result<()> {
    copy(program, &prefix.join("bin/penstock"), 0o755)?;
    for (from, to) in FILES {
        copy(&Path::new(REPOSITORY).join(from), &prefix.join(to), 0o644)?;
    }
    for (shell, to) in COMPLETIONS {
        let script = output(Command::new(program).args(["completions", shell]))?;
        write(&prefix.join(to), &script, 0o644)?;
    }
    output(Command::new(program).arg("man").arg(prefix.join("share/man/man1"))).map(drop)
}

fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
    write(to, &fs::read(from).with_context(|| format!("cannot read {}", from.display()))?, mode)
}

fn write(file: &Path, contents: &[u8], mode: u32) -> Result<()> {
    fs::create_dir_all(file.parent().context("a file lies in a directory")?)?;
    fs::write(file, contents)?;
    Ok(fs::set_permissions(file, Permissions::from_mode(mode))?)
}

fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {complaint}");
    Ok(output.stdout)
}
