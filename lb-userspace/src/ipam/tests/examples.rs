use super::*;

const POOL: &str = "penstock.dev/pool";
const SHARE: &str = "metallb.io/allow-shared-ip";
const KEEP: &str = "loadbalancer.openstack.org/keep-floatingip";
const INTERNAL: &str = "oci-network-load-balancer.oraclecloud.com/internal";
const SUBNET: &str = "oci-network-load-balancer.oraclecloud.com/subnet";
const IP: &str = "loadBalancerIP";

fn lan() -> World {
    World::with_pools([("lan", json!({"addresses": ["10.0.0.1-10.0.0.3"]}))])
}

fn dual(policy: &str) -> Value {
    json!({"ipFamilies": ["IPv4", "IPv6"], "ipFamilyPolicy": policy})
}

#[test]
fn a_freed_address_goes_to_the_oldest_waiter() {
    let mut world = lan();
    let states = ["a", "b", "c", "z", "d"].map(|name| world.apply(name, json!({})));
    assert_eq!(states, ["10.0.0.1", "10.0.0.2", "10.0.0.3", "PoolFull", "PoolFull"]);
    world.delete("b");
    assert_eq!([world.state("z"), world.state("d")], ["10.0.0.2", "PoolFull"]);
}

#[test]
fn what_is_asked_for_is_not_given_to_one_that_takes_anything() {
    let mut world = lan();
    world.put("any", json!({}));
    world.put("picky", json!({IP: "10.0.0.1"}));
    assert_eq!([world.state("any"), world.state("picky")], ["10.0.0.2", "10.0.0.1"]);
}

#[test]
fn no_edit_of_the_pools_moves_a_service() {
    let mut world = lan();
    assert_eq!(world.apply("a", json!({SUBNET: "ocid1.x"})), "10.0.0.1");
    world.pool("new", json!({"addresses": ["10.1.0.0/24"], "aliases": ["ocid1.x"]}));
    for spec in [
        json!({"addresses": ["10.0.0.1/32"], "internal": true}),
        json!({"addresses": ["10.0.0.1/32"], "namespaces": ["other"]}),
        json!({"addresses": ["10.0.0.9/32"]}),
    ] {
        world.pool("lan", spec);
        assert_eq!(world.state("a"), "10.0.0.1");
    }
    assert!(world.assignment("a").warnings[0].contains("10.0.0.1 lies in no AddressPool"));
    assert_eq!(world.apply("b", json!({SUBNET: "ocid1.x"})), "10.1.0.1");
}

#[test]
fn a_service_keeps_its_address_until_it_has_the_one_that_it_now_asks_for() {
    let mut world = lan();
    assert_eq!(["a", "b"].map(|name| world.apply(name, json!({}))), ["10.0.0.1", "10.0.0.2"]);
    assert_eq!(world.apply("a", json!({IP: "10.0.0.2"})), "10.0.0.1 AddressTaken");
    assert_eq!(world.apply("a", json!({POOL: "later"})), "10.0.0.1 NoPool");
    world.pool("later", json!({"addresses": ["10.1.0.1/32"], "automatic": false}));
    assert_eq!(world.state("a"), "10.1.0.1");
    assert_eq!(world.apply("a", json!({})), "10.1.0.1");
    assert_eq!(world.reserved(), ["10.0.0.2", "10.1.0.1"]);
}

#[test]
fn an_internal_service_never_has_a_public_address() {
    let mut world = lan();
    assert_eq!(world.apply("a", json!({})), "10.0.0.1");
    assert_eq!(world.apply("a", json!({INTERNAL: "true"})), "NoPool");
    assert_eq!(world.apply("b", json!({INTERNAL: "true", IP: "10.0.0.2"})), "AddressNotAllowed");
    assert_eq!(world.apply("c", json!({INTERNAL: "true", POOL: "lan"})), "NoPool");
    world.pool("inside", json!({"addresses": ["10.0.0.3-10.0.0.4"], "internal": true}));
    assert_eq!(world.state("a"), "10.0.0.4", "the other lies in a public pool too");
    assert_eq!(world.apply("a", json!({})), "10.0.0.1");

    // Nor does a mistake elsewhere in the same edit leave it one.
    assert_eq!(world.apply("a", json!({INTERNAL: "true", "penstock.dev/method": "?"})), "");
}

