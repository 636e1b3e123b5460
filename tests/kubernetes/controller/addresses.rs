//! Which address a Service gets.

use super::*;

const OS: &str = "loadbalancer.openstack.org";
const NLB: &str = "oci-network-load-balancer.oraclecloud.com";

#[test]
fn each_clouds_keys_pick_their_pool_and_internal_is_never_public() {
    let plane = Plane::start();
    plane.node("n1", "203.0.113.2");
    let _controller = plane.leader(&[]);
    let waiting = plane.add_and_expect("first", json!({}), "NoPool");
    assert_says(&waiting, "there is no public AddressPool; create one");
    plane.add_pool("public", json!({"addresses": ["203.0.113.0/24", "2001:db8:2::/64"]}));
    plane.expect("first", "203.0.113.1");

    let internal = [
        format!("{NLB}/internal"),
        "service.beta.kubernetes.io/oci-load-balancer-internal".into(),
        "service.beta.kubernetes.io/openstack-internal-load-balancer".into(),
    ];
    for (number, key) in internal.iter().enumerate() {
        let waiting = plane.add_and_expect(&format!("in{number}"), json!({key: "true"}), "NoPool");
        assert_says(&waiting, "there is no internal AddressPool");
    }
    plane.add_pool("inside", json!({"addresses": ["10.250.0.1-10.250.0.20"], "internal": true}));
    (0..3).for_each(|number| {
        drop(plane.expect(&format!("in{number}"), &format!("10.250.0.{}", number + 1)))
    });

    let aliases = ["ocid1.subnet.oc1..a", "internetFacing", "9b5f3a1c", "7d0c44e2"];
    plane.add_pool(
        "spare",
        json!({"addresses": ["198.51.100.64/28"], "automatic": false, "aliases": aliases}),
    );
    plane.add_pool("theirs", json!({"addresses": ["198.51.100.96/28"], "namespaces": ["other"]}));
    plane.wait_for_pool("theirs");
    let dual = |key: String, value: &str| json!({key: value, "ipFamilyPolicy": "RequireDualStack"});
    for (number, (settings, expected)) in [
        (json!({format!("{NLB}/subnet"): aliases[0]}), "198.51.100.64"),
        (
            json!({"service.beta.kubernetes.io/oci-load-balancer-subnet1": aliases[0]}),
            "198.51.100.65",
        ),
        (json!({format!("{OS}/class"): aliases[1]}), "198.51.100.66"),
        (json!({format!("{OS}/floating-network-id"): aliases[2]}), "198.51.100.67"),
        (json!({format!("{OS}/floating-subnet-id"): aliases[3]}), "198.51.100.68"),
        (json!({"metallb.universe.tf/address-pool": "spare"}), "198.51.100.69"),
        (json!({format!("{NLB}/subnet"): "ocid1.subnet.oc1..unknown"}), "203.0.113.3"),
        (json!({format!("{OS}/class"): "unknown"}), "NoPool"),
        (json!({"metallb.io/address-pool": "theirs"}), "NoPool"),
        (json!({IP: "198.51.100.79"}), "198.51.100.79"),
        (json!({IP: "10.250.0.10", &internal[2]: "true"}), "10.250.0.10"),
        (
            json!({format!("{NLB}/assigned-private-ipv4"): "10.250.0.11", &internal[0]: "true"}),
            "10.250.0.11",
        ),
        (
            dual("oci.oraclecloud.com/reserved-ips".into(), "203.0.113.50,2001:db8:2::50"),
            "203.0.113.50 2001:db8:2::50",
        ),
        (
            dual("metallb.io/loadBalancerIPs".into(), "2001:db8:2::51,203.0.113.51"),
            "203.0.113.51 2001:db8:2::51",
        ),
        (dual(format!("{NLB}/assigned-ipv6"), "2001:db8:2::52"), "203.0.113.4 2001:db8:2::52"),
        (json!({IP: "203.0.113.60", &internal[0]: "true"}), "AddressNotAllowed"),
        (json!({IP: "192.0.2.77"}), "AddressNotAllowed"),
        (json!({IP: "203.0.113.2"}), "AddressNotAllowed"),
        (json!({IP: "198.51.100.96"}), "AddressNotAllowed"),
        (json!({IP: "203.0.113.1"}), "AddressTaken"),
        (json!({IP: "not an address"}), "Refused"),
    ]
    .into_iter()
    .enumerate()
    {
        plane.add_and_expect(&format!("s{number}"), settings, expected);
    }

    plane.edit("first", json!({&internal[2]: "true"}));
    plane.expect("first", "10.250.0.4");
    plane.expect("s19", "203.0.113.1");
}

