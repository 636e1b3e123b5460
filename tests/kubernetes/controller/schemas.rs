//! What the API server makes of our kinds.

use super::*;

#[test]
fn mistakes_are_turned_away_and_the_rest_is_reported() {
    let plane = Plane::start();
    let submit = |kind: &str, name: &str, spec: Value| {
        let object = json!({"apiVersion": "penstock.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let path =
            format!("/apis/penstock.dev/v1alpha1/{}s?fieldValidation=Strict", kind.to_lowercase());
        let (code, answer) = plane.request("POST", &path, &object).unwrap();
        if code == 201 { "accepted".into() } else { answer["message"].to_string() }
    };
    let (pool, reservation, group) = ("AddressPool", "AddressReservation", "SecurityGroup");
    let shop = || json!({"namespace": "shop"});
    for (kind, name, spec, expected) in [
        (
            pool,
            "a",
            json!({"addresses": ["10.0.0.1/24", "10.1.0.1 - 10.1.0.9", "fd00::1-fd00::9"]}),
            "accepted",
        ),
        (pool, "b", json!({}), "either addresses or nodeAddresses"),
        (
            pool,
            "b",
            json!({"addresses": ["10.0.0.0/24"], "nodeAddresses": "InternalIP"}),
            "either addresses or nodeAddresses",
        ),
        (pool, "b", json!({"addresses": ["10.0.0.1"]}), "write a CIDR"),
        (pool, "b", json!({"addresses": ["10.0.0.1-10.0.0.256"]}), "write a CIDR"),
        (pool, "b", json!({"addresses": ["10.0.0.1-fd00::1"]}), "write a CIDR"),
        (pool, "b", json!({"addresses": ["10.0.0.0/24"], "namespaces": []}), "at least 1"),
        (pool, "b", json!({"addresses": ["10.0.0.0/24"], "announce": "ARP"}), "Unsupported value"),
        (pool, "c", json!({"addresses": ["10.3.0.0/24"], "replies": "EntryNode"}), "accepted"),
        (pool, "b", json!({"addresses": ["10.0.0.0/24"], "intenral": true}), "unknown field"),
        (pool, "backwards", json!({"addresses": ["10.2.0.9-10.2.0.1"]}), "accepted"),
        (reservation, "10.0.0.7", shop(), "accepted"),
        (reservation, "fd00--7", shop(), "accepted"),
        (reservation, "fd00--0", shop(), "accepted"),
        (reservation, "fd00-0--7", shop(), "shortest form"),
        (reservation, "web", shop(), "name it by its address"),
        (reservation, "10.0.0.8", json!({}), "namespace: Required"),
        (
            group,
            "a",
            json!({"rules": [{"cidrs": ["10.0.0.0/8", "::/0"], "ports": [80, "8000-8099"]}]}),
            "accepted",
        ),
        (group, "b", json!({"rules": [{"cidrs": ["10.0.0.0"]}]}), "cidr"),
        (group, "b", json!({"rules": [{"cidrs": ["10.0.0.0/8"], "ports": []}]}), "at least 1"),
        (
            group,
            "b",
            json!({"rules": [{"cidrs": ["10.0.0.0/8"], "ports": ["http"]}]}),
            "should match",
        ),
    ] {
        let answer = submit(kind, name, spec.clone());
        assert!(answer.contains(expected), "{kind} {name} {spec}: {answer}");
    }
    every_field_is_kept_and_a_null_is_left_out(&plane);
    plane.apply(include_str!("../../../examples/security-group.yaml"));
    let stored = plane.get(&format!("{POOLS}/a")).unwrap();
    assert_eq!(stored["spec"].get("replies"), None, "it has no default");

    let _controller = plane.leader(&[]);
    let status = |pool: &str| plane.get(&format!("{POOLS}/{pool}")).unwrap()["status"].clone();
    wait_until("the pool's problem", || {
        status("backwards")["problem"].to_string().contains("the lower first")
    });
    wait_until("the reservations to count", || status("a") == json!({"used": 2, "free": 270}));
}

/// Part of the test above, since an API server takes long to start.
fn every_field_is_kept_and_a_null_is_left_out(plane: &Plane) {
    let round_trip = |kind: &str, name: &str, spec: &Value| {
        let object = json!({"apiVersion": "penstock.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let path = format!("/apis/penstock.dev/v1alpha1/{}s", kind.to_lowercase());
        plane.create(&path, object);
        plane.get(&format!("{path}/{name}")).unwrap()["spec"].take()
    };
    let of_ranges = json!({
        "addresses": ["10.4.0.0/24", "fd04::1-fd04::9"], "internal": true, "automatic": false,
        "namespaces": ["shop"], "aliases": ["ocid1.subnet"], "announce": "Layer2", "replies": "Direct",
    });
    let of_nodes = json!({
        "nodeAddresses": "ExternalIP", "reservedPorts": [22, "8000-8099"], "internal": false,
        "automatic": true, "announce": "Routed", "replies": "EntryNode",
    });
    let holder =
        json!({"name": "dns", "ports": ["53/UDP"], "keep": true, "internal": true, "asked": "p"});
    let reservation = json!({
        "namespace": "shop", "permanent": false, "pool": "p", "nodeAddresses": ["192.0.2.11"],
        "services": [holder],
    });
    let rule = json!({
        "description": "the office", "cidrs": ["10.0.0.0/8", "fd00::/8"],
        "protocols": ["TCP", "udp"], "ports": [1, 65535, "8000-8099"],
    });
    for (kind, name, spec) in [
        ("AddressPool", "ranges", of_ranges),
        ("AddressPool", "nodes", of_nodes),
        ("AddressReservation", "nodes.shop.dns", reservation),
        ("SecurityGroup", "office", json!({"aliases": ["ocid1.nsg"], "rules": [rule]})),
    ] {
        assert_eq!(round_trip(kind, name, &spec), spec, "{kind} {name}");
    }

    let nulls = json!({"nodeAddresses": "InternalIP", "namespaces": null, "automatic": null});
    assert_eq!(
        round_trip("AddressPool", "nulls", &nulls),
        json!({"nodeAddresses": "InternalIP", "internal": false, "automatic": true, "announce": "Auto"})
    );
    assert_eq!(
        round_trip("AddressReservation", "10.4.0.1", &json!({"namespace": "shop"})),
        json!({"namespace": "shop", "permanent": true})
    );
}
