//! A network namespace, and ways to do things in it.

use std::{
    fs::{self, File},
    io::Write,
    net::IpAddr,
    panic,
    process::{Command, Stdio},
    thread,
};

use nix::sched::{CloneFlags, setns};

#[derive(Clone, Debug)]
pub struct Netns {
    pub name: String,
    /// IPv4, then IPv6.
    pub addresses: [IpAddr; 2],
}

impl Netns {
    pub fn new(name: &str, v4: &str, v6: &str) -> Self {
        succeed(Command::new("ip").args(["netns", "add", name]), "");
        let netns =
            Self { name: name.into(), addresses: [v4, v6].map(|address| address.parse().unwrap()) };
        for device in ["all", "default"] {
            netns.sysctl(&format!("ipv4/conf/{device}/rp_filter"), "1");
            netns.sysctl(&format!("ipv6/conf/{device}/accept_dad"), "0");
        }
        netns.ip("link set lo up");
        netns
    }

    pub fn path(&self) -> String {
        format!("/run/netns/{}", self.name)
    }

    /// Its address of the same family as `other`.
    pub fn address_like(&self, other: IpAddr) -> IpAddr {
        self.addresses[usize::from(other.is_ipv6())]
    }

    /// Runs `work` on a thread inside it. A socket made there stays there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(File::open(self.path()).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// A command that runs inside it, and dies with the thread that starts it.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig", "KILL", "nsenter", &format!("--net={}", self.path())])
            .arg(program);
        command
    }

    /// A command that ends by itself needs no wrappers, which would take as long to start as it does.
    fn succeed(&self, command: &mut Command, input: &str) -> String {
        self.enter(|| succeed(command, input))
    }

    /// Runs a command line that must succeed, and returns its output.
    pub fn run(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        self.succeed(Command::new(words.next().unwrap()).args(words), "")
    }

    /// Runs lines of `ip` commands.
    pub fn ip(&self, lines: &str) {
        // Even with detection off, an IPv6 address is tentative until a kernel thread gets to it.
        let complete = |line: &str| {
            let adds_ipv6 =
                ["addr add", "addr replace"].iter().any(|verb| line.trim().starts_with(verb))
                    && line.contains(':');
            format!("{line}{}\n", if adds_ipv6 { " nodad" } else { "" })
        };
        self.succeed(
            Command::new("ip").args(["-batch", "-"]),
            &lines.lines().map(complete).collect::<String>(),
        );
    }

    pub fn nft(&self, rules: &str) {
        self.succeed(Command::new("nft").args(["-f", "-"]), rules);
    }

    /// Drops what arrives for this host and matches an nftables expression, until
    /// [`Self::unblock`].
    pub fn block(&self, matching: &str) {
        self.nft(&format!("table inet block {{ chain input {{ type filter hook input priority 0; {matching} drop; }}; }}\n"));
    }

    pub fn unblock(&self) {
        self.nft("delete table inet block\n");
    }

    /// Sets one of this namespace's own settings, below `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/net/{name}"), value)).unwrap();
    }

    /// The sum of the kernel's counters whose names, as `nstat` gives them, contain `part`.
    pub fn kernel_count(&self, part: &str) -> u64 {
        let table = self.run("nstat --ignore --noupdate --zeros");
        let counts: Vec<u64> =
            (table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()))
                .filter(|columns| columns[0].contains(part))
                .map(|columns| columns[1].parse().unwrap())
                .collect();
        assert!(!counts.is_empty(), "no counter is named {part}");
        counts.iter().sum()
    }

    /// The index and the MAC address of one of its devices.
    pub fn device(&self, name: &str) -> (u32, [u8; 6]) {
        let link = &serde_json::from_str::<serde_json::Value>(
            &self.run(&format!("ip -json link show {name}")),
        )
        .unwrap()[0];
        let octets: Vec<_> = link["address"]
            .as_str()
            .unwrap()
            .split(':')
            .map(|octet| u8::from_str_radix(octet, 16).unwrap())
            .collect();
        (link["ifindex"].as_u64().unwrap() as u32, octets.try_into().unwrap())
    }
}

fn succeed(command: &mut Command, input: &str) -> String {
    attempt(command, input).unwrap_or_else(|error| panic!("{command:?} {input}: {error}"))
}

/// What a command prints, or its complaint if it fails.
pub fn attempt(command: &mut Command, input: &str) -> Result<String, String> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
