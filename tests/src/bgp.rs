//! BGP in the lab: BIRD with ECMP on the router, and the configurations of `deploy/bgp/` on the
//! nodes. Their example addresses are the lab's, so they run as they are.

use std::{
    collections::BTreeSet,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::{
    DIR, Lab, Netns, Node, ROUTED_VIPS, items,
    kubernetes::{DEPLOY, Daemon},
    wait_until,
};

const ROUTER: &str = "
log stderr all;
router id 192.0.2.1;
protocol device {}
protocol kernel { ipv4 { export all; }; merge paths on; }
protocol kernel { ipv6 { export all; }; merge paths on; }
protocol bfd { interface \"*\" { interval 100 ms; multiplier 3; }; }
template bgp nodes { local as 64512; passive on; error wait time 1, 1; }
";

/// FRR's daemons change their user, after which they would not die with the lab. So they get a PID
/// namespace, and a mount namespace for the directories that they insist on.
const FRR: &str = r#"
PATH=$PATH:/usr/lib/frr:/usr/libexec/frr
mkdir -p /run/frr
for dir in /run/frr /etc/frr /var/tmp; do mount -t tmpfs frr $dir; done
touch /etc/frr/vtysh.conf
for daemon in zebra bfdd bgpd; do $daemon --daemon --vty_port 0 --log file:/run/frr/log; done
vtysh --inputfile "$0"
exec tail -f /run/frr/log
"#;

/// A routing daemon for a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    Bird,
    Frr,
}

impl Speaker {
    /// What the agent beside it needs.
    pub fn flags(self) -> Vec<&'static str> {
        match self {
            Self::Bird => Vec::new(),
            Self::Frr => vec!["--route-table=254"],
        }
    }

    pub fn start(self, node: &Node) -> Daemon {
        let shipped = Path::new(DEPLOY).join("bgp");
        match self {
            Self::Bird => bird(node, &shipped.join("bird.conf")),
            Self::Frr => {
                let mut command = urgently(node, "unshare");
                command.args(["--pid", "--kill-child", "--mount", "sh", "-ec", FRR]);
                Daemon::spawn(command.arg(shipped.join("frr.conf")), file(node, "frr.log"), 20)
            }
        }
    }
}

/// The lab's router, which spreads flows over the nodes that offer the best route.
pub struct Router<'a> {
    lab: &'a Lab,
    _bird: Daemon,
}

impl<'a> Router<'a> {
    /// It has a session in each family with every node, and BFD with those that `has_bfd` picks.
    pub fn start(lab: &'a Lab, has_bfd: impl Fn(&Node) -> bool) -> Self {
        let mut config = ROUTER.to_owned();
        for node in &lab.nodes {
            let bfd = if has_bfd(node) { "on" } else { "off" };
            for (address, family) in node.addresses.iter().zip(["ipv4", "ipv6"]) {
                config += &format!(
                    "protocol bgp from nodes {{ neighbor {address} as 64513; bfd {bfd}; {family} {{ import all; export none; }}; }}\n"
                );
            }
        }
        for family in ["ipv4", "ipv6"] {
            lab.router.sysctl(&format!("{family}/fib_multipath_hash_policy"), "1");
        }
        // BIRD changes an IPv6 route by removing it first. A SYN must not be refused meanwhile.
        lab.router.ip("route add blackhole 203.0.113.0/24\nroute add blackhole 2001:db8:2::/64");
        let path = file(&lab.router, "bird.conf");
        fs::write(&path, config).unwrap();
        Self { lab, _bird: bird(&lab.router, &path) }
    }

    /// The nodes to which its kernel sends a VIP's packets.
    pub fn next_hops(&self, vip: IpAddr) -> BTreeSet<&'a str> {
        let family = if vip.is_ipv4() { "-4" } else { "-6" };
        let routes = self.lab.router.run(&format!("ip -json {family} route show {vip}"));
        let routes: Value = serde_json::from_str(&routes).unwrap();
        let hops = || items(&routes).flat_map(|route| items(&route["nexthops"]).chain([route]));
        let is_one =
            |node: &&Node| hops().any(|hop| hop["gateway"] == *node.address_like(vip).to_string());
        self.lab.nodes.iter().filter(is_one).map(Node::name).collect()
    }

    /// Waits until both [`ROUTED_VIPS`] lead to these nodes, and to no other.
    #[track_caller]
    pub fn wait_for_next_hops(&self, nodes: &[&str]) {
        wait_until(&format!("the next hops to be {nodes:?}"), || {
            ROUTED_VIPS.iter().all(|&vip| self.next_hops(vip).iter().eq(nodes))
        });
    }

    /// Waits until BFD is up with a node in both families. Only then does it tell of a failure.
    pub fn wait_for_bfd(&self, node: &Node) {
        wait_until(&format!("BFD with {}", node.name()), || {
            let sessions = self.ask("show bfd sessions");
            let is_up = |address: &IpAddr| {
                let of_it = sessions.lines().find(|it| it.starts_with(&format!("{address} ")));
                of_it.is_some_and(|line| line.contains(" Up ") && line.ends_with(" 0.300"))
            };
            node.addresses.iter().all(is_up)
        });
    }

    /// What `birdc` answers.
    pub fn ask(&self, command: &str) -> String {
        let socket = file(&self.lab.router, "bird.ctl");
        self.lab.router.run(&format!("birdc -s {} {command}", socket.display()))
    }
}

fn bird(host: &Netns, config: &Path) -> Daemon {
    let mut command = urgently(host, "bird");
    command.args(["-f", "-c"]).arg(config).arg("-s").arg(file(host, "bird.ctl"));
    Daemon::spawn(&mut command, file(host, "bird.log"), 20)
}

/// All hosts of all labs share a few CPUs, and BFD must not wait for one.
fn urgently(host: &Netns, program: &str) -> Command {
    let mut command = host.command("nice");
    command.args(["-n", "-15", program]);
    command
}

fn file(host: &Netns, name: &str) -> PathBuf {
    Path::new(DIR).join(format!("{}-{name}", host.name))
}
