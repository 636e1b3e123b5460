//! The demo shows what it promises, and leaves nothing behind.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use lab::wait_until;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

const DEMO: &str = env!("CARGO_BIN_EXE_demo");

/// A demo whose processes can be told from those of other tests.
fn demo(mark: &str) -> Command {
    // Tests that a script starts in the background inherit SIGINT as ignored.
    let mut command = Command::new("env");
    let mark = format!("{mark}-{}", std::process::id());
    command.args(["--default-signal=INT", DEMO, "--name", &mark]);
    command.env("DEMO_MARK", mark).process_group(0);
    command
}

fn processes(mark: &str) -> usize {
    let mark = format!("DEMO_MARK={mark}-{}", std::process::id());
    let environments = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read(entry.ok()?.path().join("environ")).ok());
    environments
        .filter(|environment| {
            environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes())
        })
        .count()
}

fn assert_nothing_is_left(mark: &str) {
    wait_until("the demo's processes to end", || processes(mark) == 0);
    assert!(!fs::exists("/run/lab").unwrap() && !fs::exists("/run/netns/n1").unwrap());
}

#[test]
fn it_tells_its_story_and_can_be_kept() {
    let output = demo("kept").arg("--keep").output().unwrap();
    let story = String::from_utf8_lossy(&output.stdout);
    let holder =
        story.split("--target ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or("0");
    let ping = format!("--target {holder} --mount ip netns exec client ping -c 1 -W 5 192.0.2.200");
    let played = Command::new("nsenter").args(ping.split(' ')).output().unwrap();
    let down = demo("kept").arg("--down").output().unwrap();

    assert!(output.status.success() && played.status.success() && down.status.success(), "{story}");
    for part in [
        "198.51.100.10, 1000 times",
        "pod4, on the same node, answered and saw 10.244.3.13",
        "pod2 on n2     0",
    ] {
        assert!(story.contains(part), "{part} in {story}");
    }
    assert_nothing_is_left("kept");
}

#[test]
fn it_leaves_nothing_when_interrupted() {
    let mut child = demo("interrupted").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("4.")));
    assert!(processes("interrupted") >= 4);
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    assert!(!child.wait().unwrap().success());
    assert_nothing_is_left("interrupted");
}
