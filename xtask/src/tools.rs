//! Installs what a task needs and the machine lacks, saying so first.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{as_root, cargo, is_installed, output, run, target_dir};

/// The last version that uses rustc's own LLVM rather than the system's.
const BPF_LINKER: &str = "0.10.4";

/// A package manager, and how it installs.
type Manager = (&'static str, &'static [&'static str]);

const APT: Manager = ("apt-get", &["install", "--yes", "--no-install-recommends"]);
const MANAGERS: [Manager; 3] =
    [APT, ("dnf", &["install", "--assumeyes"]), ("pacman", &["--sync", "--needed", "--noconfirm"])];

/// A program, and its package for each of [`MANAGERS`].
type Need = (&'static str, [&'static str; 3]);

/// What wires a lab.
const LAB: [Need; 6] = [
    ("ip", ["iproute2", "iproute", "iproute2"]),
    ("nft", ["nftables"; 3]),
    ("ethtool", ["ethtool"; 3]),
    ("ping", ["iputils-ping", "iputils", "iputils"]),
    ("nsenter", ["util-linux"; 3]),
    ("setpriv", ["util-linux"; 3]),
];

const CURL: Need = ("curl", ["curl"; 3]);
const STRIP: Need = ("strip", ["binutils"; 3]);
const WRK: Need = ("wrk", ["wrk"; 3]);

/// What the tests and the benchmark both use.
const MEASURING: [Need; 4] = [
    ("tc", ["iproute2", "iproute-tc", "iproute2"]),
    CURL,
    ("nginx", ["nginx-light", "nginx", "nginx"]),
    ("haproxy", ["haproxy"; 3]),
];

const PACKAGING: [Need; 2] = [("dpkg-deb", ["dpkg"; 3]), STRIP];

/// What only the tests use: the product's neighbours, and the readers of its output.
const TESTING: [Need; 7] = [
    ("sysctl", ["procps", "procps-ng", "procps-ng"]),
    ("bpftool", ["bpftool", "bpftool", "bpf"]),
    ("bird", ["bird2", "bird", "bird"]),
    ("vtysh", ["frr"; 3]),
    ("tshark", ["tshark", "wireshark-cli", "wireshark-cli"]),
    ("prometheus", ["prometheus", "golang-github-prometheus", "prometheus"]),
    ("man", ["man-db"; 3]),
];

/// What a node of a cluster needs besides.
const NODE: [Need; 6] = [
    STRIP,
    ("containerd", ["containerd"; 3]),
    ("runc", ["runc"; 3]),
    ("host-local", ["containernetworking-plugins", "containernetworking-plugins", "cni-plugins"]),
    ("iptables", ["iptables", "iptables-nft", "iptables-nft"]),
    ("conntrack", ["conntrack", "conntrack-tools", "conntrack-tools"]),
];

/// Those that come with a system service, and its name. The lab starts its own.
const SERVERS: [(&str, &str); 6] = [
    ("prometheus", "prometheus"),
    ("nginx", "nginx"),
    ("haproxy", "haproxy"),
    ("containerd", "containerd"),
    ("bird", "bird"),
    ("vtysh", "frr"),
];

/// conda-forge's packages.
const KUBERNETES: [&str; 5] = [
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4",
    "etcd",
];

const AUDITORS: [&str; 2] = ["cargo-deny", "cargo-machete"];

/// Debian's packages. Its other busybox would need libraries in the initramfs.
const VM: [&str; 4] = ["qemu-system-x86", "busybox-static", "kmod", "ipset"];

pub fn for_building() -> Result<()> {
    rust_src()?;
    if !is_installed("bpf-linker") {
        eprintln!(
            "xtask: installing bpf-linker {BPF_LINKER} with `cargo install`; that takes a minute"
        );
        // LLVM does all its work, so optimising it would only make this slower.
        let flags = ["--locked", "--debug", "--version", BPF_LINKER];
        run(cargo().args(["install", "bpf-linker"]).args(flags))?;
    }
    Ok(())
}

pub fn for_linting() -> Result<()> {
    for (command, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(cargo().args([command, "--version"])).is_none() {
            eprintln!("xtask: installing {component} with rustup");
            run(Command::new("rustup").args(["component", "add", component]))?;
        }
    }
    Ok(())
}

pub fn for_the_lab() -> Result<()> {
    provide(&LAB)
}

/// A demo that is kept suggests commands with curl.
pub fn for_the_demo(is_kept: bool) -> Result<()> {
    provide(&Vec::from_iter(LAB.into_iter().chain(is_kept.then_some(CURL))))
}

pub fn for_the_benchmark() -> Result<()> {
    provide(&[&LAB[..], &MEASURING, &[WRK]].concat())
}

pub fn for_the_tests() -> Result<()> {
    provide(&[&LAB[..], &MEASURING, &PACKAGING, &TESTING].concat())
}

pub fn for_packaging() -> Result<()> {
    provide(&PACKAGING)
}

/// Returns the directory that has `cargo-deny` and `cargo-machete`.
pub fn for_auditing() -> Result<PathBuf> {
    provide(&[("shellcheck", ["shellcheck", "ShellCheck", "shellcheck"])])?;
    Ok(environment("audit", &AUDITORS)?.join("bin"))
}

/// A whole cluster, with pods.
pub fn for_kubernetes() -> Result<()> {
    provide(&NODE)?;
    for_a_control_plane()
}

/// Kubernetes' own programs go into `target/kubernetes/`.
pub fn for_a_control_plane() -> Result<()> {
    environment("kubernetes", &KUBERNETES).map(drop)
}

/// Installs conda-forge's packages into a directory of `target/`, and returns that.
fn environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = target_dir().join(name);
    let (receipt, list) = (prefix.join("installed"), packages.join(" "));
    if fs::read_to_string(&receipt).is_ok_and(|installed| installed == list) {
        return Ok(prefix);
    }
    ensure!(
        is_installed("micromamba"),
        "{list} come from conda-forge; install micromamba (mamba.readthedocs.io) and try again"
    );
    eprintln!("xtask: installing {list} from conda-forge, into {}", prefix.display());
    let _ = fs::remove_dir_all(&prefix);
    run(micromamba(&prefix).args(packages))?;
    fs::write(receipt, list)?;
    Ok(prefix)
}

