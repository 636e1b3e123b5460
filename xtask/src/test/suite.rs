//! Builds the test binaries, lists their tests, and makes the commands that run them.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    PACKAGES,
    programs::compile_during,
    shell::{REPOSITORY, cargo, is_root, output, quote},
    tools,
};

/// Settings that tests read, and that sudo would drop.
const SETTINGS: [&str; 3] = ["UPDATE_DOCS", "PROPTEST_RNG_SEED", "PROPTEST_CASES"];

/// The test harness then prints each test's time. That is an unstable option of a stable binary,
/// so it needs [`UNLOCK`].
const FLAGS: [&str; 5] =
    ["--exact", "--include-ignored", "--color=never", "-Zunstable-options", "--report-time"];
const UNLOCK: (&str, &str) = ("RUSTC_BOOTSTRAP", "1");

/// One test binary.
#[derive(Clone)]
pub struct Suite {
    pub name: String,
    binary: PathBuf,
    /// Its package's directory.
    dir: PathBuf,
    /// Whether it is one of those in `tests/`.
    pub needs_root: bool,
}

pub struct Suites(Vec<Suite>);

impl Suites {
    pub fn build() -> Result<Self> {
        tools::for_linting()?;
        // clippy is the compiler of our own crates, as under `cargo clippy -- --deny=warnings`.
        // That would go through all the dependencies a second time.
        let mut build = cargo();
        build
            .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
            .env("CLIPPY_ARGS", "--deny=warnings")
            .args(["build", "--locked", "--tests", "--message-format=json-render-diagnostics"])
            .args(PACKAGES)
            .stderr(Stdio::inherit());
        let built = compile_during(|| Ok(build.output()?))?;
        ensure!(built.status.success(), "the tests do not build");
        let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter();
        let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
        Ok(Self(messages.iter().filter_map(Suite::of).collect()))
    }

    /// One of those in `tests/`.
    pub fn lab(&self, name: &str) -> Result<&Suite> {
        let found = self.0.iter().find(|suite| suite.needs_root && suite.name == name);
        found.with_context(|| format!("tests/Cargo.toml has no test named {name}"))
    }

    pub fn without_root(&self) -> impl Iterator<Item = &Suite> {
        self.0.iter().filter(|suite| !suite.needs_root)
    }
}

impl Suite {
    /// From one of cargo's messages, if that tells of a test binary.
    fn of(message: &Value) -> Option<Self> {
        let binary =
            message["executable"].as_str().filter(|_| message["profile"]["test"] == true)?;
        let dir = Path::new(message["manifest_path"].as_str()?).parent()?;
        Some(Self {
            name: message["target"]["name"].as_str()?.into(),
            binary: binary.into(),
            dir: dir.into(),
            needs_root: dir.canonicalize().ok()
                == Path::new(REPOSITORY).join("tests").canonicalize().ok(),
        })
    }

    /// The tests whose names contain `filter`. Those that are marked `#[ignore]` belong to `--full`.
    pub fn list(&self, filter: &str, with_ignored: bool) -> Result<Vec<String>> {
        let list = |flags: &[&str]| {
            let text = output(Command::new(&self.binary).args(["--list", filter]).args(flags))
                .with_context(|| format!("cannot list the tests of {}", self.name))?;
            let names = text.lines().filter_map(|line| line.strip_suffix(": test"));
            anyhow::Ok(Vec::from_iter(names.map(str::to_owned)))
        };
        let (mut tests, ignored) = (list(&[])?, list(&["--ignored"])?);
        tests.retain(|test| with_ignored || !ignored.contains(test));
        Ok(tests)
    }

    /// Runs these tests as cargo would, with more variables in their environment.
    pub fn command(&self, tests: &[String], variables: &[(&str, String)]) -> Command {
        let with_sudo = self.needs_root && !is_root();
        let mut command = Command::new(if with_sudo { "sudo" } else { "env" });
        command.args(with_sudo.then_some("env")).current_dir(&self.dir);
        let inherited = SETTINGS.iter().filter_map(|&name| Some((name, env::var(name).ok()?)));
        let own =
            [("CARGO_MANIFEST_DIR", self.dir.display().to_string()), (UNLOCK.0, UNLOCK.1.into())];
        for (name, value) in inherited.chain(own).chain(variables.iter().cloned()) {
            command.arg(format!("{name}={value}"));
        }
        command.arg(&self.binary).args(FLAGS).args(tests);
        command
    }

    /// A shell's command line that runs these tests one at a time.
    pub fn shell_line(&self, tests: &[String]) -> String {
        let [dir, binary] = [&self.dir, &self.binary].map(|path| quote(path.display()));
        let ((name, value), flags, tests) = (UNLOCK, FLAGS.join(" "), tests.join(" "));
        format!("cd {dir} && {name}={value} {binary} --test-threads=1 {flags} {tests}")
    }
}

#[cfg(test)]
impl Suite {
    /// A script that stands in for a test binary.
    pub fn scripted(dir: &Path, script: &str) -> Self {
        use std::{fs, os::unix::fs::PermissionsExt};

        // Written by another process: a thread that forks meanwhile would keep the file busy.
        let binary = dir.join("suite");
        let write = ["-c", r#"printf '#!/bin/sh\n%s\n' "$1" >"$0""#];
        crate::shell::run(Command::new("sh").args(write).arg(&binary).arg(script)).unwrap();
        fs::set_permissions(&binary, fs::Permissions::from_mode(0o755)).unwrap();
        Self { name: "scripted".into(), binary, dir: dir.into(), needs_root: false }
    }
}
