//! A small network in namespaces, with real agents and real sockets.
//!
//! ```text
//! client 198.51.100.10 ── router ── switch 192.0.2.0/24 ── n1 n2 n3 ── pods 10.244.N.0/24
//!                                      └── neighbour 192.0.2.50
//! ```
//!
//! Everything has an IPv6 address too, and nothing has a route out. A lab lives in a mount
//! namespace of its thread's own, so however that thread ends, it leaves nothing on the machine.
//!
//! Whatever goes wrong here panics: this is for tests.

mod agent;
pub mod bgp;
pub mod chaos;
pub mod daemons;
pub mod doctor;
mod ecmp;
mod exclusive;
pub mod foreign;
pub mod frames;
mod jumbo;
pub mod kubernetes;
pub mod load;
pub mod manifests;
mod netns;
mod network;
mod port_security;
mod power;
pub mod programs;
pub mod releases;
mod responders;
pub mod server;
mod switch;
pub mod traffic;
mod usage;

use std::{
    cell::Cell,
    env, fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::atomic::AtomicU8,
    thread,
    time::{Duration, Instant},
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};
use serde_json::Value;

pub use lab_macros::scenario;

pub use self::{
    agent::{Agent, HIGH_CEILINGS, binary, use_default_tables},
    manifests::Service,
    netns::Netns,
    network::{Node, Pod},
};

/// On the nodes' subnet, so one of them answers for each.
pub const VIPS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 200)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x200)),
];
/// Elsewhere, so they need [`Lab::route_vips_to`].
pub const ROUTED_VIPS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1)),
];
/// The Services' port, for TCP and UDP.
pub const PORT: u16 = 80;
/// The backends' port.
pub const TARGET_PORT: u16 = 8080;
/// How long anything that should happen may take.
pub const PATIENCE: Duration = Duration::from_secs(30);

const DIR: &str = "/run/lab";

/// The agents' `--attach`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Attach {
    Native,
    Tc,
}

impl Attach {
    pub fn flag(self) -> &'static str {
        if self == Self::Native { "--attach=native" } else { "--attach=tc" }
    }
}

/// How pods hang on their node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cni {
    Bridged,
    Routed,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub attach: Attach,
    pub cni: Cni,
    pub nodes: u8,
    /// Whether the Node objects list an IPv4 address, and an IPv6 one.
    pub node_families: [bool; 2],
    pub flags: Vec<&'static str>,
    /// No other lab runs meanwhile: this one has a deadline to meet, or takes all CPUs.
    pub alone: bool,
}

impl From<Attach> for Config {
    fn from(attach: Attach) -> Self {
        Self {
            attach,
            cni: Cni::Bridged,
            nodes: 3,
            node_families: [true; 2],
            flags: Vec::new(),
            alone: false,
        }
    }
}

pub struct Lab {
    pub config: Config,
    pub client: Netns,
    pub neighbour: Netns,
    pub router: Netns,
    pub switch: Netns,
    pub nodes: Vec<Node>,
    pods_made: AtomicU8,
    servers: server::Servers,
    turn: Option<exclusive::Turn>,
}

impl Lab {
    /// A lab whose agents are running, know each other, and have no Service yet.
    pub fn start(config: impl Into<Config>) -> Self {
        let lab = Self::wire(config);
        if lab.nodes.len() > 1 {
            lab.declare_nodes(&lab.nodes);
        }
        lab.start_agents();
        lab
    }

    /// Just the network.
    pub fn wire(config: impl Into<Config>) -> Self {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)
            .expect("the lab needs root; use `cargo xtask test`");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        mount(Some("lab"), "/run", Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
        fs::create_dir(DIR).unwrap();
        fs::write(format!("{DIR}/key"), "a cluster key for the lab, and for it alone").unwrap();
        network::build(config.into())
    }

    pub fn start_agents(&self) {
        self.nodes.iter().for_each(|node| node.agent.spawn());
        self.settle();
    }

    /// Waits until every running agent is ready, and sees every other.
    pub fn settle(&self) {
        for agent in self.agents() {
            agent.wait_for("it and its peers to be up", |status| {
                let sees = |peer: &Value| {
                    let runs = self.agents().any(|other| peer["name"] == other.node());
                    !runs || (peer["alive"] == true && peer["agent_alive"] == true)
                };
                let resolved = items(&status["problems"])
                    .all(|problem| !problem.to_string().contains("next hop"));
                status["ready"] == true && resolved && items(&status["peers"]).all(sees)
            });
        }
    }

