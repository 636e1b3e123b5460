//! One node answers for a VIP, whichever of them can still talk, and none of that costs a connection.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use lab::{
    Attach, Config, Lab, Node, ROUTED_VIPS, Service, VIPS, load::Load, scaled, scenario, wait_until,
};
use nix::sys::signal::Signal;

use crate::secondary_networks::with_a_secondary_network;

const HEARTBEATS: &str = "udp dport { 7680, 7681 }";
const ECHO_REPLIES: &str = "udp sport 7680";
const NODES: &str = "{ n1-port, n2-port, n3-port }";
const ANNOUNCEMENTS: [&str; 2] =
    ["ether type arp", "icmpv6 type { nd-neighbor-advert, nd-neighbor-solicit }"];

fn rules(node: &Node, directions: &[&str], matches: &[&str]) -> Vec<String> {
    let rule = |direction, what| {
        format!("iifname {NODES} oifname {NODES} {direction} {}-port {what}", node.name())
    };
    directions
        .iter()
        .flat_map(|direction| matches.iter().map(move |what| rule(direction, what)))
        .collect()
}

/// Drops what matches, between `node` and the others.
fn split(lab: &Lab, node: &Node, matches: &[&str]) {
    lab.drop_at_the_switch(&rules(node, &["iifname", "oifname"], matches));
}

fn warns(node: &Node, warning: &str) {
    node.agent.wait_for(warning, |status| status["problems"].to_string().contains(warning));
}

/// Its name, once that has stood for longer than it takes a node to give up on another.
fn the_one_responder(lab: &Lab, vip: IpAddr) -> String {
    let mut steady = (Instant::now(), lab.responders(vip));
    wait_until(&format!("one node to answer for {vip}"), || {
        let now = lab.responders(vip);
        if now != steady.1 {
            steady = (Instant::now(), now);
        }
        steady.1.len() == 1 && steady.0.elapsed() > Duration::from_secs(1)
    });
    steady.1.pop_first().unwrap()
}

/// "Split brain" (metallb/metallb#740).
#[scenario(tc)]
fn nodes_that_hear_only_each_others_announcements_agree_on_an_owner(attach: Attach) {
    let lab = Lab::start(attach);
    lab.apply(&Service::web(&lab.pods([0, 1, 2])));
    let (load, vip) = (Load::start(&lab.client, &VIPS), VIPS[usize::from(attach == Attach::Tc)]);

    // The side with more nodes wins.
    let first = lab.owner(vip);
    split(&lab, first, &[HEARTBEATS]);
    let (cut, second) = (Instant::now(), lab.successor(vip, first));
    lab.wait_until_only(second, vip);
    assert!(cut.elapsed() < scaled(Duration::from_secs(3)), "{:?}", cut.elapsed());
    warns(first, "is on the wire, but its gossip does not arrive; let UDP ports 7680 and 7681");
    assert_eq!(VIPS.map(|vip| the_one_responder(&lab, vip) == first.name()), [false; 2]);

    // The control: deaf to that too, it answers as well, and draws the traffic.
    split(&lab, first, &[&[HEARTBEATS][..], &ANNOUNCEMENTS].concat());
    wait_until("two to answer", || lab.responders(vip).len() == 2);
    wait_until("the router to be misled", || lab.router.believes(vip, first));
    lab.drop_at_the_switch(&[]);
    lab.settle();
    assert_eq!(the_one_responder(&lab, vip), second.name());
    wait_until("the survivor to announce itself again", || lab.router.believes(vip, second));

    // With only gossip lost, and that one way, nothing need move.
    lab.drop_at_the_switch(&rules(second, &["iifname"], &["udp dport 7681"]));
    let mut others = lab.nodes.iter().filter(|node| node.name() != second.name());
    warns(others.next().unwrap(), "gossip does not arrive; let UDP port 7681 pass");
    assert_eq!(the_one_responder(&lab, vip), second.name());

    lab.drop_at_the_switch(&rules(second, &["oifname"], &["udp dport 7680", ECHO_REPLIES]));
    warns(second, "is heard, but its datapath is not; let UDP port 7680 pass");
    assert_ne!(the_one_responder(&lab, vip), second.name());
    lab.drop_at_the_switch(&[]);
    load.check();
}

