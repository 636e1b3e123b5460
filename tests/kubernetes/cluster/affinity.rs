//! `sessionAffinity: ClientIP`.

use lab::{
    kubernetes::{Cluster, Server},
    wait_until,
};
use serde_json::json;

use super::clients::{names, reached};

under_both_policies!(
    a_client_keeps_its_pod,
    #[ignore = "--full"]
    affinity_can_be_switched_on_and_off
);

/// "should have session affinity work for LoadBalancer service"
fn a_client_keeps_its_pod(policy: &str) {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let pods = namespace.run([0, 1, 2].map(Server::on));
    let spec = json!({"externalTrafficPolicy": policy, "sessionAffinity": "ClientIP"});
    for vip in namespace.expose(&pods, json!({}), spec) {
        for client in [&cluster.lab.client, &cluster.lab.neighbour] {
            assert_eq!(reached(client, vip).len(), 1, "pods that {} reached", client.name);
        }
    }
}

/// "should be able to switch session affinity for LoadBalancer service"
fn affinity_can_be_switched_on_and_off(policy: &str) {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let pods = namespace.run([0, 1, 2].map(Server::on));
    let vips = namespace.expose(&pods, json!({}), json!({"externalTrafficPolicy": policy}));
    vips.iter().for_each(|&vip| assert_eq!(reached(client, vip), names(&pods)));
    let held = client.connect(vips[0]).unwrap();

    for (affinity, count) in [("ClientIP", 1), ("None", pods.len())] {
        namespace.patch("services/web", json!({"spec": {"sessionAffinity": affinity}}));
        wait_until(&format!("affinity {affinity} to hold"), || {
            vips.iter().all(|&vip| reached(client, vip).len() == count)
        });
        held.echo(1000).unwrap();
    }
}