#[test]
fn sharers_have_one_address_and_a_clash_or_a_stranger_is_refused_by_name() {
    let plane = Plane::start();
    let _controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    let sharer = |port: u16, protocol: &str| json!({"metallb.io/allow-shared-ip": "dns", IP: "10.0.0.5", "ports": [{"port": port, "protocol": protocol}]});
    for (name, port, protocol) in [("tcp", 53, "TCP"), ("udp", 53, "UDP"), ("web", 443, "TCP")] {
        plane.add_and_expect(name, sharer(port, protocol), "10.0.0.5");
    }
    plane.remove("tcp");
    let undisturbed = [plane.service("udp"), plane.service("web")];
    assert_says(
        &plane.add_and_expect("again", sharer(443, "TCP"), "PortTaken"),
        "443/TCP of 10.0.0.5 belongs to Service default/web",
    );
    assert_says(
        &plane.add_and_expect("other/x", sharer(8443, "TCP"), "AddressTaken"),
        "belongs to Service default/udp",
    );
    assert_eq!([plane.service("udp"), plane.service("web")], undisturbed);

    let id = format!("{OS}/load-balancer-id");
    plane.add_and_expect("one", json!({&id: "2b224530", "port": 80}), "10.0.0.1");
    plane.add_and_expect("two", json!({&id: "2b224530", "port": 8080}), "10.0.0.1");
    plane.edit("two", json!({"port": 80}));
    let clashing = plane.expect("two", "10.0.0.1 PortTaken");
    assert_eq!(
        clashing["status"]["loadBalancer"]["ingress"][0]["ports"][0]["error"],
        "penstock.dev/PortTaken"
    );
    plane.remove("one");
    plane.expect("two", "10.0.0.1");
}

#[test]
fn prefer_takes_what_exists_require_waits_and_a_second_family_keeps_the_first() {
    let plane = Plane::start();
    let _controller = plane.leader(&[]);
    let (v4, v6) = (|n: u8| format!("10.0.{n}.0/24"), |n: u8| format!("fd00:{n}::/64"));
    plane.add_pool("four", json!({"addresses": [v4(1)]}));
    plane.add_pool("six", json!({"addresses": [v6(2)], "automatic": false}));
    plane.add_pool("both", json!({"addresses": [v4(3), v6(3)], "automatic": false}));
    for (name, range) in [("left", v4(4)), ("right", v6(4))] {
        plane.add_pool(
            name,
            json!({"addresses": [range], "automatic": false, "aliases": ["separate"]}),
        );
    }
    for (pool, expected) in [
        ("four", ["10.0.1.1", "10.0.1.2", "NoPool"]),
        ("six", ["NoPool", "fd00:2::1", "NoPool"]),
        ("both", ["10.0.3.1", "10.0.3.2 fd00:3::1", "10.0.3.3 fd00:3::2"]),
        ("separate", ["10.0.4.1", "10.0.4.2 fd00:4::1", "10.0.4.3 fd00:4::2"]),
    ] {
        for (policy, expected) in
            ["SingleStack", "PreferDualStack", "RequireDualStack"].into_iter().zip(expected)
        {
            let settings = json!({"penstock.dev/pool": pool, "ipFamilyPolicy": policy});
            plane.add_and_expect(&format!("{pool}-{policy}").to_lowercase(), settings, expected);
        }
    }
    assert_says(&plane.service("four-requiredualstack"), "has IPv6 addresses; add some");

    plane.patch(&format!("{POOLS}/four"), json!({"spec": {"addresses": [v4(1), v6(1)]}}));
    plane.expect("four-preferdualstack", "10.0.1.2 fd00:1::1");
    plane.expect("four-requiredualstack", "10.0.1.3 fd00:1::2");
    plane.edit("four-singlestack", json!({"ipFamilyPolicy": "PreferDualStack"}));
    plane.expect("four-singlestack", "10.0.1.1 fd00:1::3");
    let six_first = json!({"ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"]});
    plane.add_and_expect("six-first", six_first, "fd00:1::4 10.0.1.4");
}

#[test]
fn a_pool_of_nodes_follows_them_and_keeps_the_hosts_ports() {
    let plane = Plane::start();
    let _controller = plane.leader(&[]);
    plane.add_pool("nodes", json!({"nodeAddresses": "InternalIP"}));
    plane.add_and_expect("web", json!({}), "NoNodes");
    plane.node("n1", "192.0.2.11");
    plane.node("n2", "192.0.2.12");
    let web = plane.expect("web", "192.0.2.11 192.0.2.12");
    assert_eq!(web["status"]["loadBalancer"]["ingress"][1]["ipMode"], "Proxy");
    assert_says(&plane.add_and_expect("other/web", json!({}), "PortTaken"), "Service default/web");
    assert_says(
        &plane.add_and_expect("git", json!({"port": 22}), "PortTaken"),
        "22/TCP is the nodes' own",
    );

    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
    plane.patch("/api/v1/nodes/n1", json!({"spec": {"taints": [taint]}}));
    plane.expect("web", "192.0.2.12");
    plane.patch(
        &format!("{POOLS}/nodes"),
        json!({"spec": {"reservedPorts": [6443, "10000-20000"]}}),
    );
    plane.expect("git", "192.0.2.12");
}