    /// Those that are running.
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.nodes.iter().map(|node| &node.agent).filter(|agent| agent.is_running())
    }

    /// Writes a file of manifests for every node.
    pub fn write(&self, file: &str, text: &str) {
        self.nodes.iter().for_each(|node| node.agent.write(file, text));
    }

    pub fn declare_nodes(&self, nodes: &[Node]) {
        self.write("nodes.json", &manifests::nodes(nodes, self.config.node_families));
    }

    pub fn declare_pool(&self, name: &str, spec: Value) {
        let pool = manifests::pool(name, spec);
        self.write(&format!("pool-{name}.json"), &pool.to_string());
    }

    /// Gives every node a Service, and waits until the running agents serve it.
    pub fn apply(&self, service: &Service) {
        self.nodes.iter().for_each(|node| node.agent.write(&service.file(), &service.manifest()));
        self.agents().for_each(|agent| agent.wait_until_serving(service));
    }

    /// The node that answers for a VIP, once the agents agree.
    pub fn owner(&self, vip: IpAddr) -> &Node {
        wait_for(&format!("the agents to agree on who owns {vip}"), || {
            let owners: Vec<_> = self.agents().map(|agent| agent.owner(vip)).collect();
            self.nodes
                .iter()
                .find(|node| owners.iter().all(|owner| owner.as_deref() == Some(node.name())))
        })
    }

    /// The sum of a counter in `penstock status` over all agents, such as `["drops", "too_big"]`.
    pub fn count(&self, [group, name]: [&str; 2]) -> u64 {
        self.agents().map(|agent| agent.status()[group][name].as_u64().unwrap()).sum()
    }

    /// Fails if any node has dropped a packet for another reason than these.
    pub fn assert_no_drops_but(&self, expected: &[&str]) {
        for agent in self.agents() {
            for (reason, count) in agent.status()["drops"].as_object().unwrap() {
                // Switches flood and neighbours check on old owners whenever they like.
                let excused = expected.contains(&reason.as_str())
                    || reason == "other_mac"
                    || reason == "not_owner";
                assert!(
                    count == 0 || excused,
                    "{} dropped {count} packets: {reason}",
                    agent.node()
                );
            }
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for node in self.nodes.iter().filter(|_| thread::panicking()) {
            eprintln!("──── {} ────\n{}{}", node.name(), node.agent.log(), node.agent.describe());
        }
        self.nodes.clear();
        let _ = umount2("/run", MntFlags::MNT_DETACH);
    }
}

/// Stretches a time limit by `LAB_SLOWDOWN`, which the virtual machine sets.
pub fn scaled(limit: Duration) -> Duration {
    limit * env::var("LAB_SLOWDOWN").map_or(1, |factor| factor.parse().unwrap())
}

/// The kernel never restarts a wait on a socket that has a timeout, and the end of any test's child
/// can interrupt one: its SIGCHLD wakes another thread if the parent is just starting a program.
pub fn uninterrupted<T>(mut receive: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match receive() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

const LONG_PAUSE: Duration = Duration::from_millis(100);

thread_local! {
    /// Set by what takes milliseconds of CPU time, such as a request to the API server. A poll that
    /// does that pauses for longer, or each waiting test would take a good part of a CPU.
    static WAS_COSTLY: Cell<bool> = const { Cell::new(false) };
}

/// Polls until `condition` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, condition: impl FnMut() -> Option<T>) -> T {
    poll(what, PATIENCE, Duration::from_millis(20), condition)
}

/// For what takes long on a busy machine, or may be held up by faults.
#[track_caller]
fn insist(what: &str, mut condition: impl FnMut() -> bool) {
    poll(what, 4 * PATIENCE, LONG_PAUSE, || condition().then_some(()));
}

#[track_caller]
fn poll<T>(
    what: &str,
    limit: Duration,
    pause: Duration,
    mut condition: impl FnMut() -> Option<T>,
) -> T {
    let deadline = Instant::now() + scaled(limit);
    loop {
        WAS_COSTLY.set(false);
        if let Some(value) = condition() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(if WAS_COSTLY.get() { pause.max(LONG_PAUSE) } else { pause });
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// The items of a JSON array.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}
