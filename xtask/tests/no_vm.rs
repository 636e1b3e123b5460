//! A machine that cannot boot Debian's kernels says so in a way that `cargo xtask test` knows.

use std::process::Command;

use xtask::exit;

#[test]
fn a_machine_without_apt_is_told_apart_from_a_failure() {
    let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let output = xtask.args(["vm", "true"]).env("PATH", "/nowhere").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(exit::UNAVAILABLE.into()), "{said}");
    assert!(said.lines().last().unwrap().contains("needs Debian 12 on x86-64"), "{said}");
}
