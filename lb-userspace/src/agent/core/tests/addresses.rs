//! Which nodes own a VIP, or export a route to it.

use std::time::Duration;

use serde_json::json;

use super::{
    PODS, ROUTED, VIP,
    lab::{Lab, plain_answer},
    objects::{Service, UPLINK, node, pool},
};
use crate::{agent::core::Event, cluster::Presence};

const SECOND: Duration = Duration::from_secs(1);

/// With a Service at [`VIP`] and another at [`ROUTED`].
fn lab(nodes: u8) -> Lab {
    let mut lab = Lab::new(nodes);
    lab.apply(Service::new("web", VIP, &PODS[..2]));
    lab.apply(Service::new("routed", ROUTED, &PODS[..2]));
    lab
}

fn claimants(lab: &Lab) -> [String; 2] {
    [VIP, ROUTED].map(|vip| lab.claimants(vip))
}

fn owner(lab: &Lab) -> usize {
    lab.claimants(VIP)[1..].parse().unwrap()
}

#[test]
fn the_live_nodes_take_over_from_a_dead_one_and_keep_it_when_that_returns() {
    let mut lab = lab(3);
    assert_eq!(claimants(&lab), ["n3", "n1:100 n2:100 n3:100"]);
    lab.kill(3);
    assert_eq!(claimants(&lab), ["n2", "n1:99 n2:99"]);
    lab.node(3).presence = Presence::Alive;
    lab.restart(3);
    lab.pass(5 * SECOND);
    assert_eq!(claimants(&lab), ["n2", "n1:100 n2:100 n3:100"]);
}

#[test]
fn a_restart_moves_no_address() {
    let mut lab = lab(3);
    let before = claimants(&lab);
    (1..=3).for_each(|number| lab.restart(number));
    assert_eq!(claimants(&lab), before);
}

#[test]
fn a_draining_node_gives_up_its_addresses_and_its_backends() {
    let mut lab = lab(2);
    let first = owner(&lab);
    lab.send(first, Event::Drain(true));
    let other = format!("n{}", 3 - first);
    assert_eq!(claimants(&lab), [other.clone(), format!("{other}:100")]);
    let progress = lab.node(first).core.drain_progress();
    assert_eq!((progress.addresses, progress.backends), (0, 0));
}

#[test]
fn under_the_local_policy_the_addresses_follow_the_backends() {
    let mut lab = lab(3);
    for (pod, node) in [(2, "n3"), (1, "n2")] {
        for (name, vip) in [("web", VIP), ("routed", ROUTED)] {
            lab.apply(
                Service::new(name, vip, &[PODS[pod]]).set("externalTrafficPolicy", json!("Local")),
            );
        }
        assert_eq!(claimants(&lab), [node.into(), format!("{node}:100")]);
    }
}

#[test]
fn a_node_whose_key_most_others_lack_claims_nothing() {
    let mut lab = lab(3);
    lab.node(3).key = "another";
    lab.restart(3);
    lab.pass(SECOND);
    assert_eq!(claimants(&lab), ["n2", "n1:99 n2:99"]);
}

#[test]
fn in_a_tie_of_keys_each_side_keeps_its_addresses_and_takes_no_more() {
    let mut lab = lab(2);
    let first = owner(&lab);
    lab.node(3 - first).key = "another";
    lab.restart(3 - first);
    lab.apply(Service::new("later", "192.0.2.201", &PODS[..2]));
    lab.apply(Service::new("later-routed", "203.0.113.2", &PODS[..2]));
    lab.restart(first);
    lab.pass(5 * SECOND);
    assert_eq!(owner(&lab), first);
    assert_eq!(lab.claimants(ROUTED).split(' ').count(), 2);
    assert_eq!(["192.0.2.201", "203.0.113.2"].map(|vip| lab.claimants(vip)), ["", ""]);

    // Neither side has owned this one.
    lab.apply(pool("far", json!({"addresses": ["203.0.113.0/24"], "announce": "Layer2"})));
    lab.pass(5 * SECOND);
    assert_eq!(lab.claimants(ROUTED), "");
}

/// Returns the numbers of the owner of [`VIP`], and of the node that has been given another key.
fn lab_with_another_key(nodes: u8) -> (Lab, usize, usize) {
    let mut lab = lab(nodes);
    let first = owner(&lab);
    let rekeyed = first % usize::from(nodes) + 1;
    lab.node(rekeyed).key = "another";
    lab.restart(rekeyed);
    (lab, first, rekeyed)
}

#[test]
fn a_node_with_another_key_takes_nothing_from_datapaths_whose_agents_are_away() {
    for nodes in [2, 3] {
        let (mut lab, first, rekeyed) = lab_with_another_key(nodes);
        let others = Vec::from_iter((1..=usize::from(nodes)).filter(|&it| it != rekeyed));
        others.iter().for_each(|&it| lab.node(it).is_agent_alive = false);
        lab.pass(5 * SECOND);
        lab.restart(rekeyed);
        lab.pass(5 * SECOND);
        assert_eq!(lab.claimants(VIP), "");
        assert!(lab.node(rekeyed).describe().contains("differ"));

        others.iter().for_each(|&it| lab.restart(it));
        lab.pass(5 * SECOND);
        assert_eq!(owner(&lab), first);

        others.iter().for_each(|&it| lab.kill(it));
        lab.pass(2 * SECOND);
        assert_eq!(owner(&lab), rekeyed);
    }
}

