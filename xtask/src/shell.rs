//! Runs other programs.

use std::{
    env,
    ffi::OsStr,
    os::unix::process::CommandExt,
    panic::resume_unwind,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(REPOSITORY);
    // `cargo run` describes xtask in these. Passed on, they make build scripts run again.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command
}

/// Found from xtask's own place, wherever that is.
pub fn target_dir() -> PathBuf {
    let own = env::current_exe().unwrap_or_default();
    own.ancestors().nth(2).unwrap_or(Path::new("target")).into()
}

/// Not `current_exe`: a build may have replaced that file.
pub fn own_binary() -> PathBuf {
    target_dir().join("debug/xtask")
}

pub fn release_binary(name: &str) -> PathBuf {
    target_dir().join("release").join(name)
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// `purpose` completes "asking for root, …".
pub fn as_root(program: impl AsRef<OsStr>, purpose: &str) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    ensure!(
        is_installed("sudo"),
        "root is needed {purpose}, and sudo is not installed; run this as root"
    );
    eprintln!("xtask: asking for root, {purpose}");
    let mut command = Command::new("sudo");
    let settings: Vec<_> = env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("PENSTOCK_"))
        .collect();
    if !settings.is_empty() {
        command.arg(format!("--preserve-env={}", settings.join(",")));
    }
    command.arg(program);
    Ok(command)
}

pub fn is_installed(program: &str) -> bool {
    installed(program).is_ok()
}

/// Also looks where only root's `PATH` leads, and where distributions put the CNI plugins.
pub fn installed(program: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(
            ["/usr/sbin", "/sbin", "/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"]
                .map(Into::into),
        )
        .map(|dir| dir.join(program))
        .find(|file| file.is_file())
        .with_context(|| format!("{program} is not installed"))
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {}", describe(command)))?;
    ensure!(status.success(), "`{}` failed", describe(command));
    Ok(())
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// So that signals and the exit code are the command's own.
pub fn replace_self(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {}", describe(command)))
}

/// Does both at once, and returns what the second gives.
pub fn together<T>(
    first: impl FnOnce() -> Result<()> + Send,
    second: impl FnOnce() -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        first.join().unwrap_or_else(|cause| resume_unwind(cause)).and(second)
    })
}

/// As one word of a shell's command line.
pub fn quote(word: impl ToString) -> String {
    format!("'{}'", word.to_string().replace('\'', r"'\''"))
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
