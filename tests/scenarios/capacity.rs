//! No Service harms another, however large it is and however full the maps are.

use std::{
    collections::BTreeSet,
    fs,
    net::IpAddr,
    time::{Duration, Instant},
};

use aya::maps::{Array, Map, MapData};
use lab::{
    Attach, Config, Lab, Node, Pod, ROUTED_VIPS, Service, TARGET_PORT, VIPS, items, load::Load,
    scenario, wait_until,
};
use lb_common::{
    Flag,
    maps::{Path, Settings},
    net::IfIndex,
};
use serde_json::{Value, json};

/// A Service at the first of [`ROUTED_VIPS`] with the UDP ports from 1 on, all to the pods' server.
fn media(ports: u16, pods: &[Pod]) -> String {
    let list = |target: Option<u16>| -> Value {
        let port = |port| json!({"name": format!("p{port}"), "protocol": "UDP", "port": target.unwrap_or(port)});
        (1..=ports).map(port).collect()
    };
    let endpoint = |pod: &Pod| json!({"addresses": [pod.addresses[0]], "nodeName": pod.node});
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "media"},
        "spec": {"type": "LoadBalancer", "loadBalancerIP": ROUTED_VIPS[0], "ports": list(None)},
    });
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "media", "labels": {"kubernetes.io/service-name": "media"}},
        "ports": list(Some(TARGET_PORT)), "endpoints": pods.iter().map(endpoint).collect::<Value>(),
    });
    json!({"apiVersion": "v1", "kind": "List", "items": [service, slice]}).to_string()
}

fn service<'a>(status: &'a Value, name: &str) -> &'a Value {
    items(&status["services"]).find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

/// 13,000 ports with four backends each want more than any of the maps has at first.
#[scenario(native)]
fn the_maps_grow_under_load(attach: Attach) {
    const PORTS: u16 = 13_000;

    let flags = lab::HIGH_CEILINGS.into();
    let lab = Lab::start(Config { nodes: 1, flags, alone: true, ..attach.into() });
    let (pods, agent) = (lab.pods([0, 0, 0, 0]), &lab.nodes[0].agent);
    lab.route_vips_to(0);
    let ranges = ["198.51.100.0/24", "2001:db8:1::/64"];
    lab.apply(
        &Service::web(&pods).ask("method", "round-robin").set("loadBalancerSourceRanges", ranges),
    );
    let (load, began) = (Load::start(&lab.client, &VIPS), Instant::now());
    let before = agent.status();

    lab.write("media.json", &media(PORTS, &pods));
    wait_until("the maps to grow", || agent.log().contains("the maps have grown"));
    agent.wait_for("all of its frontends", |it| it["maps"]["taken"]["frontends"] == PORTS + 4);
    for port in (1..=PORTS).step_by(500).chain([PORTS]) {
        lab.client.udp_to((ROUTED_VIPS[0], port).into()).greet().unwrap();
    }
    load.assert_unharmed(began);
    assert!(VIPS.into_iter().all(|vip| lab.neighbour.is_ignored_by(vip)));

    let after = agent.status();
    for map in ["frontends", "backends", "lines"] {
        assert!(
            after["maps"]["size"][map].as_u64() > before["maps"]["size"][map].as_u64(),
            "{map}"
        );
    }
    // Each port has two lines of backend slots, and all share the buckets.
    assert!(after["maps"]["taken"]["lines"].as_u64() < Some(3 * u64::from(PORTS)));
    let requests = |status| service(status, "web")["frontends"][0]["requests"]["packets"].as_u64();
    assert!(requests(&after) > requests(&before) && requests(&before) > Some(0));
    assert_eq!(after["problems"], json!([]));
}

