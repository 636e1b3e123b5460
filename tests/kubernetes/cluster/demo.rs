//! The demo shows what it promises, and a cluster leaves nothing on the machine however it ends.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use lab::wait_until;

#[test]
#[ignore = "--full"]
fn it_tells_its_story_and_leaves_nothing_even_when_killed() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_demo"));
    let mut demo = command.arg("--kubernetes").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut read_up_to = |part: &str| assert!(lines.any(|line| line.contains(part)), "no {part}");

    read_up_to("helm install");
    let cgroups = ["n1", "n2", "n3"]
        .map(|node| {
            fs::read_to_string(format!("/proc/{}/root/run/lab/{node}/cgroups", demo.id())).unwrap()
        })
        .concat();
    let remaining = || cgroups.lines().filter(|cgroup| Path::new(cgroup).exists()).count();
    assert!(remaining() >= 3);
    for part in ["STATUS: deployed", "192.0.2.200   80:", "saw 198.51.100.10", "5. "] {
        read_up_to(part);
    }

    demo.kill().and_then(|()| demo.wait()).unwrap();
    // Every process of a node is in these, and a cgroup can go only once it is empty.
    wait_until("the nodes' cgroups to go", || remaining() == 0);
    assert!(!Path::new("/run/lab").exists());
}
