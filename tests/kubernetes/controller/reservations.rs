//! Addresses that outlive their Services, or come before them.

use super::*;

const KEEP: &str = "loadbalancer.openstack.org/keep-floatingip";
const NOTE: &str = "loadbalancer.openstack.org/load-balancer-address";

#[test]
fn a_kept_address_is_listed_reused_and_released_as_in_openstack() {
    let plane = Plane::start();
    let controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.3"]}));
    plane.add_and_expect("old", json!({KEEP: "true"}), "10.0.0.1");
    plane.remove("old");
    let table = plane.kubectl(&["get", "reservations", "--no-headers"]);
    assert_eq!(
        table.split_whitespace().take(3).collect::<Vec<_>>(),
        ["10.0.0.1", "default", "lan"]
    );

    plane.add_and_expect("any", json!({}), "10.0.0.2");
    assert_says(
        &plane.add_and_expect("other/thief", json!({IP: "10.0.0.1"}), "AddressTaken"),
        "belongs to namespace default",
    );
    plane.add_and_expect("other/sly", json!({NOTE: "10.0.0.1"}), "10.0.0.3");
    plane.add_and_expect(
        "new",
        json!({KEEP: "true", NOTE: "10.0.0.1", IP: "10.0.0.1"}),
        "10.0.0.1",
    );

    // The finalizer has the last edit count, even if no controller saw it in time.
    controller.stop();
    plane.edit("new", json!({KEEP: "false"}));
    plane.edit("any", json!({KEEP: "true"}));
    ["new", "any"].iter().for_each(|name| plane.delete(&path(name)));
    let _controller = plane.leader(&[]);
    plane.expect("other/thief", "10.0.0.1");
    plane.add_and_expect("late", json!({}), "PoolFull");
    plane.delete(&format!("{RESERVATIONS}/10.0.0.2"));
    plane.expect("late", "10.0.0.2");
}

#[test]
fn an_address_is_reserved_before_its_service_exists() {
    let plane = Plane::start();
    let _controller = plane.leader(&[]);
    // At the pool's first address, which any Service would otherwise get.
    plane.apply(include_str!("../../../examples/reservation.yaml").replace(".220", ".200"));
    plane.apply(include_str!("../../../examples/pool.yaml"));
    plane.create("/api/v1/namespaces", json!({"metadata": {"name": "shop"}}));
    plane.add_and_expect("shop/any", json!({}), "192.0.2.201");
    plane.add_and_expect("thief", json!({IP: "192.0.2.200"}), "AddressTaken");
    plane.add_and_expect("shop/web", json!({IP: "192.0.2.200"}), "192.0.2.200");
    plane.remove("shop/web");
    plane.remove("shop/any");
    assert_eq!(plane.reserved(), ["192.0.2.200"]);
    wait_until("the pool to count it", || {
        plane.get(&format!("{POOLS}/lan")).unwrap()["status"] == json!({"used": 1, "free": 276})
    });
}
