//! Forwarding outlives the agent, and `cleanup` removes every trace.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use lab::{Attach, Config, Lab, Node, Service, TARGET_PORT, VIPS};

use crate::moving::Flows;

in_both_modes!(
    a_restart_breaks_no_connection,
    a_lone_node_serves_while_its_agent_is_away,
    cleanup_leaves_the_node_as_it_was,
);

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

fn cleanup_leaves_the_node_as_it_was(attach: Attach) {
    let lab = Lab::wire(Config { nodes: 1, ..attach.into() });
    let (node, [pod], on_host) = (&lab.nodes[0], lab.pods([0]), lab.host_network_pod(0));
    let ssh = lab.client.connect_from(0, (on_host.addresses[0], TARGET_PORT).into()).unwrap();
    let before = snapshot(node);

    node.agent.start();
    lab.apply(&Service::web([&pod]));
    ssh.echo(100_000).unwrap();
    assert_ne!(snapshot(node), before);
    let refused = node.agent.penstock(&["cleanup"]);
    assert!(
        !refused.status.success()
            && String::from_utf8_lossy(&refused.stderr).contains("an agent is running")
    );

    node.agent.kill();
    lab.client.connect(VIPS[0]).unwrap();
    for _twice in 0..2 {
        let output = node.agent.penstock(&["cleanup"]);
        assert!(output.status.success(), "{output:?}");
        assert_eq!(snapshot(node), before);
        assert!(!node.agent.folder("pins").exists() && !node.agent.folder("state").exists());
    }
    ssh.echo(100_000).unwrap();
    for device in ["eth0", &pod.name] {
        assert_eq!(lab::programs::attached_to(node, device), 0, "on {device}");
    }
    assert!(lab.client.is_ignored_by(VIPS[0]));
}
