//! `cargo xtask`: builds, tests and shows Penstock, installing what that takes.

mod release;
mod shell;
mod test;
mod tools;
mod vm;

use std::{
    env::consts::ARCH,
    fs,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::Result;
use clap::Parser;
use xtask::{
    image::{self, Image},
    package,
};

use crate::{
    shell::{as_root, cargo, release_binary, replace_self, run, target_dir},
    vm::Series,
};

/// lb-ebpf is built by the others' build scripts. Always naming the same packages lets the steps
/// share their dependencies' builds.
const PACKAGES: [&str; 2] = ["--workspace", "--exclude=lb-ebpf"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/penstock, with the eBPF programs inside
    Build,
    /// Make a static binary, and of it a container image, a tarball and a .deb in target/package/
    Package {
        /// Write the image's files into this folder instead
        #[arg(long, value_name = "DIR")]
        root: Option<PathBuf>,
    },
    /// Build the agent and run it on this machine
    Run {
        /// Flags for `penstock agent`
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Show three nodes at work, in network namespaces
    Demo {
        /// In a real Kubernetes cluster, with Helm
        #[arg(long)]
        kubernetes: bool,
        /// Leave the lab up to play with
        #[arg(long)]
        keep: bool,
        /// Take down a lab that was left up
        #[arg(long, conflicts_with = "keep")]
        down: bool,
    },
    /// Check formatting and lints, then run the unit tests, the scenarios and the Kubernetes tests
    Test {
        /// Run only the tests whose names contain this, and skip the checks
        filter: Option<String>,
        /// Run the verifier and the scenarios on Debian's kernels instead, under QEMU
        #[arg(long)]
        vm: bool,
        /// Only on this one
        #[arg(long, requires = "vm")]
        kernel: Option<Series>,
        /// Build the last release from git's history, and upgrade from it and back instead
        #[arg(long, conflicts_with = "vm")]
        upgrade: bool,
    },
    /// Feed random input to the programs and to the parsers, for longer than the tests do
    Fuzz {
        /// Run only the fuzzers whose names contain this
        filter: Option<String>,
        /// The same seed gives the same input
        #[arg(long)]
        seed: u64,
        /// How many inputs each fuzzer gets
        #[arg(long, default_value_t = 100_000)]
        cases: u32,
    },
    /// Run any command on one of Debian's kernels, under QEMU
    Vm {
        #[arg(long, default_value_t = Series::Oldest)]
        kernel: Series,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Break a cluster in every way at once, and count the connections that break with it
    #[command(disable_help_flag = true)]
    Chaos {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Measure what Penstock costs, beside what else could do its work
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Build => build(),
        Task::Package { root } => package(root),
        Task::Run { arguments } => {
            let flags = arguments.strip_prefix(&["agent".to_owned()]).unwrap_or(&arguments);
            build().and_then(|()| {
                replace_self(
                    as_root(release_binary("penstock"), "to load the programs")?
                        .arg("agent")
                        .args(flags),
                )
            })
        }
        Task::Demo { kubernetes, keep, down } => {
            demo(kubernetes, keep.then_some("--keep").or(down.then_some("--down")))
        }
        Task::Test { filter, upgrade: true, .. } => test::upgrade(&filter.unwrap_or_default()),
        Task::Test { filter, vm: false, .. } => test::here(filter.as_deref()),
        Task::Test { filter, vm: true, kernel, .. } => {
            test::in_the_vm(kernel, &filter.unwrap_or_default())
        }
        Task::Fuzz { filter, seed, cases } => test::fuzz(filter.as_deref(), seed, cases),
        Task::Vm { kernel, command } => vm::run(kernel, &command),
        Task::Chaos { flags } => {
            lab_program("chaos", true).and_then(|mut chaos| replace_self(chaos.args(flags)))
        }
        Task::Bench { flags } => {
            lab_program("bench", flags.iter().any(|flag| flag == "--kubernetes"))
                .and_then(|mut bench| replace_self(bench.args(flags)))
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn build() -> Result<()> {
    tools::for_building()?;
    run(cargo().args(["build", "--release", "--bin=penstock"]).args(PACKAGES))
}

fn package(root: Option<PathBuf>) -> Result<()> {
    tools::for_building()?;
    // Given for the last crate alone, the flag spares the build scripts, which cannot be static.
    let binary = ["--release", "--locked", "--package=lb-userspace", "--bin=penstock"];
    let flags = ["--", "-Ctarget-feature=+crt-static", "-Cstrip=debuginfo"];
    run(cargo().arg("rustc").args(binary).args(flags))?;
    let binary = release_binary("penstock");
    let image = Image::of(&binary)?;
    if let Some(root) = root {
        return image.unpack(&root);
    }
    let folder = target_dir().join("package");
    let file = folder.join(format!("penstock-{}-{ARCH}.tar", env!("CARGO_PKG_VERSION")));
    fs::create_dir_all(&folder)?;
    fs::write(&file, image.archive(image::PENSTOCK, &[])?)?;
    println!("{} holds the image {}.", file.display(), image::PENSTOCK);
    println!(
        "Load it with `ctr --namespace k8s.io images import FILE` or `docker load --input FILE`."
    );
    tools::for_packaging()?;
    for file in [package::tarball(&binary, &folder)?, package::deb(&binary, &folder)?] {
        println!("{} is for plain hosts.", file.display());
    }
    Ok(())
}

fn demo(with_kubernetes: bool, flag: Option<&str>) -> Result<()> {
    let mut command = lab_program("demo", with_kubernetes)?;
    replace_self(command.args(flag).args(with_kubernetes.then_some("--kubernetes")))
}

fn lab_program(program: &str, with_kubernetes: bool) -> Result<Command> {
    tools::for_building()?;
    tools::for_the_lab()?;
    if with_kubernetes {
        tools::for_kubernetes()?;
    }
    let programs = ["--bin=penstock", "--bin=pod", "--bin", program];
    run(cargo().args(["build", "--release"]).args(programs).args(PACKAGES))?;
    as_root(release_binary(program), "to make network namespaces")
}