#[scenario(tc)]
fn at_the_ceilings_a_served_service_still_changes_and_a_new_one_is_left_out_whole(attach: Attach) {
    // The first Service has four frontends, of two backends each.
    let flags = vec!["--max-frontends=6", "--max-backends=10"];
    let lab = Lab::start(Config { nodes: 1, flags, ..attach.into() });
    let (pods, agent) = (lab.pods([0, 0, 0, 0]), &lab.nodes[0].agent);
    let backends = || Vec::from_iter(lab.client.spread(VIPS[0], 40).into_keys());
    let answers = |port| {
        let flow = lab.client.udp_to((ROUTED_VIPS[0], port).into());
        flow.socket.set_read_timeout(Some(lab::scaled(Duration::from_millis(300)))).unwrap();
        flow.greet().is_ok()
    };
    let shows = |name, reason: Value| {
        agent.wait_for("a symptom, or none", |it| {
            service(it, name).is_object() && service(it, name)["symptom"]["reason"] == reason
        });
    };
    lab.route_vips_to(0);
    lab.apply(&Service::web(&pods[..2]));

    lab.write("media.json", &media(3, &pods[..1]));
    shows("media", json!("TablesFull"));
    assert_eq!(service(&agent.status(), "media")["verdict"], "refused");
    assert!(!answers(1));
    lab.write("media.json", &media(2, &pods[..1]));
    wait_until("the smaller one to be served", || answers(1) && answers(2));

    // Nothing is left now.
    lab.apply(&Service::web(&pods[2..]));
    assert_eq!(backends(), ["pod3", "pod4"]);
    let grown = Service::web(&pods[..3]).set("loadBalancerSourceRanges", ["198.51.100.0/24"]);
    lab.write(&grown.file(), &grown.manifest());
    shows("web", json!("TablesFull"));
    assert_eq!(backends(), ["pod1", "pod3"]);
    assert!(lab.neighbour.is_ignored_by(VIPS[0]));

    // Whichever Service a new agent comes to first, the other keeps its room.
    lab.write("media.json", &media(3, &pods));
    shows("media", json!("TablesFull"));
    agent.stop();
    agent.start();
    assert_eq!(backends(), ["pod1", "pod3"]);
    assert!(answers(1) && answers(2) && !answers(3));

    fs::remove_file(agent.path("manifests").join("media.json")).unwrap();
    agent.wait_for("the room to be shared out", |it| it["slots"]["frontends"]["used"] == 4);
    lab.apply(&Service::web(&pods[..3]).over("TCP"));
    shows("web", Value::Null);
    assert_eq!(backends(), ["pod1", "pod2", "pod3"]);
}

/// Edits a pinned array in place.
fn edit<T: bytemuck::Pod, const N: usize>(
    node: &Node,
    map: &str,
    count: u32,
    change: impl Fn(&mut T),
) {
    let map = Map::from_map_data(MapData::from_pin(node.pin(map)).unwrap()).unwrap();
    let mut array = Array::<_, [u8; N]>::try_from(map).unwrap();
    for index in 0..count {
        let mut value: T = bytemuck::pod_read_unaligned(&array.get(&index, 0).unwrap());
        change(&mut value);
        array.set(index, <[u8; N]>::try_from(bytemuck::bytes_of(&value)).unwrap(), 0).unwrap();
    }
}

/// With the agents gone, this makes only the first of their writes after a death.
#[scenario(native)]
fn new_flows_pass_over_a_dead_node_before_any_table_is_rebuilt(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2]);
    let policies = [
        Service::web(&pods),
        Service::web(&pods).ask("method", "round-robin"),
        Service::web(&pods).ask("method", "least-connections"),
    ];
    let vip = |number: u8| IpAddr::from([203, 0, 113, number + 1]);
    for (number, service) in (0..).zip(policies) {
        let v6 = format!("2001:db8:2::{}", number + 1).parse().unwrap();
        lab.apply(&service.at(&format!("s{number}"), [vip(number), v6]));
    }
    lab.router.ip(&format!("route add 203.0.113.0/24 via {}", lab.nodes[0].addresses[0]));
    lab.nodes.iter().for_each(|node| node.agent.kill());

    let dead = &lab.nodes[2];
    lab.set_link(dead, false);
    for node in &lab.nodes[..2] {
        edit::<Settings, { size_of::<Settings>() }>(node, "settings", 1, |it| {
            it.has_dead_peer = Flag::YES
        });
        edit::<Path, { size_of::<Path>() }>(node, "paths", 8, |path| {
            if dead.addresses.contains(&path.dst.into()) {
                (path.alive, path.fast_path_device) = (Flag::NO, IfIndex::default());
            }
        });
    }
    for (vip, client) in (0..3).flat_map(|it| [(vip(it), &lab.client), (vip(it), &pods[0].netns)]) {
        let answered = BTreeSet::from_iter(client.connect_many(vip, 60, |it| it.greeting.pod));
        assert!(answered.iter().eq(["pod1", "pod2"]), "{} to {vip}: {answered:?}", client.name);
    }
    // Under a stateful method, a first datagram's flow is looked up on every live node.
    for client in [&lab.client, &pods[0].netns] {
        assert!((0..20).all(|_| client.udp(vip(0)).greet().is_ok()), "{}", client.name);
    }
}
