//! "Everything is green and the VIP is dead" (metallb/metallb#2274): each fault, one at a time, gives
//! its own reason on the Service.

use std::time::{Duration, Instant};

use lab::{
    Attach, Config, TARGET_PORT, items,
    kubernetes::{Plain, SERVICES, endpoint},
    scaled, wait_for, wait_until,
};
use serde_json::{Value, json};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// The reason and the message of whichever condition says that something is wrong.
fn trouble(cluster: &Plain, service: &str) -> Option<(String, String)> {
    let service = cluster.get(&format!("{SERVICES}/{service}"))?;
    let is_bad = |it: &&Value| (it["type"] == "penstock.dev/Degraded") == (it["status"] == "True");
    let condition = items(&service["status"]["conditions"]).find(is_bad)?;
    Some((condition["reason"].as_str()?.into(), condition["message"].as_str()?.into()))
}

#[test]
fn each_fault_shows_on_its_service_within_five_seconds() {
    let cluster = Plain::wire(Config { nodes: 2, alone: true, ..Attach::Tc.into() });
    let (lab, _controller) = (&cluster.lab, cluster.controller(&["--key-file=/run/lab/key"]));
    let pods = lab.pods([0, 1]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    cluster.add_pool("one", json!({"addresses": ["192.0.2.220/32"], "automatic": false}));
    cluster.add_pool("far", json!({"addresses": ["203.0.113.0/24"], "automatic": false}));
    cluster.add_pool("taken", json!({"addresses": ["192.0.2.230/32"], "automatic": false}));
    lab.neighbour.ip("addr add 192.0.2.230/24 dev eth0");
    let add = |name, pool: &str, port| {
        let endpoints = pods.iter().map(|pod| endpoint(pod, json!({})));
        cluster.set_slice(name, "pods", port, endpoints.collect());
        cluster.add_service(name, json!({"penstock.dev/pool": pool}));
    };
    let expect = |service: &str, reason: &str, fix: &str| {
        let began = Instant::now();
        let (found, message) = wait_for(reason, || trouble(&cluster, service));
        assert!(
            began.elapsed() < scaled(Duration::from_secs(5)),
            "{reason}: {:?}",
            began.elapsed()
        );
        assert!(found == reason && message.contains(fix), "{reason}: {found}: {message}");
    };

    // An endpoint with no nodeName simply works.
    let nameless = json!({"addresses": [lab.host_network_pod(1).addresses[0]]});
    cluster.set_slice("web", "pods", TARGET_PORT, vec![nameless]);
    cluster.add_service("web", json!({"penstock.dev/pool": "one"}));
    let vip = cluster.address("web");
    lab.owner(vip);
    assert_eq!(lab.client.spread(vip, 2), [("host-n2".into(), 2)].into());

    for (service, pool, port, reason, fix) in [
        ("lost", "none", TARGET_PORT, "NoPool", "pool"),
        ("second", "one", TARGET_PORT, "PoolFull", "add"),
        ("deaf", "near", 9999, "BackendsFailing", "targetPort"),
        ("far", "far", TARGET_PORT, "NotOnSubnet", "announce: Routed"),
        ("twin", "taken", TARGET_PORT, "AddressInUse", "another address"),
    ] {
        add(service, pool, port);
        expect(service, reason, fix);
    }
    assert_eq!(trouble(&cluster, "web"), None);

    cluster.set_backends("web", []);
    expect("web", "NoEndpoints", "selector");
    cluster.set_backends("web", &pods);
    wait_until("the condition to go", || trouble(&cluster, "web").is_none());
    for node in &lab.nodes {
        let label = json!({"metadata": {"labels": {EXCLUDED: ""}}});
        cluster.patch(&format!("/api/v1/nodes/{}", node.name()), label);
    }
    expect("web", "NoEligibleNode", EXCLUDED);

    let mut describe = cluster.client("kubectl");
    let described = describe.args(["describe", "service", "deaf"]).output().unwrap().stdout;
    let described = String::from_utf8(described).unwrap();
    assert!(
        described.contains("BackendsFailing") && described.contains("targetPort"),
        "{described}"
    );
}

#[test]
#[ignore = "--full"]
fn a_service_that_the_agents_have_no_room_for_is_refused_until_they_have() {
    let flags = vec!["--max-frontends=2"];
    let cluster = Plain::wire(Config { nodes: 1, alone: true, flags, ..Attach::Tc.into() });
    let (lab, _controller) = (&cluster.lab, cluster.controller(&["--key-file=/run/lab/key"]));
    let pods = lab.pods([0]);
    cluster.start_agents(&cluster.kubeconfig_for("agent"));
    let add = |name| {
        cluster.set_backends(name, &pods);
        cluster.add_service(name, json!({}));
        cluster.address(name)
    };
    lab.owner(add("web"));
    let vip = add("late");
    let (reason, message) = wait_for("a refusal", || trouble(&cluster, "late"));
    assert!(reason == "Refused" && message.contains("--max-frontends"), "{reason}: {message}");

    cluster.delete(&format!("{SERVICES}/web"));
    wait_until("the conditions to clear", || trouble(&cluster, "late").is_none());
    lab.owner(vip);
    lab.client.connect(vip).unwrap();
}