#[test]
fn pools_keep_to_their_namespaces_and_the_nodes_to_their_addresses() {
    let mut world = World::with_pools([
        ("all", json!({"addresses": ["10.0.0.0/24", "fd00::/16"]})),
        ("shop", json!({"addresses": ["10.0.0.2/31", "fd00::/32"], "namespaces": ["shop"]})),
    ]);
    world.node("n1", "10.0.0.1", json!({}));
    assert_eq!(world.apply("a", dual("RequireDualStack")), "10.0.0.4 fd00:1::");
    for address in ["10.0.0.1", "10.0.0.2", "10.9.9.9", "fd00:2::1"] {
        assert_eq!(world.apply("b", json!({IP: address})), "AddressNotAllowed", "{address}");
    }
    assert_eq!(world.apply("b", json!({POOL: "shop"})), "NoPool");
    assert_eq!(world.apply("shop/c", json!({POOL: "shop"})), "10.0.0.2");
    let usage = Usage::of(&world.rules().pools[0], &world.allocation.reservations, &world.rules());
    assert_eq!(usage, Usage { used: 3, free: Some(1 << 53) });
}

#[test]
fn no_address_is_given_that_no_host_can_have() {
    let mut world = World::with_pools([("any", json!({"addresses": ["0.0.0.0/0", "fe80::/9"]}))]);
    assert_eq!(world.apply("a", dual("RequireDualStack")), "1.0.0.0 fec0::");
}

#[test]
fn free_counts_each_address_once() {
    let mut world = World::with_pools([(
        "lan",
        json!({"addresses": ["10.0.0.0/24", "10.0.0.250-10.0.1.3", "10.0.0.8/30"]}),
    )]);
    world.node("n1", "10.0.0.1", json!({}));
    assert_eq!(world.apply("a", json!({})), "10.0.0.2");
    let usage = Usage::of(&world.rules().pools[0], &world.allocation.reservations, &world.rules());
    assert_eq!(usage, Usage { used: 1, free: Some(256) });
}

#[test]
fn sharers_need_one_key_one_namespace_and_different_ports() {
    let mut world = lan();
    assert_eq!(world.apply("a", json!({SHARE: "k"})), "10.0.0.1");
    assert_eq!(world.apply("b", json!({SHARE: "k", "port": 81})), "10.0.0.1");
    assert_eq!(world.apply("c", json!({SHARE: "k", "port": 81})), "PortTaken");
    assert!(world.message("c").contains("81/TCP of 10.0.0.1 belongs to Service default/b"));
    assert_eq!(world.apply("d", json!({IP: "10.0.0.1", "port": 82})), "AddressTaken");
    assert_eq!(world.apply("x/e", json!({IP: "10.0.0.1", SHARE: "k", "port": 82})), "AddressTaken");
    assert_eq!(world.apply("x/e", json!({SHARE: "k", "port": 82})), "10.0.0.2");

    world.delete("c");
    assert_eq!(world.apply("a", json!({SHARE: "k", "port": 81})), "10.0.0.1 PortTaken");
    assert_eq!(world.state("b"), "10.0.0.1");
    assert_eq!(world.apply("b", json!({SHARE: "k", "port": 80})), "10.0.0.1");
    assert_eq!(world.state("a"), "10.0.0.1");
}

#[test]
fn a_kept_address_waits_for_its_namespace_to_ask() {
    let mut world = lan();
    world.apply("a", json!({KEEP: "true"}));
    world.delete("a");
    assert_eq!(world.apply("a", json!({})), "10.0.0.2");
    assert_eq!(world.apply("x/b", json!({IP: "10.0.0.1"})), "AddressTaken");
    assert_eq!(world.apply("c", json!({IP: "10.0.0.1", KEEP: "false"})), "10.0.0.1");
    world.delete("c");
    assert_eq!(world.state("x/b"), "10.0.0.1");
}

#[test]
fn a_sharers_wish_to_keep_outlives_the_other_sharers() {
    let mut world = lan();
    world.apply("a", json!({SHARE: "k", KEEP: "true"}));
    world.apply("b", json!({SHARE: "k", "port": 81}));
    ["a", "b"].iter().for_each(|name| world.delete(name));
    assert_eq!(world.reserved(), ["10.0.0.1"]);
}

#[test]
fn a_move_that_was_cut_short_is_finished() {
    for settings in [json!({IP: "10.1.0.1"}), json!({POOL: "far"})] {
        let mut world = lan();
        world.pool("far", json!({"addresses": ["10.1.0.1/32"], "automatic": false}));
        world.apply("a", json!({}));
        let old = world.allocation.reservations.clone();
        world.apply("a", settings);
        let new = world.allocation.reservations.clone();

        world.allocation.reservations.extend(old);
        world.services[0].in_status = vec![[10, 0, 0, 1].into()];
        world.pass();
        assert_eq!(world.allocation.reservations, new);
    }
}

