//! `externalTrafficPolicy: Local`.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpStream},
    slice,
};

use lab::{
    Pod,
    kubernetes::{Cluster, Namespace, Server},
    wait_until,
};
use serde_json::json;

use super::clients::{names, reached};

fn expose(namespace: &Namespace, pods: &[Pod]) -> Vec<IpAddr> {
    namespace.expose(pods, json!({}), json!({"externalTrafficPolicy": "Local"}))
}

fn health_port(namespace: &Namespace) -> u16 {
    namespace.get("services/web")["spec"]["healthCheckNodePort"].as_u64().unwrap() as u16
}

/// Whether each node passes kube-proxy's health check for a Service, if it answers at all.
fn health(cluster: &Cluster, port: u16) -> [Option<bool>; 3] {
    [0, 1, 2].map(|node| {
        let to = (cluster.lab.nodes[node].addresses[0], port);
        let mut stream = cluster.lab.client.enter(|| TcpStream::connect(to)).ok()?;
        let mut response = String::new();
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").ok()?;
        stream.read_to_string(&mut response).ok()?;
        Some(response.split(' ').nth(1)? == "200")
    })
}

/// "should work for type=LoadBalancer"
#[test]
fn the_pod_sees_the_client_and_the_health_port_goes_with_the_policy() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let pods = namespace.run([Server::on(1)]);
    let vips = expose(&namespace, &pods);
    let port = health_port(&namespace);
    vips.iter().for_each(|&vip| assert_eq!(reached(client, vip), names(&pods)));
    wait_until("the health port to open", || health(cluster, port)[1] == Some(true));

    namespace.patch("services/web", json!({"spec": {"externalTrafficPolicy": "Cluster"}}));
    wait_until("the health port to close", || health(cluster, port) == [None; 3]);
    // In a cloud, the client's address would now be lost.
    vips.iter().for_each(|&vip| assert_eq!(reached(client, vip), names(&pods)));
}

/// "should only target nodes with endpoints"
#[test]
fn the_address_follows_a_lone_pod_from_node_to_node() {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let vips = expose(&namespace, &[]);
    let port = health_port(&namespace);
    for node in 0..3 {
        let [pod] = namespace.run([Server::on(node)]);
        namespace.wait_until_served("web", slice::from_ref(&pod));
        for &vip in &vips {
            wait_until(&format!("{} to own {vip}", pod.node), || {
                cluster.agents().all(|agent| agent.owner(vip).as_ref() == Some(&pod.node))
            });
            assert_eq!(reached(&cluster.lab.client, vip), names([&pod]));
        }
        wait_until("that node alone to pass", || {
            health(cluster, port) == [0, 1, 2].map(|other| Some(other == node))
        });
        cluster.delete(&namespace.path(&format!("pods/{}", pod.name)));
    }
}

/// "should target all nodes with endpoints"
#[test]
fn pods_on_two_nodes_both_get_connections() {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let pods = namespace.run([0, 2].map(Server::on));
    for vip in expose(&namespace, &pods) {
        assert_eq!(reached(&cluster.lab.client, vip), names(&pods));
    }
}

/// "should work from pods"
#[test]
fn a_pod_is_seen_with_its_own_address_on_any_node() {
    let namespace = Cluster::shared().namespace();
    let [backend, near, far] =
        namespace.run([Server::on(0), Server::on(0).app("client"), Server::on(1).app("client")]);
    for vip in expose(&namespace, slice::from_ref(&backend)) {
        for client in [&near, &far] {
            assert_eq!(reached(client, vip), names([&backend]));
        }
    }
}
