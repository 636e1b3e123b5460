//! `penstock explain` and `penstock flows`, held against real traffic.

use std::{collections::BTreeSet, net::SocketAddr};

use lab::{
    Agent, Attach, Config, Lab, PORT, ROUTED_VIPS, Service, TARGET_PORT, VIPS, items, scenario,
};
use serde_json::{Value, json};

fn explain(agent: &Agent, client: SocketAddr, vip: SocketAddr, more: &[&str]) -> (bool, Value) {
    agent.json(&[&["explain", &client.to_string(), &vip.to_string()], more].concat())
}

fn path<'a>(explanation: &'a Value, field: &str) -> Vec<&'a str> {
    items(&explanation["path"]).map(|hop| hop[field].as_str().unwrap_or("-")).collect()
}

/// All that the programs count, and that no timer moves.
fn counters(lab: &Lab) -> Vec<Value> {
    let of = |status: Value| {
        let frontends = items(&status["services"]).flat_map(|it| items(&it["frontends"]));
        let requests = frontends.map(|it| it["requests"].clone()).collect::<Value>();
        json!([requests, status["flow_events"], status["drops"]["source_range"]])
    };
    lab.agents().map(|agent| of(agent.status())).collect()
}

#[scenario(native)]
fn it_foretells_where_real_packets_go_and_changes_nothing(attach: Attach) {
    let lab = Lab::start(attach);
    let (pods, asked) = (lab.pods([0, 1, 2, 2]), &lab.nodes[0].agent);
    lab.apply(&Service::web(&pods).ask("source-ranges", "198.51.100.0/24,2001:db8:1::/64"));
    let backend = |name: &str, vip: SocketAddr| {
        let pod = pods.iter().find(|pod| pod.name == name).unwrap();
        (json!(SocketAddr::new(pod.address_like(vip.ip()), TARGET_PORT)), &*pod.node)
    };

    let (owners, before) = (VIPS.map(|vip| lab.owner(vip).name()), counters(&lab));
    let client = |vip: SocketAddr, port| SocketAddr::new(lab.client.address_like(vip.ip()), port);
    let foretold = VIPS.map(|vip| SocketAddr::new(vip, PORT)).map(|vip| {
        let stranger = SocketAddr::new(lab.neighbour.address_like(vip.ip()), 5000);
        let (is_served, refusal) = explain(asked, stranger, vip, &[]);
        assert!(!is_served && refusal["admitted"] == false, "{refusal}");
        (
            vip,
            Vec::from_iter((5000..5012).map(|port| explain(asked, client(vip, port), vip, &[]).1)),
        )
    });
    assert_eq!(counters(&lab), before);

    for ((vip, foretold), owner) in foretold.into_iter().zip(owners) {
        assert!(lab.neighbour.is_ignored_by(vip.ip()));

        let mut met = BTreeSet::new();
        for (port, foretold) in (5000..).zip(foretold) {
            let stream = lab.client.connect_from(port, vip).unwrap();
            let (backend, backend_node) = backend(&stream.greeting.pod, vip);
            let mut nodes = vec![owner, backend_node];
            nodes.dedup();
            assert_eq!((&foretold["backend"], path(&foretold, "node")), (&backend, nodes));
            if met.insert(backend_node) {
                let (_, live) = explain(asked, client(vip, port), vip, &[]);
                assert_eq!(path(&live, "flow").last(), Some(&"established"));
            }
        }
        assert!(met.len() > 1);
    }

    let (vip, client) =
        (SocketAddr::new(ROUTED_VIPS[0], PORT), "198.51.100.10:6000".parse().unwrap());
    lab.route_vips_to(1);
    lab.apply(&Service::web(&pods).at("turns", ROUTED_VIPS).ask("method", "round-robin"));
    let (_, open) = explain(asked, client, vip, &["--entry=n2"]);
    assert_eq!((&open["backend"], path(&open, "basis").last()), (&Value::Null, Some(&"open")));
    let stream = lab.client.connect_from(6000, vip).unwrap();
    let (_, chosen) = explain(asked, client, vip, &["--entry=n2"]);
    assert_eq!(chosen["backend"], backend(&stream.greeting.pod, vip).0);
    assert_eq!(path(&chosen, "node")[0], "n2");

    lab.apply(&Service::web(&pods).at("turns", ROUTED_VIPS).ask("affinity", "1h"));
    for port in [6001, 6002] {
        let (_, foretold) = explain(asked, SocketAddr::new(client.ip(), port), vip, &[]);
        assert_eq!(path(&foretold, "basis").contains(&"affinity"), port == 6002, "{foretold}");
        let met = lab.client.connect_from(port, vip).unwrap().greeting.pod;
        assert_eq!(foretold["backend"], backend(&met, vip).0);
    }

    let text = asked.penstock(&["explain", "198.51.100.10", "192.0.2.200:80/udp"]).stdout;
    assert!(String::from_utf8(text).unwrap().contains("delivers it to 10.244."));
    assert!(!asked.penstock(&["explain", "198.51.100.10", "192.0.2.200:81"]).status.success());
}

