//! The cluster key keeps strangers out, and can be changed under load.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use lab::{
    Attach, Config, Lab, Node, ROUTED_VIPS, Service, VIPS, items, load::Load, scenario, wait_until,
};
use serde_json::{Value, json};

/// How long after its agent a datapath decides for itself, and a little more.
const LEASE: Duration = Duration::from_millis(1600);

fn give(node: &Node, key: u8) {
    let draft = node.agent.path("draft-key");
    fs::write(&draft, [key; 32]).and_then(|()| fs::rename(draft, node.agent.path("key"))).unwrap();
}

fn with_a_key_file_each(config: impl Into<Config>) -> Lab {
    let lab = Lab::wire(config);
    lab.declare_nodes(&lab.nodes);
    for node in &lab.nodes {
        give(node, 1);
        let flag = format!("--key-file={}", node.agent.path("key").display());
        node.agent.set_flags(&[lab.config.attach.flag(), &flag]);
    }
    lab.start_agents();
    lab
}

/// Boots the owner of the first VIP with a key that nobody else has, and returns it.
fn return_with_another_key(lab: &Lab) -> &Node {
    let lost = lab.owner(VIPS[0]);
    lab.power_off(lost);
    VIPS.into_iter().for_each(|vip| _ = lab.successor(vip, lost));
    fs::remove_file(lost.agent.path("state").join("keys.json")).unwrap();
    give(lost, 9);
    lab.power_on(lost);
    lost
}

fn assert_claims_nothing(lab: &Lab, stranger: &Node) {
    for agent in lab.agents() {
        agent.wait_for("that the keys differ", |status| {
            status["ready"] == true && status["problems"].to_string().contains("differ")
        });
    }
    // It would take them within 150 ms of being ready.
    thread::sleep(lab::scaled(Duration::from_secs(1)));
    for vip in VIPS {
        let responders = lab.responders(vip);
        assert!(responders.len() == 1 && !responders.contains(stranger.name()), "{responders:?}");
    }
    assert_eq!(stranger.agent.status()["attracts"], json!([]));
}

#[scenario(native)]
fn a_node_that_its_peers_do_not_accept_claims_nothing(attach: Attach) {
    let lab = with_a_key_file_each(attach);
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    lab.apply(&Service::web(&pods).at("routed", ROUTED_VIPS));
    let stranger = return_with_another_key(&lab);
    assert_claims_nothing(&lab, stranger);

    give(stranger, 1);
    lab.settle();
    stranger.agent.wait_for("its routes", |it| items(&it["attracts"]).count() == 2);
    lab.agents().for_each(|agent| agent.wait_for("no problem", |it| it["problems"] == json!([])));
}

#[scenario(native)]
fn the_majority_fails_over_beside_a_node_with_another_key(attach: Attach) {
    let lab = with_a_key_file_each(attach);
    lab.apply(&Service::web(&lab.pods([0, 1, 2])));
    let stranger = return_with_another_key(&lab);
    assert_claims_nothing(&lab, stranger);

    let lost = lab.successor(VIPS[0], stranger);
    let last = lab.nodes.iter().find(|it| ![lost, stranger].map(Node::name).contains(&it.name()));
    let last = last.unwrap();
    lab.power_off(lost);
    let assert_takes_over = || {
        last.agent.wait_for("every address", |it| {
            items(&it["services"][0]["frontends"]).all(|it| it["owner"] == last.name())
        });
        assert!(VIPS.into_iter().all(|vip| lab.responders(vip).iter().eq([last.name()])));
    };
    assert_takes_over();
    // A new agent has never heard the dead node's.
    last.agent.stop();
    last.agent.start();
    assert_takes_over();
}

#[scenario(native)]
fn of_two_nodes_whose_keys_differ_the_owner_stays(attach: Attach) {
    let lab = with_a_key_file_each(Config { nodes: 2, ..attach.into() });
    lab.apply(&Service::web(&lab.pods([0, 1])));
    let stranger = return_with_another_key(&lab);
    assert_claims_nothing(&lab, stranger);

    let owner = lab.successor(VIPS[0], stranger);
    owner.agent.stop();
    // By then the stranger has missed the agent's gossip, and its datapath's answers alone are left.
    thread::sleep(lab::scaled(Duration::from_secs(5)));
    assert!(VIPS.into_iter().all(|vip| lab.responders(vip).iter().eq([owner.name()])));
    owner.agent.start();
    assert_claims_nothing(&lab, stranger);

    lab.power_off(owner);
    assert_eq!(lab.successor(VIPS[0], owner).name(), stranger.name());
}

