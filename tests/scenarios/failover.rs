//! A node that dies is replaced at once and for good, and one that is only busy is not.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use lab::{
    Attach, Config, Lab, Node, Pod, Service, VIPS, items, load::Load, scaled, scenario, wait_until,
};
use nix::sys::signal::Signal;

const SECOND: Duration = Duration::from_secs(1);

pub fn on<'a>(pods: &'a [Pod], node: &Node) -> &'a Pod {
    pods.iter().find(|pod| pod.node == node.name()).unwrap()
}

/// Powers the owner of a VIP off, and returns it with the longest outage that a client saw.
fn outage<'a>(lab: &'a Lab, pods: &[Pod], loads: &[Load], vip: usize) -> (&'a Node, Duration) {
    let owner = lab.owner(VIPS[vip]);
    loads.iter().for_each(|load| load.excuse(&on(pods, owner).name));
    lab.power_off(owner);
    let off = Instant::now();
    (owner, loads.iter().map(|load| load.outage(off, scaled(SECOND * 3 / 2))).max().unwrap())
}

/// "A dead node takes the VIP away for minutes" (metallb/metallb#767). The Node and the endpoint
/// stay as they are.
#[scenario(native)]
fn new_connections_work_within_a_second_of_a_power_loss(attach: Attach) {
    let lab = Lab::start(Config { alone: true, ..attach.into() });
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    let loads = [&lab.client, &lab.neighbour].map(|client| Load::start(client, &VIPS));

    for (family, vip) in VIPS.into_iter().enumerate() {
        let (dead, outage) = outage(&lab, &pods, &loads, family);
        assert!(outage > Duration::ZERO && outage < scaled(SECOND), "{outage:?}");
        loads.iter().for_each(Load::check);

        let successor = lab.owner(vip);
        lab.power_on(dead);
        lab.settle();
        assert_eq!(lab.owner(vip).name(), successor.name(), "it has failed back");
    }
}

/// The control for the last scenario.
#[scenario(full)]
fn without_heartbeats_a_power_loss_takes_longer(attach: Attach) {
    let lab = Lab::start(Config { flags: vec!["--node-timeout=1h"], ..attach.into() });
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    let (_, outage) = outage(&lab, &pods, &[Load::start(&lab.client, &VIPS)], 0);
    assert!(outage > SECOND, "{outage:?}");
}

/// "One reboot causes two outages" (metallb/metallb#704).
#[scenario(native)]
fn a_node_that_returns_joins_or_drains_costs_nothing(attach: Attach) {
    let (lab, vip) = (Lab::wire(Config { nodes: 4, ..attach.into() }), VIPS[0]);
    let pods = lab.pods([0, 1, 2]);
    lab.declare_nodes(&lab.nodes[..3]);
    lab.nodes[..3].iter().for_each(|node| node.agent.spawn());
    lab.settle();
    let unprobed = ["192.0.2.201", "2001:db8::201"].map(|address| address.parse().unwrap());
    let monitor = "loadbalancer.openstack.org/enable-health-monitor";
    lab.apply(&Service::web(&pods).at("unprobed", unprobed).annotate(monitor, "false"));
    lab.apply(&Service::web(&pods));
    let (load, first) = (Load::start(&lab.client, &VIPS), lab.owner(vip));

    load.excuse(&on(&pods, first).name);
    lab.power_off(first);
    let second = lab.successor(vip, first);
    lab.agents().for_each(|agent| wait_until("it to be out", || agent.in_rotation(vip) == 2));
    wait_until("IPv6 to follow", || lab.client.can_ping(VIPS[1]));
    let calm = Instant::now();

    // Sockets that outlived the power would turn away a new connection from the same port.
    lab.restart(on(&pods, first));
    // It is back before its pods' network.
    let n = &first.name()[1..];
    let pod_routes = |verb| {
        format!("route {verb} 10.244.{n}.0/24 dev cni0\nroute {verb} fd00:{n}::/64 dev cni0")
    };
    first.ip(&pod_routes("del"));
    lab.power_on(first);
    lab.settle();
    assert!((0..40).any(|_| lab.client.is_ignored_by(unprobed[0])), "its pod can be reached");

    lab.declare_nodes(&lab.nodes);
    lab.nodes[3].agent.start();
    lab.agents().for_each(|it| it.wait_for("n4", |status| items(&status["peers"]).count() == 3));
    lab.settle();
    assert_eq!(lab.owner(vip).name(), second.name());

    // It is the first choice for this address, but only once it can forward.
    let hand_on = |owner: &Node| {
        owner.agent.penstock(&["drain", "--timeout=0s"]);
        let heir = lab.successor(vip, owner);
        lab.wait_until_only(heir, vip);
        assert!(owner.agent.penstock(&["drain", "--undo"]).status.success());
        heir
    };
    let third = hand_on(second);
    assert_ne!(third.name(), first.name());
    first.ip(&pod_routes("add"));
    lab.agents().for_each(|agent| wait_until("its pod to be in", || agent.in_rotation(vip) == 3));
    assert_eq!(lab.owner(vip).name(), third.name());
    assert_eq!(hand_on(third).name(), first.name());
    load.assert_undisturbed(calm);
}

#[scenario(native)]
fn a_busy_or_briefly_stalled_node_is_not_taken_for_dead(attach: Attach) {
    let lab = Lab::start(Config { alone: true, ..attach.into() });
    lab.apply(&Service::web(&lab.pods([0, 1, 2])));
    let (load, owner) = (Load::start(&lab.client, &VIPS), lab.owner(VIPS[0]));
    let logs = || Vec::from_iter(lab.agents().map(|agent| agent.log()));
    let (before, began, is_done) = (logs(), Instant::now(), AtomicBool::new(false));
    // The kernel ends it, so that it does not depend on when this thread runs.
    let stall = |time: &str| {
        lab.switch.nft(&format!(
            "table bridge stall {{ set ports {{ type ifname; flags timeout; }};
               chain crossing {{ type filter hook forward priority 0; iifname @ports drop; oifname @ports drop; }}; }}
             add element bridge stall ports {{ {}-port timeout {time} }}\n",
            owner.name()
        ));
    };

    thread::scope(|scope| {
        for _ in 0..4 * thread::available_parallelism().unwrap().get() {
            let is_busy = || !is_done.load(Ordering::Relaxed) && began.elapsed() < lab::PATIENCE;
            scope.spawn(move || while is_busy() {});
        }
        owner.agent.signal(Signal::SIGSTOP);
        thread::sleep(SECOND);
        owner.agent.signal(Signal::SIGCONT);
        load.check();
        stall("250ms");
        load.attempts(began, 6 * SECOND);
        is_done.store(true, Ordering::Relaxed);
    });
    load.assert_unharmed(began);
    assert_eq!(logs(), before, "an agent has noticed something");

    stall("1500ms");
    lab.successor(VIPS[0], owner);
    load.check();
}