#[test]
fn in_a_tie_of_keys_a_former_owner_leaves_an_address_to_its_successor() {
    let (mut lab, first, rekeyed) = lab_with_another_key(2);
    lab.kill(first);
    lab.pass(2 * SECOND);
    lab.node(first).presence = Presence::Alive;
    lab.restart(first);
    lab.pass(5 * SECOND);
    assert_eq!(owner(&lab), rekeyed);
}

#[test]
fn in_a_tie_of_keys_one_of_two_owners_gives_way_for_as_long_as_the_other_answers() {
    let (mut lab, first, _) = lab_with_another_key(2);
    lab.kill(first);
    lab.pass(2 * SECOND);
    // It was only cut off.
    (lab.node(first).presence, lab.node(first).is_agent_alive) = (Presence::Alive, true);
    lab.pass(SECOND);
    assert_eq!(lab.claimants(VIP), "n1 n2");

    (1..=2).for_each(|number| lab.send(number, plain_answer(VIP.parse().unwrap())));
    lab.pass(5 * SECOND);
    assert_eq!(lab.claimants(VIP), "n1");

    // Its gossip still arrives, and its answers do not.
    lab.node(1).presence = Presence::Missing;
    lab.pass(2 * SECOND);
    assert_eq!(lab.claimants(VIP), "n1 n2");
}

#[test]
fn in_a_tie_of_keys_addresses_without_an_owner_do_not_hide_one_that_is_answered_for() {
    let (mut lab, first, _) = lab_with_another_key(2);
    let service = |it| Service::new(&format!("later-{it}"), &format!("192.0.2.{it}"), &PODS[..2]);
    lab.apply((100..170).flat_map(service));
    lab.node(first).is_agent_alive = false;
    lab.pass(5 * SECOND);
    assert_eq!(lab.claimants(VIP), "");
}

#[test]
fn a_node_that_has_given_way_knows_the_owner_once_the_keys_are_the_same() {
    let mut lab = lab(2);
    lab.send(2, Event::Drain(true));
    lab.send(2, Event::Drain(false));
    lab.node(2).key = "another";
    lab.restart(2);
    // The second takes the address under a later term, while the first is cut off.
    lab.kill(1);
    lab.pass(3 * SECOND);
    (lab.node(1).presence, lab.node(1).is_agent_alive) = (Presence::Alive, true);
    lab.pass(SECOND);
    assert_eq!(lab.claimants(VIP), "n1 n2");
    lab.send(2, plain_answer(VIP.parse().unwrap()));

    lab.node(2).key = "key";
    lab.pass(SECOND);
    let known = lab.node(2).core.desired().vips[&VIP.parse().unwrap()].owner.clone();
    assert_eq!((owner(&lab), known.as_deref()), (1, Some("n1")));
}

#[test]
fn another_hosts_answer_is_a_conflict_only_at_the_owner_and_moves_nothing() {
    let mut lab = lab(2);
    let first = owner(&lab);
    (1..=2).for_each(|number| lab.send(number, plain_answer(VIP.parse().unwrap())));
    lab.pass(SECOND);
    let problems = [first, 3 - first].map(|number| lab.node(number).status().problems.len());
    assert_eq!((owner(&lab), problems), (first, [1, 0]));
}

#[test]
fn no_route_is_exported_by_an_uplink_without_the_programs() {
    let mut lab = lab(2);
    lab.node(1).kernel.unattached.insert(UPLINK);
    lab.pass(SECOND);
    assert_eq!(lab.claimants(ROUTED), "n2:100");
}

#[test]
fn replies_follow_the_owner_where_a_pool_asks_for_that() {
    let mut lab = lab(3);
    let relay =
        |lab: &mut Lab| lab.node(1).core.desired().vips[&VIP.parse().unwrap()].relay.clone();
    assert_eq!(relay(&mut lab), None);
    lab.apply(pool(
        "all",
        json!({"addresses": ["192.0.2.0/24", "203.0.113.0/24"], "replies": "EntryNode"}),
    ));
    assert_eq!(relay(&mut lab).unwrap().as_str(), "n3");
    lab.kill(3);
    assert_eq!(relay(&mut lab).unwrap().as_str(), "n2");
}

#[test]
fn the_exclusion_label_bars_a_node_from_outside_traffic_and_not_its_backends() {
    let mut lab = Lab::new(3);
    lab.apply(Service::new("web", VIP, &PODS));
    let key = "node.kubernetes.io/exclude-from-external-load-balancers";
    for (values, owner) in
        [(["false", "", "true"], "n1"), (["true", "False", ""], "n2"), ([""; 3], "")]
    {
        lab.apply((1..).zip(values).map(|(number, value)| node(number, json!({key: value}))));
        assert_eq!(
            (lab.claimants(VIP), lab.rotation("web")),
            (owner.into(), PODS.map(String::from).into())
        );
    }
    for node in &lab.nodes {
        let described = node.describe();
        assert!(described.contains("warning: no live node takes its traffic"), "{described}");
        assert!(
            described.contains("80/TCP, not from outside")
                && !described.contains("out of rotation")
        );
    }
}