#[test]
fn of_two_addresses_from_two_leaders_it_keeps_the_one_that_is_about_to_be_shown() {
    let mut world = lan();
    world.apply("a", json!({}));
    let spec = world.allocation.reservations.values().next().unwrap().clone();
    world.allocation.reservations.insert(Subject::Address([10, 0, 0, 2].into()), spec);
    world
        .put("a", json!({"loadbalancer.openstack.org/load-balancer-address": "10.0.0.2"}))
        .in_status
        .clear();
    assert_eq!(world.state("a"), "10.0.0.2");
}

#[test]
fn a_permanent_reservation_ends_only_by_an_outright_no() {
    let mut world = lan();
    let spec = ReservationSpec {
        namespace: "default".into(),
        permanent: true,
        ..ReservationSpec::default()
    };
    world.allocation.reservations.insert(Subject::Address([10, 0, 0, 1].into()), spec);
    for (settings, left) in
        [(json!({IP: "10.0.0.1"}), 1), (json!({IP: "10.0.0.1", KEEP: "false"}), 0)]
    {
        assert_eq!(world.apply("a", settings), "10.0.0.1");
        world.delete("a");
        assert_eq!(world.reserved().len(), left);
    }
}

#[test]
fn prefer_takes_the_families_that_there_are_and_require_waits() {
    let mut world = lan();
    assert_eq!(world.apply("prefer", dual("PreferDualStack")), "10.0.0.1");
    assert_eq!(world.apply("require", dual("RequireDualStack")), "NoPool");
    assert_eq!(world.apply("single", json!({})), "10.0.0.2");
    assert_eq!(world.apply("single", dual("RequireDualStack")), "10.0.0.2 NoPool");
    world.pool("six", json!({"addresses": ["fd00::/64"]}));
    assert_eq!(world.state("prefer"), "10.0.0.1 fd00::1");
    assert_eq!(world.state("single"), "10.0.0.2 fd00::2");
    assert_eq!(world.state("require"), "10.0.0.3 fd00::3");
    assert_eq!(world.apply("single", json!({})), "10.0.0.2");
}

#[test]
fn an_inherited_address_is_kept_or_waited_for() {
    let mut world = lan();
    for (name, address, port) in [
        ("a", [10, 0, 0, 1], 1),
        ("b", [10, 0, 0, 1], 2),
        ("c", [10, 1, 0, 1], 3),
        ("d", [10, 2, 0, 1], 4),
    ] {
        let entry =
            world.put(name, json!({SHARE: if port < 3 { "k" } else { name }, "port": port}));
        (entry.in_status, entry.is_inherited) = (vec![address.into()], true);
    }
    assert_eq!(world.apply("new", json!({})), "10.0.0.2");
    assert_eq!(
        ["a", "b", "c"].map(|name| world.state(name)),
        ["10.0.0.1", "10.0.0.1", "InheritedAddress"]
    );
    world.pool("late", json!({"addresses": ["10.1.0.0/24"], "automatic": false}));
    assert_eq!(world.state("c"), "10.1.0.1");
    assert_eq!(world.apply("d", json!({POOL: "lan"})), "10.0.0.3");
}

#[test]
fn services_on_the_nodes_have_a_port_each_and_never_the_hosts() {
    let mut world = World::with_pools([("nodes", json!({"nodeAddresses": "InternalIP"}))]);
    assert_eq!(world.apply("a", json!({})), "NoNodes");
    world.node("n1", "10.0.0.1", json!({"edge": "yes"}));
    world.node("n2", "10.0.0.2", json!({}));
    world.node(
        "n3",
        "10.0.0.3",
        json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""}),
    );
    assert_eq!(world.state("a"), "10.0.0.1 10.0.0.2");
    assert_eq!(world.apply("x/b", json!({})), "PortTaken");
    assert_eq!(world.apply("x/b", json!({"port": 22})), "PortTaken");
    assert_eq!(
        world.apply("x/b", json!({"port": 443, "penstock.dev/node-selector": "edge"})),
        "10.0.0.1"
    );
    assert_eq!(world.apply("c", json!({"port": 81, IP: "10.0.0.1"})), "AddressNotAllowed");

    assert_eq!(world.apply("a", json!({"port": 22})), "10.0.0.1 10.0.0.2 PortTaken");
    world.others.remove("nodes");
    assert_eq!(world.assignment("a").grant.ports, Some([].into()));
    world.pool("lan", json!({"addresses": ["10.1.0.1/32"]}));
    assert_eq!(world.apply("a", json!({POOL: "lan"})), "10.1.0.1");
    assert_eq!(world.reserved(), ["10.1.0.1", "nodes.x.b"]);
}
