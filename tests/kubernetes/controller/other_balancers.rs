//! Other balancers: those that came before, and those that are still there.

use std::time::{Duration, Instant};

use super::*;

fn overwrite(plane: &Plane, service: &str, address: &str) {
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
    plane.patch(&format!("{}/status?fieldManager=metallb", path(service)), status);
}

#[test]
fn a_live_service_moves_from_metallb_with_its_address() {
    let plane = Plane::start();
    let annotated = |port: u16| json!({"metallb.io/address-pool": "lan", "metallb.io/allow-shared-ip": "k", "metallb.io/ip-allocated-from-pool": "lan", "port": port});
    plane.add("early", json!({}));
    for (name, settings, address) in [
        ("a", annotated(80), "10.0.0.1"),
        ("b", annotated(81), "10.0.0.1"),
        ("c", json!({}), "10.0.1.7"),
    ] {
        plane.add(name, settings);
        overwrite(&plane, name, address);
    }
    let _controller = plane.leader(&[]);
    plane.expect("a", "10.0.0.1 NoPool");
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    ["a", "b"].iter().for_each(|name| drop(plane.expect(name, "10.0.0.1")));
    plane.expect("early", "10.0.0.2");
    assert_says(&plane.expect("c", "10.0.1.7 InheritedAddress"), "10.0.1.7 lies in no AddressPool");
    assert_eq!(plane.reserved(), ["10.0.0.1", "10.0.0.2"]);

    plane.add_pool("late", json!({"addresses": ["10.0.1.0/24"]}));
    plane.expect("c", "10.0.1.7");
    assert_eq!(plane.times_told("c", "RivalController"), 0);
}

#[test]
fn a_rival_for_the_status_is_named_and_not_fought() {
    let plane = Plane::start();
    let _controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    plane.add_and_expect("web", json!({}), "10.0.0.1");

    // The rival strikes back at once, three times: the pauses are 0, 2 and 4 seconds.
    let began = Instant::now();
    for _ in 0..3 {
        overwrite(&plane, "web", "10.0.0.9");
        plane.expect("web", "10.0.0.1");
    }
    assert!(began.elapsed() >= Duration::from_secs(6));
    assert_eq!(plane.times_told("web", "RivalController: metallb keeps changing"), 1);
    assert_eq!(plane.reserved(), ["10.0.0.1"]);
}
