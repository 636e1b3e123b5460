//! Forwarding outlives the agent, and `cleanup` removes every trace.

use std::{
    fs,
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use aya::programs::loaded_programs;
use lab::{
    Attach, Config, Lab, Node, Service, TARGET_PORT, VIPS, programs::attached_to, scenario,
    wait_until,
};

use crate::backend_changes::Flows;

#[scenario(native)]
fn a_restart_breaks_no_connection(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2, 0, 1, 2]);
    lab.apply(&Service::web(&pods[..3]));
    let busy = Flows::open(&lab.client, VIPS, 10);
    // These say nothing between the change and the restarts, so only the saved state can find them.
    let idle = Flows::open(&lab.client, VIPS, 40);
    lab.apply(&Service::web(&pods));

    let (done, client) = (AtomicBool::new(false), &lab.client);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                busy.check();
                VIPS.into_iter().for_each(|vip| drop(client.spread(vip, 5)));
                thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        let _stop = StopOnDrop(&done);
        for node in &lab.nodes {
            for stop in [lab::Agent::stop, lab::Agent::kill] {
                stop(&node.agent);
                node.agent.start();
                lab.settle();
            }
        }
    });
    idle.check();
    lab.assert_no_drops_but(&[]);
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[scenario(tc)]
fn a_lone_node_serves_while_its_agent_is_away(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (pods, agent) = (lab.pods([0, 0]), &lab.nodes[0].agent);
    lab.apply(&Service::web(&pods));
    let flows = Flows::open(&lab.client, VIPS, 10);
    agent.kill();
    lab.router.ip("neigh flush dev eth0");
    flows.check();
    Flows::open(&lab.neighbour, VIPS, 10).check();

    // It comes back in the other mode, and to a broken file.
    let (flag, runs_xdp) =
        if attach == Attach::Native { ("--attach=tc", false) } else { ("--attach=native", true) };
    lab.switch.run("ethtool -K n1-port tx off gro on");
    agent.set_flags(&[flag]);
    agent.write("web.yaml", "spec: [");
    agent.start();
    assert_eq!(lab.nodes[0].run("ip link show eth0").contains("xdp"), runs_xdp);
    assert!(agent.describe().contains("last good version"));
    flows.check();
    Flows::open(&lab.client, VIPS, 10).check();
}

pub fn snapshot(node: &Node) -> String {
    let commands = [
        "ip -d link",
        "ip addr",
        "ip route show table all",
        "ip -6 route show table all",
        "ip rule",
        "ip neigh show nud permanent",
        "ip maddr",
        "tc qdisc",
        "nft list ruleset",
    ];
    let text: String = commands.map(|command| node.run(command)).concat();
    // Timers run, whatever we do.
    let stable =
        text.split_whitespace().filter(|word| word.parse::<f64>().is_err() || !word.contains('.'));
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    stable.chain([mounts.as_str()]).collect::<Vec<_>>().join(" ")
}

/// Every setting of its network that can be read, but for those that count.
fn sysctls(node: &Node) -> Vec<String> {
    let all = node.command("grep").args(["-rs", ".", "/proc/sys/net"]).output().unwrap().stdout;
    let is_setting = |line: &&str| !line.contains("nf_conntrack_count");
    String::from_utf8_lossy(&all).lines().filter(is_setting).map(String::from).collect()
}

/// "Uninstalling cuts the node off" (cilium/cilium#19586).
#[scenario(native)]
fn cleanup_leaves_the_node_as_it_was(attach: Attach) {
    let lab = Lab::wire(Config { nodes: 2, ..attach.into() });
    let (pods, hosts) = (lab.pods([0, 1]), [0, 1].map(|node| lab.host_network_pod(node)));
    let ssh = |address: IpAddr| lab.client.connect_from(0, (address, TARGET_PORT).into()).unwrap();
    let sessions = Vec::from_iter(hosts.iter().flat_map(|host| host.addresses.map(ssh)));
    let state = |node: &Node| (snapshot(node), sysctls(node));
    let before = Vec::from_iter(lab.nodes.iter().map(state));
    assert!(before[0].1.iter().any(|line| line.ends_with("eth0/rp_filter:1")));

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                sessions.iter().for_each(|session| session.echo(5_000).unwrap());
                thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        let _stop = StopOnDrop(&done);
        lab.declare_nodes(&lab.nodes);
        lab.start_agents();
        lab.apply(&Service::web(&pods).ask("preserve-source", "false"));
        let refused = lab.nodes[0].agent.penstock(&["cleanup"]);
        assert!(
            !refused.status.success()
                && String::from_utf8_lossy(&refused.stderr).contains("an agent is running")
        );

        // The first is killed with two layouts' tables pinned.
        let [upgraded, other] = [0, 1].map(|node| &lab.nodes[node].agent);
        upgraded.stop();
        upgraded.set_binary(lab.later_release());
        upgraded.start();
        lab.agents().for_each(lab::Agent::kill);
        lab.client.connect(VIPS[0]).unwrap();
        let programs = lab.nodes.iter().flat_map(|node| node.programs().into_values());
        let programs = Vec::from_iter(programs.map(|program| program.id()));

        // The control: neither the agent's end nor deleting its files restores a node.
        fs::remove_dir_all(other.path("state")).unwrap();
        fs::remove_dir_all(lab.nodes[1].pin("")).unwrap();
        for (node, (before, _)) in lab.nodes.iter().zip(&before) {
            assert_ne!(snapshot(node), *before);
            assert_eq!(attached_to(node, "eth0"), 2);
        }

        for node in lab.nodes.iter().cycle().take(4) {
            clean_up_with_no_api(node);
            assert!(!node.agent.path("pins").exists() && !node.agent.path("state").exists());
        }
        for ((node, pod), before) in lab.nodes.iter().zip(&pods).zip(&before) {
            assert_eq!(state(node), *before);
            assert_eq!(["eth0", &pod.name].map(|device| attached_to(node, device)), [0, 0]);
        }
        wait_until("the kernel to free the programs", || {
            !loaded_programs().flatten().any(|program| programs.contains(&program.id()))
        });
    });
    sessions.iter().for_each(|session| session.echo(100_000).unwrap());
    assert!(lab.client.is_ignored_by(VIPS[0]));
}

/// In the environment of an agent whose cluster is gone.
fn clean_up_with_no_api(node: &Node) {
    let mut command = node.command(lab::binary());
    node.agent.configure(&mut command).env("PENSTOCK_KUBECONFIG", node.agent.path("gone"));
    let output = command.arg("cleanup").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