#[scenario(tc)]
fn two_nodes_agree_too_and_one_without_a_link_to_the_vip_gives_it_up(attach: Attach) {
    let lab = with_a_secondary_network(attach, true);
    let pods = lab.pods([0, 1]);
    lab.apply(&Service::web(&pods));
    lab.apply(&Service::web(&pods).at("secondary", ROUTED_VIPS));

    let owners = VIPS.map(|vip| lab.owner(vip).name());
    split(&lab, &lab.nodes[0], &[HEARTBEATS]);
    lab.nodes.iter().for_each(|node| warns(node, "is on the wire"));
    assert_eq!(VIPS.map(|vip| the_one_responder(&lab, vip)), owners);
    lab.drop_at_the_switch(&[]);
    lab.settle();

    for vip in ROUTED_VIPS {
        let owner = lab.owner(vip);
        lab.switch.ip(&format!("link set {}-second down", owner.name()));
        lab.successor(vip, owner);
        wait_until("the address to answer", || lab.client.can_ping(vip));
        lab.switch.ip(&format!("link set {}-second up", owner.name()));
    }
}

/// "The old owner keeps answering, or the new one never starts" (kube-vip/kube-vip#996).
#[scenario(native)]
fn a_node_without_an_agent_yields_to_one_with(attach: Attach) {
    let lab = Lab::start(attach);
    lab.apply(&Service::web(&lab.pods([0, 1, 2])));
    let (load, began) = (Load::start(&lab.client, &VIPS), Instant::now());
    let [hung, killed] = if attach == Attach::Tc { VIPS } else { [VIPS[1], VIPS[0]] };

    let first = lab.owner(hung);
    first.agent.signal(Signal::SIGSTOP);
    let second = lab.successor(hung, first);
    lab.wait_until_only(second, hung);
    first.agent.signal(Signal::SIGCONT);
    lab.settle();
    assert_eq!(the_one_responder(&lab, hung), second.name());

    // The control: until it hears the claim, it answers too.
    let first = lab.owner(killed);
    let claims = ["arp saddr ip 192.0.2.200", "icmpv6 type nd-neighbor-advert ip6 daddr ff02::1"];
    lab.drop_at_the_switch(&rules(first, &["oifname"], &claims));
    first.agent.kill();
    let second = lab.successor(killed, first);
    wait_until("two to answer", || lab.responders(killed).len() == 2);
    lab.drop_at_the_switch(&[]);
    lab.wait_until_only(second, killed);
    load.assert_unharmed(began);
}

/// Takes the switch down until every node has found the others dead, and for a while after that.
fn blackout(lab: &Lab) {
    lab.switch.ip("link set switch down");
    for agent in lab.agents() {
        agent.wait_for("every agent silent", |status| {
            lab::items(&status["peers"]).all(|peer| peer["agent_alive"] == false)
        });
        wait_until("it to take all", || {
            VIPS.iter().all(|&it| agent.owner(it).as_deref() == Some(agent.node()))
        });
    }
    lab.switch.ip("link set switch up");
    lab.settle();
}

#[scenario(native)]
fn connections_outlive_the_switch_and_a_node_that_is_briefly_away(attach: Attach) {
    let lab = Lab::start(attach);
    lab.apply(&Service::web(&lab.pods([0, 1, 2])));
    let load = Load::start(&lab.client, &VIPS);
    blackout(&lab);
    VIPS.into_iter().for_each(|vip| drop(the_one_responder(&lab, vip)));
    load.check();

    lab.set_link(&lab.nodes[0], false);
    wait_until("its flows to be looked for", || lab.count(["drops", "node_missing"]) > 100);
    lab.set_link(&lab.nodes[0], true);
    load.check();
    assert_eq!(lab.count(["drops", "unknown_flow"]), 0);
}

#[scenario(tc)]
fn a_node_that_stays_away_has_its_connections_reset(attach: Attach) {
    let lab = Lab::start(Config { flags: vec!["--node-grace=100ms"], ..attach.into() });
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    let load = Load::start(&lab.client, &VIPS);
    lab.set_link(&lab.nodes[0], false);
    wait_until("streams to break", || load.broken().len() > 20);
    assert!(load.broken().iter().all(|it| it.pod == pods[0].name && it.error.contains("reset")));
}
