//! OCI's pod readiness gates, through the real webhook.

use std::slice;

use lab::{
    items,
    kubernetes::{Cluster, Namespace, Server, Shape, holds},
    wait_until,
};
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::{
    clients::{names, reached},
    rolling::roll,
};

fn gates(pod: &Value) -> Vec<&str> {
    items(&pod["spec"]["readinessGates"])
        .map(|gate| gate["conditionType"].as_str().unwrap())
        .collect()
}

/// Whether a pod that was created now would get a gate.
fn injects(namespace: &Namespace) -> bool {
    let mut pod = Server::anywhere().template();
    pod["metadata"]["name"] = "trial".into();
    !gates(&namespace.cluster.create(&namespace.path("pods?dryRun=All"), pod)).is_empty()
}

pub fn gated_namespace(cluster: &Cluster) -> Namespace<'_> {
    let namespace = cluster.namespace();
    assert!(!injects(&namespace));
    let label = "loadbalancer.oci.oraclecloud.com/pod-readiness-gate-inject=enabled";
    cluster.kubectl(&["label", "namespace", &namespace.name, label]);
    wait_until("the API server to heed the label", || injects(&namespace));
    namespace
}

/// As in Oracle's example, the pods have no probe. These also take a while to listen, so without
/// the gate the old ones would go too soon.
#[test]
fn a_gate_holds_a_rollout_back_until_each_new_pod_serves() {
    let namespace = gated_namespace(Cluster::shared());
    namespace.create_service(
        "web",
        json!({"oci.oraclecloud.com/load-balancer-type": "nlb"}),
        json!({}),
    );
    namespace.deploy(2, &Server::anywhere().unprobed().flag("--delay=2"));
    roll(&namespace, "deployments/web");

    for pod in namespace.cluster.list(&namespace.path("pods")) {
        let [gate] = gates(&pod)[..] else { panic!("not one gate in {pod}") };
        let suffix = gate.strip_prefix("podreadiness.loadbalancer.oraclecloud.com/").unwrap();
        assert!(suffix.len() == 20 && suffix.chars().all(|digit| digit.is_ascii_hexdigit()));
        assert!(holds(&pod, gate));
    }
}

#[test]
fn a_pod_stays_gated_while_its_port_is_closed() {
    let cluster = Cluster::shared();
    let (namespace, client) = (gated_namespace(cluster), &cluster.lab.client);
    let vips = namespace.expose(&[], json!({}), json!({}));
    let deaf = namespace.create_pod(&Server::on(0).unprobed().flag("--delay=3600"));
    let deaf = namespace.pod_when(&deaf, "ContainersReady");
    wait_until("the gate to say why it is shut", || {
        let pod = namespace.get(&format!("pods/{}", deaf.name));
        items(&pod["status"]["conditions"]).any(|condition| {
            condition["type"] == gates(&pod)[0]
                && condition["message"].to_string().contains("refused")
        })
    });

    // That a later pod's gate opens shows that the controller has had its chance.
    let [sound] = namespace.run([Server::on(0).unprobed()]);
    assert!(!holds(&namespace.get(&format!("pods/{}", deaf.name)), "Ready"));
    namespace.wait_until_served("web", slice::from_ref(&sound));
    assert_eq!(reached(client, vips[0]), names([&sound]));

    kill(namespace.process_of(&deaf.name), Signal::SIGUSR1).unwrap();
    let both = [namespace.pod_when(&deaf.name, "Ready"), sound];
    namespace.wait_until_served("web", &both);
    assert_eq!(reached(client, vips[0]), names(&both));
}

#[test]
fn a_pod_behind_no_load_balancer_is_not_held_back() {
    let namespace = gated_namespace(Cluster::shared());
    let [pod] = namespace.run([Server::on(1).app("batch")]);
    assert_eq!(gates(&namespace.get(&format!("pods/{}", pod.name))).len(), 1);
}

#[test]
#[ignore = "--full"]
fn without_a_controller_pods_are_still_created_and_served() {
    let cluster = Cluster::with_penstock(Shape { nodes: 1, ..Shape::default() });
    let namespace = gated_namespace(&cluster);
    namespace.expose(&[], json!({}), json!({}));
    cluster.install(&["controller.replicas=0"]);
    let controllers = "/api/v1/pods?labelSelector=app.kubernetes.io/component=controller";
    wait_until("the controllers to go", || cluster.list(controllers).is_empty());

    let pods = namespace.run([Server::on(0)]);
    assert_eq!(gates(&namespace.get(&format!("pods/{}", pods[0].name))), [""; 0]);
    for vip in namespace.wait_until_served("web", &pods) {
        assert_eq!(reached(&cluster.lab.client, vip), names(&pods));
    }
}
