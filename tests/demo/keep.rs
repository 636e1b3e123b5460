//! Keeps a lab up after the demo returns. A lab lasts as long as the process that made it, so a
//! second one makes it, and stays.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    process::{self, Command, Stdio},
    thread,
};

use lab::wait_until;
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, setsid},
};

const HOLD: &str = "--hold";
const LAST_LINE: &str = "Take it down with `cargo xtask demo --down`.";

/// Passes on what the holder prints. Interrupted, this closes the pipe, and that ends the holder.
pub fn start_holder(name: &str, in_kubernetes: bool) {
    let (output, writer) = std::io::pipe().unwrap();
    Command::new(env::current_exe().unwrap())
        .args([HOLD, name])
        .args(in_kubernetes.then_some("--kubernetes"))
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    for line in BufReader::new(output).lines().map(Result::unwrap) {
        println!("{line}");
        if line == LAST_LINE {
            return;
        }
    }
    process::exit(1);
}

pub fn hold<T>(show: fn() -> T, hints: fn(&T) -> String) {
    setsid().unwrap();
    let lab = show();
    println!(
        "\nThe lab is still up. Get a root shell that sees it:

    sudo nsenter --target {} --mount

and there try:

{}

{LAST_LINE}",
        process::id(),
        hints(&lab),
    );
    loop {
        thread::park();
    }
}

pub fn take_down(name: &str) {
    let command_line = format!("{}\0{HOLD}\0{name}\0", env::current_exe().unwrap().display());
    let holds = |id: &i32| {
        fs::read(format!("/proc/{id}/cmdline"))
            .is_ok_and(|line| line.starts_with(command_line.as_bytes()))
    };
    let processes = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let holders: Vec<i32> = processes.filter(holds).collect();
    for id in &holders {
        kill(Pid::from_raw(*id), Signal::SIGKILL).unwrap();
        wait_until("the lab to go", || !holds(id));
    }
    println!("{}", if holders.is_empty() { "No lab is up." } else { "The lab is gone." });
}
