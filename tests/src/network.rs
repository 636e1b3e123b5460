//! Wires the lab's hosts, and plays the part of a CNI.

use std::{
    net::IpAddr,
    ops::Deref,
    path::Path,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU8, Ordering},
    },
};

use serde_json::{Value, json};

use crate::{
    Agent, Attach, Cni, Config, Lab, Netns, ROUTED_VIPS, TARGET_PORT,
    exclusive::Turn,
    netns::attempt,
    server::{Heard, Servers},
};

/// As a CNI does it: pods keep their addresses among themselves, and are masqueraded to all else.
const MASQUERADE: &str = "table inet cni { chain out { type nat hook postrouting priority srcnat;
    ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade;
    ip6 saddr fd00::/16 ip6 daddr != fd00::/16 masquerade; }; }\n";

const BY_THE_ROUTER: &str = "route add default via 192.0.2.1\nroute add default via 2001:db8::1";

pub struct Node {
    pub netns: Netns,
    pub agent: Agent,
    /// [`Lab::declare_nodes`] publishes them.
    pub labels: Mutex<Value>,
    number: u8,
}

impl Node {
    pub fn name(&self) -> &str {
        &self.netns.name
    }
}

impl Deref for Node {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}

/// A server on [`TARGET_PORT`], in a namespace of its own or in its node's.
#[derive(Clone)]
pub struct Pod {
    pub netns: Netns,
    /// What it answers with.
    pub name: String,
    pub node: String,
    pub(crate) heard: Arc<Heard>,
}

impl Deref for Pod {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}

