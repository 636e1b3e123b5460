//! Services that are not ours, or no longer are. Nothing of ours may hold one up.

use super::*;

#[track_caller]
fn assert_untouched(service: &Value) {
    assert_eq!(service["status"], json!({"loadBalancer": {}}));
    assert_eq!(
        [&service["metadata"]["finalizers"], &service["metadata"]["annotations"]],
        [&Value::Null; 2]
    );
}

#[test]
fn other_classes_are_left_alone_and_so_is_no_class_if_that_is_turned_off() {
    let plane = Plane::start();
    let controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    plane.add("theirs", json!({"loadBalancerClass": "example.com/lb"}));
    plane.add("inner", json!({"type": "ClusterIP"}));
    plane.add_and_expect("ours", json!({"loadBalancerClass": "penstock.dev/lb"}), "10.0.0.1");
    plane.add_and_expect("plain", json!({}), "10.0.0.2");
    ["theirs", "inner"].iter().for_each(|name| assert_untouched(&plane.service(name)));
    assert_eq!(plane.events("theirs"), [""; 0]);

    // What another balancer has given out of the same range is not given again.
    plane.patch(
        &(path("theirs") + "/status"),
        json!({"status": {"loadBalancer": {"ingress": [{"ip": "10.0.0.3"}]}}}),
    );
    plane.patch(&path("theirs"), json!({"metadata": {"finalizers": [FINALIZER]}}));
    plane.delete(&path("theirs"));
    plane.add_and_expect("next", json!({}), "10.0.0.4");
    assert_eq!(plane.service("theirs")["metadata"]["finalizers"], json!([FINALIZER]));

    controller.stop();
    plane.edit("ours", json!({"type": "ClusterIP", "loadBalancerClass": null}));
    // As if the controller had stopped between the finalizer and the status.
    plane.patch(&(path("ours") + "/status"), json!({"status": {"conditions": null}}));
    let _controller = plane.leader(&["--default-class=false"]);
    wait_until("the finalizer to go", || plane.service("ours")["metadata"]["finalizers"].is_null());
    ["plain", "next", "ours"]
        .iter()
        .for_each(|name| assert_untouched(&plane.expect(name, "untouched")));
    assert_eq!(plane.reserved(), [""; 0]);
}

#[test]
fn the_finalizer_blocks_no_deletion_and_no_uninstall() {
    let plane = Plane::start();
    let controller = plane.leader(&[]);
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    for (number, name) in ["forced", "held", "stays", "orphan"].iter().enumerate() {
        plane.add_and_expect(name, json!({}), &format!("10.0.0.{}", number + 1));
    }
    plane.patch(
        &path("held"),
        json!({"metadata": {"finalizers": [FINALIZER, "example.com/other"]}}),
    );
    plane.delete(&path("held"));
    assert_eq!(
        plane.expect("held", "untouched")["metadata"]["finalizers"],
        json!(["example.com/other"])
    );

    controller.stop();
    plane.patch(&path("forced"), json!({"metadata": {"finalizers": null}}));
    plane.remove("forced");
    let gate = "podreadiness.loadbalancer.oraclecloud.com/0";
    let spec = json!({"containers": [{"name": "a", "image": "a"}], "readinessGates": [{"conditionType": gate}]});
    plane.create("/api/v1/namespaces/default/pods", json!({"metadata": {"name": "gated", "labels": {"penstock.dev/gated": "true"}}, "spec": spec}));
    let uninstall = plane
        .netns
        .command(binary())
        .args(["uninstall", "--kubeconfig"])
        .arg(plane.kubeconfig())
        .output()
        .unwrap();
    assert!(uninstall.status.success(), "{uninstall:?}");
    assert_untouched(&plane.service("stays"));
    let conditions =
        &plane.get("/api/v1/namespaces/default/pods/gated").unwrap()["status"]["conditions"];
    assert!(
        items(conditions)
            .any(|condition| condition["type"] == gate && condition["status"] == "True")
    );

    // Installed again, it gives the same addresses, and frees that of the Service that has vanished.
    let controller = plane.leader(&[]);
    plane.expect("stays", "10.0.0.3");
    plane.expect("orphan", "10.0.0.4");
    assert_eq!(plane.reserved(), ["10.0.0.3", "10.0.0.4"]);

    // Not even with its own kinds gone.
    controller.stop();
    plane.kubectl(&["delete", "crd", "--all"]);
    let controller = plane.leader(&[]);
    plane.remove("orphan");
    assert!(controller.log().contains("penstock crds | kubectl apply"));
    assert_eq!(state(&plane.service("stays")), "10.0.0.3");

    // The status is then the only record of an address, and is enough.
    controller.stop();
    plane.define_kinds();
    plane.add_pool("lan", json!({"addresses": ["10.0.0.1-10.0.0.9"]}));
    let _controller = plane.leader(&[]);
    wait_until("the reservation to be made again", || plane.reserved() == ["10.0.0.3"]);
}