#[scenario(native)]
fn a_new_key_takes_over_without_a_loss_and_shuts_the_old_one_out(attach: Attach) {
    let lab = with_a_key_file_each(attach);
    lab.apply(&Service::web(&lab.pods([0, 1, 2])));
    let ([n1, n2, n3], load) = ([0, 1, 2].map(|n| &lab.nodes[n]), Load::start(&lab.client, &VIPS));
    let (began, old) = (Instant::now(), n1.agent.status()["key"]["newest"].clone());

    let deaths = || lab.agents().map(|it| it.log().matches("is down").count()).sum::<usize>();
    let deaths_at_first = deaths();

    give(n1, 2);
    n1.agent.wait_for("whom it waits for", |it| {
        it["problems"].to_string().contains("waits for node n2")
    });
    // One is restarted in the midst of it, and one gets the key while its agent is away.
    n1.agent.kill();
    n1.agent.start();
    n2.agent.stop();
    give(n2, 2);
    n2.agent.start();
    assert!(lab.agents().all(|agent| agent.status()["key"]["sending"] == old));
    give(n3, 2);
    for agent in lab.agents() {
        agent.wait_for("the new key alone", |status| {
            status["key"]["sending"] != old && status["key"]["accepts_two"] == false
        });
    }
    load.assert_undisturbed(began);
    assert_eq!(lab.count(["drops", "tunnel_cookie"]), 0);
    assert_eq!(deaths(), deaths_at_first);

    // The control, and a stranger: it has the old key and nothing else.
    n3.agent.kill();
    fs::remove_file(n3.agent.path("state").join("keys.json")).unwrap();
    give(n3, 1);
    n3.agent.start();
    n1.agent.wait_for("its peer and not the stranger", |status| {
        let seen = |peer: &Value| [peer["alive"] == true, peer["agent_alive"] == true];
        status["drops"]["tunnel_cookie"].as_u64() > Some(10)
            && items(&status["peers"]).map(seen).eq([[true; 2], [false; 2]])
    });

    // It has missed a rotation, and is let in as soon as it has the key.
    give(n3, 2);
    lab.settle();
}

#[scenario(tc)]
fn a_stranger_cannot_take_an_address(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    lab.apply(&Service::web(&lab.pods([0, 1])));
    let owners = VIPS.map(|vip| lab.owner(vip));
    assert!(VIPS.iter().all(|&vip| lab.client.can_ping(vip)));

    // It runs Penstock too, with the same Service and a key of its own.
    let stranger = lab.add_host("stranger", "192.0.2.66", "2001:db8::66");
    let intrude = || {
        let agent = lab::Agent::new(stranger.clone(), &Attach::Tc.into());
        fs::write(agent.path("key"), [6; 32]).unwrap();
        agent.set_flags(&["--attach=tc", &format!("--key-file={}", agent.path("key").display())]);
        agent.write("web.yaml", &Service::web([]).manifest());
        agent.start();
        wait_until("the stranger to claim them", || {
            VIPS.iter().all(|&it| agent.owner(it).is_some())
        });
        agent.kill();
        assert!(agent.penstock(&["cleanup"]).status.success());
    };

    intrude();
    for (vip, owner) in VIPS.into_iter().zip(owners) {
        let warning = format!(
            "{}, which is no node with this cluster's key, also claims {vip}",
            stranger.mac()
        );
        owner
            .agent
            .wait_for("the stranger", |status| status["problems"].to_string().contains(&warning));
        wait_until("the router to be set right", || lab.router.believes(vip, owner));
        assert_eq!(lab.owner(vip).name(), owner.name());
    }

    // Nor does a datapath yield to it that has no agent.
    lab.nodes.iter().for_each(|node| node.agent.kill());
    thread::sleep(LEASE);
    intrude();
    for (vip, owner) in VIPS.into_iter().zip(owners) {
        assert!(lab.responders(vip).iter().eq([owner.name()]));
    }
}