#[scenario(tc)]
fn it_foretells_that_a_udp_flow_leaves_a_backend_that_has_gone(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (agent, [old, new]) = (&lab.nodes[0].agent, lab.pods([0, 0]));
    lab.apply(&Service::web([&old]));
    let flow = lab.client.udp(VIPS[0]);
    let client = flow.greet().unwrap().saw;
    let foretold = || {
        let vip = format!("{}/udp", SocketAddr::new(VIPS[0], PORT));
        let (_, it) = agent.json(&["explain", &client.to_string(), &vip]);
        json!([it["backend"], path(&it, "basis")])
    };
    assert_eq!(foretold(), json!([SocketAddr::new(old.addresses[0], TARGET_PORT), ["flow"]]));

    // The flow's entry still names the old backend, and only the next datagram replaces it.
    lab.apply(&Service::web([&new]));
    assert_eq!(foretold(), json!([SocketAddr::new(new.addresses[0], TARGET_PORT), ["table"]]));
    assert_eq!(flow.greet().unwrap().pod, new.name);
}

#[scenario(tc)]
fn flows_are_listed_filtered_and_counted_beyond_the_limit(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (agent, [pod]) = (&lab.nodes[0].agent, lab.pods([0]));
    lab.apply(&Service::web([&pod]));
    lab.apply(&Service::web([&pod]).at("other", ROUTED_VIPS));
    lab.route_vips_to(0);
    let streams = lab.client.connect_many(VIPS[0], 30, |stream| stream);
    let other = lab.client.connect(ROUTED_VIPS[1]).unwrap();
    let datagrams = 1200;
    (0..datagrams).for_each(|_| _ = lab.client.udp(VIPS[1]).greet().unwrap());

    let list = |filter: &[&str]| agent.json(&[&["flows"], filter].concat()).1;
    let clients =
        |flows: &Value| BTreeSet::from_iter(items(flows).map(|it| it["client"].to_string()));
    let expected = streams.iter().map(|it| json!({"client": it.greeting.saw})).collect();
    assert_eq!(
        clients(&list(&["--host=192.0.2.200", "--host=198.51.100.10"])["flows"]),
        clients(&expected)
    );
    let backend = SocketAddr::new(pod.addresses[1], TARGET_PORT);
    let mut flow = list(&["--service=other"])["flows"].clone();
    flow[0]["idle_seconds"] = 0.into();
    assert_eq!(
        flow,
        json!([{
            "service": "default/other", "protocol": "TCP", "client": other.greeting.saw, "seen_as": other.greeting.saw,
            "frontend": "[2001:db8:2::1]:80", "backend": backend, "origin": "uplink", "state": "established", "idle_seconds": 0,
        }])
    );
    for (filter, shown, matched) in [
        ("--protocol=udp", 1000, datagrams),
        ("--limit=0", datagrams + 31, datagrams + 31),
        ("--state=established", 31, 31),
        ("--port=81", 0, 0),
    ] {
        let found = list(&[filter]);
        assert_eq!(
            (items(&found["flows"]).count(), &found["matched"]),
            (shown, &json!(matched)),
            "{filter}"
        );
    }
    let text = String::from_utf8(agent.penstock(&["flows", "--limit=2"]).stdout).unwrap();
    assert!(text.starts_with("SERVICE  ") && text.contains("2 of 1231 flows"), "{text}");
    assert!(!agent.penstock(&["flows", "--service=none"]).status.success());
}
