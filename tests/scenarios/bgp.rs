//! Routed VIPs, exported by BIRD or FRR to a router with ECMP.

use std::{
    thread,
    time::{Duration, Instant},
};

use lab::{
    Agent, Attach, Config, Lab, Node, Pod, ROUTED_VIPS, Service,
    bgp::{Router, Speaker},
    items,
    kubernetes::Daemon,
    load::Load,
    scaled, scenario, wait_until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const ALL: &[&str] = &["n1", "n2", "n3"];
const PROMISED: Duration = Duration::from_secs(1);

#[scenario(native)]
fn bird_leads_traffic_to_the_nodes_that_should_have_it(attach: Attach) {
    story(Speaker::Bird, attach);
}

#[scenario(full)]
fn frr_leads_traffic_to_the_nodes_that_should_have_it(attach: Attach) {
    story(Speaker::Frr, attach);
}

fn story(speaker: Speaker, attach: Attach) {
    let lab = Lab::wire(Config { flags: speaker.flags(), ..attach.into() });
    let router = Router::start(&lab, |node| node.name() != "n2");
    let speakers: Vec<_> = lab.nodes.iter().map(|node| speaker.start(node)).collect();
    let pods = lab.pods([0, 1]);
    let before = routing(&lab.nodes[0]);
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    lab.apply(&Service::web(&pods));
    lab.apply(&routed(&pods));
    router.wait_for_next_hops(ALL);
    let known = router.ask("show route");
    assert_eq!(known.matches("/32 ").count() + known.matches("/128 ").count(), 2, "{known}");

    let (load, began) = (Load::start(&lab.client, &ROUTED_VIPS), Instant::now());
    lab.nodes.iter().for_each(assert_is_an_entry_node);
    policies_choose_the_next_hops(&lab, &router, &pods);
    live_agents_have_the_preferred_routes(&lab, &router, &load);
    load.assert_unharmed(began);
    lab.apply(&routed(&pods[..1]));
    load.excuse(&pods[1].name);
    traffic_leaves_a_lost_node(&lab, &router, &speakers, &load);

    let node = &lab.nodes[0];
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert_eq!(routing(node), before);
    wait_until("the routes to be withdrawn", || {
        ROUTED_VIPS.iter().all(|&vip| !router.next_hops(vip).contains(node.name()))
    });
}

fn routed<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Service {
    Service::web(pods).at("routed", ROUTED_VIPS)
}

fn routing(node: &Node) -> [String; 4] {
    ["-4 rule", "-6 rule", "-4 route show table all", "-6 route show table all"]
        .map(|what| node.run(&format!("ip {what}")))
}

fn assert_is_an_entry_node(node: &Node) {
    let status = node.agent.status();
    assert_eq!(status["attracts"], json!(ROUTED_VIPS));
    let frontends = || items(&status["services"]).flat_map(|it| items(&it["frontends"]));
    for vip in ROUTED_VIPS {
        let is_used = |it: &Value| it["address"] == json!(vip) && it["requests"]["packets"] != 0;
        assert!(frontends().any(is_used), "nothing for {vip} entered at {}", node.name());
    }
}

fn policies_choose_the_next_hops(lab: &Lab, router: &Router, pods: &[Pod; 2]) {
    let local = |service: Service| service.set("externalTrafficPolicy", "Local");
    lab.apply(&local(routed(pods)));
    router.wait_for_next_hops(&["n1", "n2"]);
    lab.apply(&local(routed(&pods[1..]).terminating(&pods[0])));
    router.wait_for_next_hops(&["n2"]);

    let deserted = ["203.0.113.2", "2001:db8:2::2"].map(|vip| vip.parse().unwrap());
    lab.apply(&local(Service::web([]).at("deserted", deserted)));
    lab.apply(&routed(pods));
    router.wait_for_next_hops(ALL);
    assert!(deserted.iter().all(|&vip| router.next_hops(vip).is_empty()));

    let excluded = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    for (labels, next_hops) in [(excluded, &ALL[..2]), (json!({}), ALL)] {
        *lab.nodes[2].labels.lock().unwrap() = labels;
        lab.declare_nodes(&lab.nodes);
        router.wait_for_next_hops(next_hops);
    }
    for (command, next_hops) in [(&["drain"][..], &ALL[..2]), (&["drain", "--undo"], ALL)] {
        let output = lab.nodes[2].agent.penstock(command);
        assert!(output.status.success(), "{output:?}");
        router.wait_for_next_hops(next_hops);
    }
}

fn live_agents_have_the_preferred_routes(lab: &Lab, router: &Router, load: &Load) {
    let [n1, n2, n3] = [0, 1, 2].map(|index| &lab.nodes[index].agent);
    n1.kill();
    router.wait_for_next_hops(&["n2", "n3"]);
    load.check();
    // It hangs with routes that are better than usual already.
    n2.signal(Signal::SIGSTOP);
    router.wait_for_next_hops(&["n3"]);

    n2.kill();
    n3.kill();
    load.check();
    router.wait_for_next_hops(&["n3"]);

    lab.start_agents();
    router.wait_for_next_hops(ALL);
}

/// The router has BFD with n3, and not with n2. The backends must be on n1, so that all of an outage
/// is the router's.
fn traffic_leaves_a_lost_node(lab: &Lab, router: &Router, speakers: &[Daemon], load: &Load) {
    let [n2, n3] = [1, 2].map(|index| &lab.nodes[index]);
    let cut = Instant::now();
    lab.set_link(n2, false);
    router.wait_for_next_hops(&["n1", "n3"]);
    println!(
        "without BFD, the other nodes' routes were preferred to a lost one's in {:?}",
        cut.elapsed()
    );
    lab.set_link(n2, true);
    // Until n2 has a session again, the router shows what it had before the cut.
    wait_until("n2 to have its sessions, and every node its usual routes", || {
        let is_usual = |node: &Node| !routing(node).concat().contains("metric 9");
        let sessions = n2.run("ss -Htn state established dport 179");
        sessions.lines().count() == ROUTED_VIPS.len() && lab.nodes.iter().all(is_usual)
    });
    wait_until("every route to have the usual preference", || {
        router.ask("show route all").matches("BGP.med: 100").count()
            == ALL.len() * ROUTED_VIPS.len()
    });
    router.wait_for_next_hops(ALL);
    router.wait_for_bfd(n3);

    // All at once, so that none makes its routes the preferred ones.
    lab.agents().for_each(|agent| agent.signal(Signal::SIGSTOP));
    lab.agents().for_each(Agent::kill);
    let power_off = |index: usize| {
        let cut = Instant::now();
        lab.power_off(&lab.nodes[index]);
        speakers[index].kill();
        cut
    };
    let outage = load.outage(power_off(2), scaled(2 * PROMISED));
    println!("with BFD and no agent, new connections were held up for {outage:?}");
    assert!(outage < scaled(PROMISED), "{outage:?}");
    router.wait_for_next_hops(&["n1", "n2"]);
    load.check();

    // The control: with neither BFD nor an agent, the router goes on sending into the void.
    power_off(1);
    thread::sleep(scaled(2 * PROMISED));
    for vip in ROUTED_VIPS {
        assert!(router.next_hops(vip).contains("n2"));
        assert!((0..40).any(|_| lab.client.is_ignored_by(vip)));
    }
}
