//! What a Service shows, and what it is told.

use super::*;

const OS: &str = "loadbalancer.openstack.org";

#[test]
fn the_status_has_the_address_its_mode_and_the_ports_or_else_a_hostname() {
    let plane = Plane::start();
    let _controller = plane.leader(&["--metrics-addr=127.0.0.1:7682"]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    let ports = json!([{"name": "a", "port": 53, "protocol": "TCP"}, {"name": "b", "port": 53, "protocol": "UDP"}]);
    let service = plane.add_and_expect(
        "dns",
        json!({"ports": ports, "allocateLoadBalancerNodePorts": false}),
        "10.0.0.1",
    );
    let ports = json!([{"port": 53, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]);
    assert_eq!(
        service["status"]["loadBalancer"]["ingress"],
        json!([{"ip": "10.0.0.1", "ipMode": "VIP", "ports": ports}])
    );
    assert_eq!(service["metadata"]["finalizers"], json!([FINALIZER]));
    assert_eq!(condition(&service)["status"], "True");

    for (number, (key, value)) in [
        ("oci.oraclecloud.com/ingress-ip-mode", "proxy"),
        (&*format!("{OS}/proxy-protocol"), "true"),
        ("oci.oraclecloud.com/oci-network-security-groups", "ocid1.nsg"),
        ("service.beta.kubernetes.io/load-balancer-source-ranges", "10.0.0.0/8"),
    ]
    .into_iter()
    .enumerate()
    {
        let service = plane.add_and_expect(
            &format!("s{number}"),
            json!({key: value}),
            &format!("10.0.0.{}", number + 2),
        );
        assert_eq!(service["status"]["loadBalancer"]["ingress"][0]["ipMode"], "Proxy", "{key}");
    }

    plane.edit("dns", json!({format!("{OS}/hostname"): "dns.example.com"}));
    let service = plane.expect("dns", "dns.example.com");
    assert_eq!(
        service["status"]["loadBalancer"]["ingress"],
        json!([{"hostname": "dns.example.com", "ports": ports}])
    );
    assert_eq!(
        service["metadata"]["annotations"][format!("{OS}/load-balancer-address")],
        "10.0.0.1"
    );
    plane.edit(
        "dns",
        json!({format!("{OS}/hostname"): null, format!("{OS}/load-balancer-address"): "10.0.0.9"}),
    );
    assert_eq!(
        plane.expect("dns", "10.0.0.1")["metadata"]["annotations"]
            [format!("{OS}/load-balancer-address")],
        "10.0.0.1"
    );

    let lines = [
        "leader 1",
        r#"services{reason="Served"} 5"#,
        r#"pool_addresses{pool="lan",state="free"} 4"#,
    ];
    wait_until("the metrics to count them", || {
        let (_, metrics) = plane.netns.http("GET", "/metrics").unwrap();
        lines.iter().all(|line| metrics.contains(&format!("penstock_controller_{line}\n")))
    });
    assert_eq!(plane.netns.http("GET", "/readyz").unwrap().0, 200);
    let table = plane.kubectl(&["get", "addresspool", "lan", "--no-headers"]);
    assert_eq!(
        table.split_whitespace().skip(2).take(4).collect::<Vec<_>>(),
        ["false", "true", "5", "4"]
    );
}

#[test]
fn each_finding_is_told_once_whoever_leads_and_a_refusal_tears_nothing_down() {
    let plane = Plane::start();
    let controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    plane.wait_for_pool("lan");
    let [shape, method, tls] = ["shape", "health-check-retries", "ssl-ports"]
        .map(|name| format!("service.beta.kubernetes.io/oci-load-balancer-{name}"));
    assert_says(
        &plane.add_and_expect("web", json!({&shape: "flexible", &method: "2"}), "10.0.0.1"),
        &format!("Ignored: {shape}"),
    );
    assert_says(
        &plane.add_and_expect("tls", json!({&tls: "443"}), "Refused"),
        "terminating TLS is not implemented",
    );

    // A successor that finds all in order writes nothing to a Service.
    controller.stop();
    let before = plane.audit("controller").len();
    let controller = plane.leader(&[]);
    plane.catch_up();
    let writes = plane.audit("controller").split_off(before);
    let touches = |request: &&Value| {
        ["web", "tls"].iter().any(|name| {
            request["objectRef"]["name"].as_str().is_some_and(|object| object.starts_with(name))
        })
    };
    assert_eq!(writes.iter().find(touches), None);

    // And one that finds a change tells only that.
    controller.stop();
    plane.edit("web", json!({&tls: "443"}));
    let _controller = plane.leader(&[]);
    let refused = plane.expect("web", "10.0.0.1 Refused");
    assert_eq!(refused["status"]["loadBalancer"]["ingress"][0]["ipMode"], "VIP");
    plane.edit("web", json!({&tls: null}));
    plane.expect("web", "10.0.0.1");
    for (text, times) in [
        (format!("Ignored: {shape}"), 1),
        (format!("Honoured: {method}"), 1),
        (format!("SyncLoadBalancerFailed: refused {tls}"), 1),
        ("EnsuredLoadBalancer: served at 10.0.0.1".into(), 2),
    ] {
        assert_eq!(plane.times_told("web", &text), times, "{text}: {:#?}", plane.events("web"));
    }
    assert_eq!([plane.events("web").len(), plane.events("tls").len()], [5, 1]);
}