fn provide(needs: &[Need]) -> Result<()> {
    let missing: Vec<_> = needs.iter().filter(|(program, _)| !is_installed(program)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let Some(column) = MANAGERS.iter().position(|(manager, _)| is_installed(manager)) else {
        let programs: Vec<_> = missing.iter().map(|(program, _)| *program).collect();
        bail!("the lab needs these programs; install them and try again: {}", programs.join(", "));
    };
    let mut packages: Vec<_> = missing.iter().map(|(_, packages)| packages[column]).collect();
    packages.dedup();
    install(MANAGERS[column], &packages)?;

    // Debian starts a server as it installs it, and again at each boot.
    let is_new = |server| missing.iter().any(|(program, _)| *program == server);
    let mut started =
        SERVERS.iter().filter(|(server, _)| MANAGERS[column] == APT && is_new(*server));
    started.try_for_each(|(_, service)| disable(service))
}

fn disable(service: &str) -> Result<()> {
    let purpose = "to stop and disable the new service";
    if Path::new("/etc/init.d").join(service).exists() {
        run(as_root("invoke-rc.d", purpose)?.args([service, "stop"]))?;
        run(as_root("update-rc.d", purpose)?.args([service, "disable"]))
    } else if Path::new("/run/systemd/system").exists() {
        run(as_root("systemctl", purpose)?.args(["disable", "--now", service]))
    } else if is_installed("systemctl") {
        run(as_root("systemctl", purpose)?.args(["disable", service]))
    } else {
        Ok(())
    }
}

pub fn for_the_vm() -> Result<()> {
    ensure!(
        is_installed("apt-get") && cfg!(target_arch = "x86_64"),
        "the virtual machine needs Debian 12 on x86-64: it runs this machine's programs, on kernels \
         that it fetches with apt-get. Use such a machine, or a privileged container of it"
    );
    let has = |package: &&str| {
        let query = ["--show", "--showformat=${db:Status-Status}", package];
        output(Command::new("dpkg-query").args(query)).is_some_and(|status| status == "installed")
    };
    let missing: Vec<_> = VM.into_iter().filter(|package| !has(package)).collect();
    if missing.is_empty() { Ok(()) } else { install(APT, &missing) }
}

pub fn update_apt() -> Result<()> {
    run(as_root("apt-get", "to update the package lists")?.arg("update"))
}

fn install(manager @ (program, arguments): Manager, packages: &[&str]) -> Result<()> {
    eprintln!("xtask: installing {} with {program}", packages.join(", "));
    static IS_UPDATED: AtomicBool = AtomicBool::new(false);
    if manager == APT && !IS_UPDATED.swap(true, Ordering::Relaxed) {
        update_apt()?;
    }
    run(as_root(program, "to install packages")?
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(arguments)
        .args(packages))
}

/// The kernel's target has no prebuilt `core`, so its source is needed.
fn rust_src() -> Result<()> {
    let rustc = |flag| output(Command::new("rustc").arg(flag)).context("cannot run rustc");
    let source = PathBuf::from(rustc("--print=sysroot")?).join("lib/rustlib/src");
    let is_there = || source.join("rust/library").exists();
    if is_there() {
        return Ok(());
    }
    eprintln!("xtask: installing rust-src with rustup");
    if output(Command::new("rustup").args(["component", "add", "rust-src"])).is_some() && is_there()
    {
        return Ok(());
    }

    ensure!(
        is_installed("micromamba"),
        "rustup cannot add rust-src; install your distribution's package of that name"
    );
    let version = rustc("--version")?;
    let version = version.split(' ').nth(1).context("cannot tell rustc's version")?;
    eprintln!(
        "xtask: rustup cannot; taking rust-src {version} from conda-forge, into {}",
        source.display()
    );
    let prefix = env::temp_dir().join(format!("penstock-rust-src-{}", std::process::id()));
    let installed = from_conda_forge(version, &prefix, &source);
    let _ = fs::remove_dir_all(&prefix);
    installed
}

fn from_conda_forge(version: &str, prefix: &Path, source: &Path) -> Result<()> {
    run(micromamba(prefix).arg("--no-deps").arg(format!("rust-src={version}")))?;
    // A link that leads nowhere would be in the way.
    let _ = fs::remove_file(source);
    run(Command::new("cp").args(["-R", "-L", "-T"]).arg(prefix.join("lib/rustlib/src")).arg(source))
}

/// Installs the packages that are added to it, into a new directory.
fn micromamba(prefix: &Path) -> Command {
    let mut command = Command::new("micromamba");
    command
        .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    command
}
