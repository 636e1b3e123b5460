//! What the author of one Service can do to the others, and to the nodes: nothing.

use super::*;

const TLS: &str = "service.beta.kubernetes.io/oci-load-balancer-ssl-ports";

#[test]
fn an_odd_service_holds_up_no_other() {
    let plane = Plane::start();
    let controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    plane.add_and_expect("other/odd", json!({}), "10.0.0.1");

    // Neither fits the API's own types in Rust.
    let deep = (0..200).fold(json!({}), |inner, _| json!({"f:a": inner}));
    let entry = json!({"manager": "odd", "operation": "Apply", "apiVersion": "v1", "time": "9999-12-31T23:59:59Z", "fieldsType": "FieldsV1", "fieldsV1": deep});
    let (code, stored) = plane
        .request("PATCH", &path("other/odd"), &json!({"metadata": {"managedFields": [entry]}}))
        .unwrap();
    assert!(code == 200 && stored.to_string().contains("9999-12-31"));
    plane.add_and_expect("by-watch", json!({}), "10.0.0.2");
    controller.stop();
    let _controller = plane.leader(&[]);
    plane.add_and_expect("by-list", json!({}), "10.0.0.3");

    let wordy =
        |count: u32| (0..count).map(|number| (format!("kube-vip.io/a{number}"), "x")).collect();
    plane.add_and_expect("other/wordy", wordy(500), "10.0.0.4");
    assert_eq!(plane.events("other/wordy").len(), 49);
    plane.add_and_expect("other/endless", wordy(10_000), "Refused");
}

#[test]
fn a_refused_edit_gains_a_service_nothing() {
    let plane = Plane::start();
    let controller = plane.leader(&[]);
    plane.node("n1", "192.0.2.11");
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    plane.add_pool("nodes", json!({"nodeAddresses": "InternalIP"}));

    plane.add_and_expect("public", json!({}), "10.0.0.1");
    plane.edit("public", json!({"penstock.dev/internal": "true", IP: "10.0.0.300"}));
    plane.expect("public", "Refused");
    assert_eq!(plane.reserved(), [""; 0]);

    // It is refused between its move and the status that would have said Proxy. Under VIP,
    // kube-proxy would now give it the nodes' SSH port.
    let before = plane.add_and_expect("sly", json!({}), "10.0.0.1");
    plane.edit("sly", json!({"penstock.dev/pool": "nodes"}));
    plane.expect("sly", "192.0.2.11");
    controller.stop();
    plane.patch(
        &(path("sly") + "/status?fieldManager=penstock"),
        json!({"status": before["status"]}),
    );
    plane.edit("sly", json!({TLS: "443", "port": 22}));
    let _controller = plane.leader(&[]);
    let ingress =
        &plane.expect("sly", "192.0.2.11 Refused")["status"]["loadBalancer"]["ingress"][0];
    assert_eq!(
        [&ingress["ipMode"], &ingress["ports"][0]["error"]],
        ["Proxy", "penstock.dev/PortTaken"]
    );
}