pub fn build(config: Config) -> Lab {
    let turn = Turn::take(config.alone);
    let switch = Netns::new("switch", "0.0.0.0", "::");
    switch.ip("link add switch type bridge mcast_snooping 0\nlink set switch up");

    let router = Netns::new("router", "192.0.2.1", "2001:db8::1");
    let client = Netns::new("client", "198.51.100.10", "2001:db8:1::10");
    plug_in(&switch, &router);
    forward(&router);
    router.ip("link add outside type veth peer name eth0 netns client
               addr add 198.51.100.1/24 dev outside\naddr add 2001:db8:1::1/64 dev outside\nlink set outside up");
    client.ip(
        "addr add 198.51.100.10/24 dev eth0\naddr add 2001:db8:1::10/64 dev eth0\nlink set eth0 up
               route add default via 198.51.100.1\nroute add default via 2001:db8:1::1",
    );
    let neighbour = Netns::new("neighbour", "192.0.2.50", "2001:db8::50");
    plug_in(&switch, &neighbour);
    neighbour.ip(BY_THE_ROUTER);

    let node = |number: u8| {
        let netns = Netns::new(
            &format!("n{number}"),
            &format!("192.0.2.1{number}"),
            &format!("2001:db8::1{number}"),
        );
        plug_in(&switch, &netns);
        if config.attach == Attach::Native {
            // Makes the veth behave as a wire: checksums are finished, and XDP_TX frames arrive.
            switch.run(&format!("ethtool -K n{number}-port tx off gro on"));
        }
        forward(&netns);
        netns.ip(BY_THE_ROUTER);
        netns.nft(MASQUERADE);
        for other in (1..=config.nodes).filter(|&other| other != number) {
            route_to_pods(&netns, other);
        }
        if config.cni == Cni::Bridged {
            netns.ip(&format!(
                "link add cni0 address 02:00:00:00:00:0{number} type bridge mcast_snooping 0
                 addr add 10.244.{number}.1/24 dev cni0\naddr add fd00:{number}::1/64 dev cni0\nlink set cni0 up"
            ));
        }
        Node { agent: Agent::new(netns.clone(), &config), netns, labels: json!({}).into(), number }
    };
    let nodes = (1..=config.nodes).map(node).collect();
    Lab {
        config,
        client,
        neighbour,
        router,
        switch,
        nodes,
        pods_made: AtomicU8::new(0),
        servers: Servers::new(),
        turn: Some(turn),
    }
}

fn plug_in(switch: &Netns, host: &Netns) {
    let (name, [v4, v6]) = (&host.name, host.addresses);
    switch.ip(&format!("link add {name}-port type veth peer name eth0 netns {name}\nlink set {name}-port master switch up"));
    host.ip(&format!("addr add {v4}/24 dev eth0\naddr add {v6}/64 dev eth0\nlink set eth0 up"));
}

fn route_to_pods(host: &Netns, node: u8) {
    host.ip(&format!("route add 10.244.{node}.0/24 via 192.0.2.1{node}\nroute add fd00:{node}::/64 via 2001:db8::1{node}"));
}

fn forward(host: &Netns) {
    host.sysctl("ipv4/ip_forward", "1");
    host.sysctl("ipv6/conf/all/forwarding", "1");
}

impl Lab {
    /// Plugs another host into the switch, with routes to the pods.
    pub fn add_host(&self, name: &str, v4: &str, v6: &str) -> Netns {
        let host = Netns::new(name, v4, v6);
        plug_in(&self.switch, &host);
        host.ip(BY_THE_ROUTER);
        self.nodes.iter().for_each(|node| route_to_pods(&host, node.number));
        host
    }

    /// Adds a pod to the node with this index, and waits until its agent has found it.
    pub fn pod(&self, node: usize) -> Pod {
        let node = &self.nodes[node];
        let before = node.agent.is_running().then(|| node.agent.status()["pod_devices"].as_u64());
        let pod = self.plug_in_pod(node);
        if let Some(before) = before {
            node.agent
                .wait_for("the new pod's device", |status| status["pod_devices"].as_u64() > before);
        }
        pod
    }

    /// Adds a pod to the node with each of these indexes.
    pub fn pods<const N: usize>(&self, nodes: [usize; N]) -> [Pod; N] {
        nodes.map(|node| self.pod(node))
    }

    pub(crate) fn plug_in_pod(&self, node: &Node) -> Pod {
        // A long run comes round to the numbers of pods that are gone.
        let ids = std::iter::repeat_with(|| self.pods_made.fetch_add(1, Ordering::Relaxed));
        let is_free = |id: &u8| !Path::new(&format!("/run/netns/pod{id}")).exists();
        self.plug_in_pod_as(node, ids.map(|id| id % 240 + 1).find(is_free).unwrap())
    }

    fn plug_in_pod_as(&self, node: &Node, id: u8) -> Pod {
        let (n, name) = (node.number, format!("pod{id}"));
        let netns = Netns::new(
            &name,
            &format!("10.244.{n}.{}", 10 + id),
            &format!("fd00:{n}::{}", 10 + id),
        );
        let ([v4, v6], (gateway4, gateway6)) =
            (netns.addresses, (format!("10.244.{n}.1"), format!("fd00:{n}::1")));
        node.ip(&format!(
            "link add {name} type veth peer name eth0 address 02:00:00:00:01:{id:02x} netns {name}\nlink set {name} up"
        ));
        netns.ip("link set eth0 up");
        if self.config.cni == Cni::Bridged {
            node.ip(&format!("link set {name} master cni0"));
            netns.ip(&format!("addr add {v4}/24 dev eth0\naddr add {v6}/64 dev eth0"));
        } else {
            node.ip(&format!(
                "addr add {gateway4}/32 dev {name}\naddr add {gateway6}/128 dev {name}\nroute add {v4} dev {name}\nroute add {v6} dev {name}"
            ));
            netns.ip(&format!("addr add {v4}/32 dev eth0\naddr add {v6}/128 dev eth0\nroute add {gateway4} dev eth0\nroute add {gateway6} dev eth0"));
        }
        netns.ip(&format!("route add default via {gateway4}\nroute add default via {gateway6}"));
        // A link takes up to a second to come up, and a CNI waits for that.
        netns.run(&format!("ping -c 1 -i 0.05 -w 10 {gateway6}"));
        Pod {
            heard: self.servers.start(&netns, &name, TARGET_PORT),
            netns,
            name,
            node: node.name().into(),
        }
    }

    /// Starts a server on a node's own addresses.
    pub fn host_network_pod(&self, node: usize) -> Pod {
        self.host_network_pod_at(node, TARGET_PORT)
    }

    pub fn host_network_pod_at(&self, node: usize, port: u16) -> Pod {
        let netns = self.nodes[node].netns.clone();
        let name = format!("host-{}", netns.name);
        Pod {
            heard: self.servers.start(&netns, &name, port),
            node: netns.name.clone(),
            netns,
            name,
        }
    }

    /// Starts a server on the neighbour, which is no node and knows nothing of VIPs.
    pub fn plain_server(&self) -> Pod {
        let (netns, name) = (self.neighbour.clone(), "plain".to_owned());
        Pod {
            heard: self.servers.start(&netns, &name, TARGET_PORT),
            node: String::new(),
            netns,
            name,
        }
    }

    pub fn unplug(&self, pod: &Pod) {
        pod.ip("link del eth0");
    }

    /// Ends a pod, whose clients hear nothing of it.
    pub(crate) fn remove(&self, pod: &Pod) {
        self.unplug(pod);
        self.servers.stop(&pod.name);
        attempt(Command::new("ip").args(["netns", "delete", &pod.name]), "").unwrap();
    }

    /// Replaces a pod by one with the same name and addresses, and no connection.
    pub fn restart(&self, pod: &Pod) {
        self.remove(pod);
        let node = self.nodes.iter().find(|node| node.name() == pod.node).unwrap();
        self.plug_in_pod_as(node, pod.name["pod".len()..].parse().unwrap());
    }

    /// Gives the client more addresses, of the family of `vip`.
    pub fn aliases(&self, vip: IpAddr) -> Vec<IpAddr> {
        let prefix = if vip.is_ipv4() { "198.51.100." } else { "2001:db8:1::" };
        let aliases = (100..130).map(|n| format!("{prefix}{n}"));
        let add = |alias| format!("addr replace {alias} dev eth0 preferred_lft 0\n");
        self.client.ip(&aliases.clone().map(add).collect::<String>());
        aliases.map(|alias| alias.parse().unwrap()).collect()
    }

    /// Makes the node with this index the entry node for [`ROUTED_VIPS`].
    pub fn route_vips_to(&self, node: usize) {
        for vip in ROUTED_VIPS {
            self.router
                .ip(&format!("route replace {vip} via {}", self.nodes[node].address_like(vip)));
        }
    }
}
