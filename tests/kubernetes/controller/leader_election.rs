//! One writer at a time, and addresses that stay whoever it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

use nix::sys::signal::Signal;

use super::*;

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/penstock";
const KEY: &str = "/api/v1/namespaces/default/secrets/penstock-key";

impl Plane {
    fn assignments(&self) -> BTreeMap<String, String> {
        let services =
            self.list("/api/v1/namespaces/default/services?fieldSelector=spec.type=LoadBalancer");
        services
            .iter()
            .map(|service| (service["metadata"]["name"].as_str().unwrap().into(), state(service)))
            .collect()
    }

    fn holder(&self) -> Value {
        self.get(LEASE).unwrap()["spec"]["holderIdentity"].clone()
    }
}

#[test]
fn the_lease_is_handed_over_on_sigterm_and_taken_from_a_leader_that_stalls() {
    let plane = Plane::start();
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    let first = plane.leader(&[]);
    let second = plane.controller(&[]);
    plane.add_and_expect("a", json!({}), "10.0.0.1");
    let key = wait_for("the cluster key", || plane.get(KEY))["data"].clone();
    assert!(!second.log().contains("leading"));

    // It is free or the successor's as soon as the leader has gone: nobody waits for it to lapse.
    let holder = plane.holder();
    first.stop();
    assert_ne!(plane.holder(), holder);
    plane.add_and_expect("b", json!({}), "10.0.0.2");
    assert!(second.log().contains("Service default/b"));

    let third = plane.controller(&[]);
    second.signal(Signal::SIGSTOP);
    plane.add_and_expect("c", json!({}), "10.0.0.3");
    second.signal(Signal::SIGCONT);
    wait_until("the stalled leader to step down", || second.log().contains("the Lease is lost"));
    plane.add_and_expect("d", json!({}), "10.0.0.4");
    assert!(
        third.log().contains("Service default/d") && !second.log().contains("Service default/d")
    );

    plane.stop_api();
    plane.start_api();
    plane.add_and_expect("e", json!({}), "10.0.0.5");
    assert_eq!(plane.get(KEY).unwrap()["data"], key);
}

#[test]
fn no_restart_and_no_edit_of_the_pool_changes_an_address() {
    restart_and_edit(15);
}

#[test]
#[ignore = "--full"]
fn nor_do_a_hundred_restarts() {
    restart_and_edit(100);
}

fn restart_and_edit(restarts: usize) {
    let plane = Plane::start();
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.3"]}));
    let mut controller = plane.leader(&[]);
    // The order of the names is not that of the addresses.
    for (name, expected) in [
        ("c", "10.0.0.1"),
        ("e", "10.0.0.2"),
        ("a", "10.0.0.3"),
        ("b", "PoolFull"),
        ("d", "PoolFull"),
    ] {
        plane.add_and_expect(name, json!({}), expected);
    }
    let versions = || {
        ["a", "b", "c", "d", "e"]
            .map(|name| plane.service(name)["metadata"]["resourceVersion"].clone())
    };
    let before = versions();
    let slow = plane.slow_kubeconfig("controller", |connection| {
        Duration::from_millis(connection * connection % 41)
    });
    for _ in 0..restarts {
        controller.stop();
        controller = plane.controller_by(&slow, &["--metrics-addr=127.0.0.1:7682"]);
        wait_until("a pass", || {
            plane
                .netns
                .http("GET", "/metrics")
                .is_some_and(|(_, metrics)| metrics.contains("PoolFull"))
        });
    }
    assert_eq!(versions(), before);

    plane.remove("e");
    plane.expect("b", "10.0.0.2");
    plane.patch(&format!("{POOLS}/lan"), json!({"spec": {"addresses": ["10.0.0.0-10.0.0.3"]}}));
    plane.expect("d", "10.0.0.0");
    let before = plane.assignments();
    plane.add_pool("upper", json!({"addresses": ["10.0.0.2/31", "10.0.1.0/24"]}));
    plane.patch(&format!("{POOLS}/lan"), json!({"spec": {"addresses": ["10.0.0.0/31"]}}));
    plane.delete(&format!("{POOLS}/lan"));
    wait_until("a warning", || {
        plane.times_told("c", "keeps its address, though 10.0.0.1 lies in no AddressPool") == 1
    });
    plane.catch_up();
    assert_eq!(plane.assignments(), before);
}

#[test]
fn two_controllers_that_both_lead_give_no_address_twice() {
    let plane = Plane::start();
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.30"]}));
    // Each finds a Lease of its own.
    let _controllers = [plane.leader(&[]), plane.leader(&["--namespace=other"])];
    let mut first_seen = BTreeMap::new();
    let mut to_come = 0..40;
    wait_until("all to be decided", || {
        to_come
            .by_ref()
            .take(4)
            .for_each(|number| plane.add(&format!("s{}", number * 7 % 40), json!({})));
        let now = plane.assignments();
        let served: Vec<_> = now.iter().filter(|(_, state)| state.starts_with("10.")).collect();
        assert_eq!(
            served.iter().map(|(_, address)| address).collect::<BTreeSet<_>>().len(),
            served.len(),
            "{now:#?}"
        );
        for &(name, address) in &served {
            assert_eq!(first_seen.entry(name.clone()).or_insert(address.clone()), address);
        }
        served.len() == 30 && now.values().filter(|state| *state == "PoolFull").count() == 10
    });
}

#[test]
fn a_leader_whose_copy_of_the_services_is_behind_releases_nothing() {
    let plane = Plane::start();
    let rule = |group: &str, resource: &str, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let rules = |on_services: &[&str]| {
        let free = [
            ("penstock.dev", "*"),
            ("coordination.k8s.io", "*"),
            ("", "nodes"),
            ("", "services/status"),
        ];
        let free = free.into_iter().map(|(group, resource)| rule(group, resource, &["*"]));
        json!({"metadata": {"name": "limited"}, "rules": free.chain([rule("", "services", on_services)]).collect::<Value>()})
    };
    let roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
    plane.create(roles, rules(&["*"]));
    plane.kubectl(&[
        "create",
        "clusterrolebinding",
        "limited",
        "--clusterrole=limited",
        "--user=limited",
    ]);
    let kubeconfig = plane.kubeconfig().with_file_name("limited.kubeconfig");
    let mut config: Value = serde_json::from_slice(&fs::read(plane.kubeconfig()).unwrap()).unwrap();
    config["users"][0]["user"]["as"] = "limited".into();
    fs::write(&kubeconfig, config.to_string()).unwrap();
    let controller = plane.controller_by(&kubeconfig, &[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    plane.add_and_expect("old", json!({}), "10.0.0.1");

    plane.patch(&format!("{roles}/limited"), rules(&["get", "patch"]));
    plane.stop_api();
    plane.start_api();
    wait_until("its watch to fail", || {
        controller.log().contains("cannot watch services: services is forbidden")
    });
    // As the leader before it would have left them.
    plane.add("new", json!({}));
    let terms = json!({"namespace": "default", "permanent": false, "services": [{"name": "new", "ports": ["80/TCP"]}]});
    plane.create(RESERVATIONS, json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "AddressReservation", "metadata": {"name": "10.0.0.7"}, "spec": terms}));
    plane.expect("new", "10.0.0.7");
}
