//! No request fails while pods are replaced: "Rolling deploys drop requests" (metallb/metallb#2074).

use std::slice;

use lab::{
    kubernetes::{Cluster, Namespace, Server},
    wait_until,
};
use nix::sys::signal::{Signal, kill};
use serde_json::json;

use super::clients::{names, reached, under_load};

under_both_policies!(
    #[ignore = "--full"]
    a_daemon_set_rolls_without_a_failed_request,
    a_deployment_rolls_without_a_failed_request,
    a_terminating_pod_keeps_its_flows_and_gets_no_more,
    a_lone_terminating_pod_serves_until_its_late_replacement_does,
);

/// Has a workload replace all its pods, under load, and waits until the old ones are gone.
pub fn roll(namespace: &Namespace, workload: &str) {
    let (cluster, old) = (namespace.cluster, namespace.ready_pods());
    let vips = namespace.wait_until_served("web", &old);
    let change =
        json!({"annotations": {"after": namespace.get(workload)["metadata"]["resourceVersion"]}});
    let answered = under_load(&cluster.lab.client, &vips, || {
        namespace.patch(workload, json!({"spec": {"template": {"metadata": change}}}));
        cluster.wait_for_rollout(&namespace.path(workload));
        wait_until("the old pods to go", || {
            cluster.list(&namespace.path("pods")).len() == old.len()
        });
    });
    let new = namespace.ready_pods();
    namespace.wait_until_served("web", &new);
    assert!(names(&old).is_disjoint(&names(&new)));
    assert!(!answered.is_disjoint(&names(&old)) && !answered.is_disjoint(&names(&new)));
}

/// "should not have connectivity disruption during rolling update", which allows 5% to fail. Here
/// a node's pod goes before its next one comes, so under `Local` the address has to move too.
fn a_daemon_set_rolls_without_a_failed_request(policy: &str) {
    let namespace = Cluster::shared().namespace();
    namespace.create_service("web", json!({}), json!({"externalTrafficPolicy": policy}));
    namespace.start_workload("daemonsets", &Server::anywhere(), json!({}));
    for _ in 0..2 {
        roll(&namespace, "daemonsets/web");
    }
}

fn a_deployment_rolls_without_a_failed_request(policy: &str) {
    let namespace = Cluster::shared().namespace();
    namespace.create_service("web", json!({}), json!({"externalTrafficPolicy": policy}));
    namespace.deploy(3, &Server::anywhere());
    roll(&namespace, "deployments/web");
}

fn a_terminating_pod_keeps_its_flows_and_gets_no_more(policy: &str) {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let [old] = namespace.run([Server::on(0)]);
    let spec = json!({"externalTrafficPolicy": policy});
    let vips = namespace.expose(slice::from_ref(&old), json!({}), spec);
    let held: Vec<_> = vips.iter().flat_map(|&vip| client.connect_many(vip, 10, |it| it)).collect();

    let new = namespace.run([1, 2].map(Server::on));
    cluster.delete(&namespace.path(&format!("pods/{}", old.name)));
    for vip in namespace.wait_until_served("web", &new) {
        assert_eq!(reached(client, vip), names(&new));
    }
    held.iter().for_each(|stream| stream.echo(10_000).unwrap());
}

fn a_lone_terminating_pod_serves_until_its_late_replacement_does(policy: &str) {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let [old] = namespace.run([Server::on(0)]);
    let spec = json!({"externalTrafficPolicy": policy});
    let vips = namespace.expose(slice::from_ref(&old), json!({}), spec);
    let path = namespace.path(&format!("pods/{}", old.name));

    let answered = under_load(client, &vips, || {
        cluster.delete(&path);
        let new = namespace.create_pod(&Server::on(1).flag("--delay=3600"));
        for agent in cluster.agents() {
            wait_until("the pod to drain", || agent.backend(vips[0], &old)["state"] == "draining");
        }
        namespace.wait_until_running(&new);
        assert_eq!(reached(client, vips[0]), names([&old]));
        kill(namespace.process_of(&new), Signal::SIGUSR1).unwrap();
        // It ends only when it has had no request for a while.
        wait_until("the old pod to go", || cluster.get(&path).is_none());
    });
    assert_eq!(answered.len(), 2);
}
