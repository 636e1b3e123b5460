//! What an agent takes of the machine.

use std::{collections::BTreeMap, fs, time::Duration};

use crate::Agent;

impl Agent {
    fn entries(&self, dir: &str) -> impl Iterator<Item = fs::DirEntry> {
        fs::read_dir(format!("/proc/{}/{dir}", self.id())).unwrap().flatten()
    }

    /// A number in the kernel's status of its process, such as `VmRSS`.
    pub fn process(&self, name: &str) -> u64 {
        field(&fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap(), name).unwrap()
    }

    pub fn descriptors(&self) -> u64 {
        self.entries("fd").count() as u64
    }

    /// In KiB.
    pub fn map_memory(&self) -> u64 {
        let open = self.entries("fdinfo").flat_map(|file| fs::read_to_string(file.path()));
        let maps: BTreeMap<_, _> =
            open.filter_map(|text| field(&text, "map_id").zip(field(&text, "memlock"))).collect();
        maps.values().sum::<u64>() >> 10
    }

    /// Of all its threads, in the kernel too.
    pub fn cpu_time(&self) -> Duration {
        let process = nix::unistd::Pid::from_raw(self.id() as i32);
        nix::time::clock_getcpuclockid(process).and_then(|clock| clock.now()).unwrap().into()
    }
}

/// The number in a line such as `Threads: 4`.
fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}
