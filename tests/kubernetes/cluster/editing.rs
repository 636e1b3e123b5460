//! A Service's type and ports change while it is in use.

use std::net::SocketAddr;

use lab::{
    PORT, TARGET_PORT, items,
    kubernetes::{Cluster, Namespace, Server},
    wait_until,
};
use serde_json::{Value, json};

use super::clients::Protocol;

pub fn has_finalizer(namespace: &Namespace, service: &str) -> bool {
    items(&namespace.get(&format!("services/{service}"))["metadata"]["finalizers"])
        .any(|finalizer| finalizer == "service.kubernetes.io/load-balancer-cleanup")
}

/// "should be able to change the type and ports of a TCP service"
#[test]
fn a_tcp_service_changes_its_type_and_ports() {
    change_type_and_ports(Protocol::Tcp, 30010);
}

/// "should be able to change the type and ports of a UDP service"
#[test]
fn a_udp_service_changes_its_type_and_ports() {
    change_type_and_ports(Protocol::Udp, 30020);
}

fn change_type_and_ports(protocol: Protocol, node_port: u16) {
    let cluster = Cluster::shared();
    let (namespace, node) = (cluster.namespace(), cluster.lab.nodes[0].addresses[0]);
    let edit = |spec: Value| namespace.patch("services/web", json!({"spec": spec}));
    let scale = |to: u8| namespace.patch("deployments/web", json!({"spec": {"replicas": to}}));
    let ports = |port: u16, node_port: Option<u16>| json!([{"protocol": protocol.name(), "port": port, "targetPort": TARGET_PORT, "nodePort": node_port}]);
    let expect = |to: SocketAddr, open: bool| {
        wait_until(&format!("{to} to be {}", if open { "open" } else { "closed" }), || {
            protocol.ask(&cluster.lab.client, to).is_some() == open
        });
    };
    namespace.deploy(1, &Server::anywhere());
    namespace.create_service(
        "web",
        json!({}),
        json!({"type": "ClusterIP", "ports": ports(PORT, None)}),
    );

    edit(json!({"type": "NodePort", "ports": ports(PORT, Some(node_port))}));
    expect((node, node_port).into(), true);

    edit(json!({"type": "LoadBalancer"}));
    let vips = namespace.addresses("web");
    let expect_vips = |port, open| vips.iter().for_each(|&vip| expect((vip, port).into(), open));
    expect_vips(PORT, true);

    edit(json!({"ports": ports(PORT, Some(node_port + 1))}));
    expect((node, node_port + 1).into(), true);
    expect((node, node_port).into(), false);
    expect_vips(PORT, true);

    edit(json!({"ports": ports(PORT + 1, Some(node_port + 1))}));
    expect_vips(PORT + 1, true);
    expect_vips(PORT, false);

    scale(0);
    expect_vips(PORT + 1, false);
    scale(1);
    expect_vips(PORT + 1, true);
    assert_eq!(namespace.addresses("web"), vips);

    edit(json!({"type": "ClusterIP", "ports": ports(PORT + 1, None)}));
    expect_vips(PORT + 1, false);
    expect((node, node_port + 1).into(), false);
    assert_eq!(namespace.get("services/web")["status"]["loadBalancer"], json!({}));
}

/// "should handle load balancer cleanup finalizer for service"
#[test]
fn the_finalizer_follows_the_type_and_lets_the_service_go() {
    let namespace = Cluster::shared().namespace();
    namespace.create_service("web", json!({}), json!({}));
    for kind in ["LoadBalancer", "ClusterIP", "LoadBalancer"] {
        namespace.patch("services/web", json!({"spec": {"type": kind}}));
        wait_until(&format!("the finalizer to suit a {kind}"), || {
            has_finalizer(&namespace, "web") == (kind == "LoadBalancer")
        });
    }
    namespace.delete("services/web");
}

/// "should be able to create LoadBalancer Service without NodePort and change it"
#[test]
fn node_ports_are_not_needed_and_may_come_later() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let node_port = |service: Value| service["spec"]["ports"][0]["nodePort"].as_u64();
    let pods = namespace.run([Server::on(1)]);
    let vips = namespace.expose(&pods, json!({}), json!({"allocateLoadBalancerNodePorts": false}));
    assert_eq!(node_port(namespace.get("services/web")), None);
    let held: Vec<_> = vips.iter().map(|&vip| client.connect(vip).unwrap()).collect();

    let allocate = json!({"spec": {"allocateLoadBalancerNodePorts": true}});
    let port = node_port(namespace.patch("services/web", allocate)).unwrap() as u16;
    wait_until("the node port to work", || {
        Protocol::Tcp.ask(client, (cluster.lab.nodes[0].addresses[0], port)).is_some()
    });
    assert_eq!(namespace.addresses("web"), vips);
    for (stream, vip) in held.iter().zip(vips) {
        stream.echo(1000).unwrap();
        client.connect(vip).unwrap();
    }
}
