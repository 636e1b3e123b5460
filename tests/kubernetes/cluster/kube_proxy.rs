//! A VIP works from everywhere, beside each kind of kube-proxy and without one:
//! "Hairpin hangs one time in N" (cilium/cilium#17747), "kube-proxy captures the VIP"
//! (kubernetes/kubernetes#93456), "PROXY protocol breaks in-cluster clients"
//! (kubernetes/kubernetes#66607).

use std::{net::IpAddr, slice};

use lab::{
    Attach, Cni, Netns, PORT, Pod, items,
    kubernetes::{Cluster, KubeProxy, Namespace, Server, Shape},
    wait_until,
};
use serde_json::json;

use super::clients::Protocol;

#[test]
fn beside_iptables_with_bridged_pods() {
    check(Cluster::shared());
}

#[test]
#[ignore = "--full"]
fn beside_nftables_with_routed_pods() {
    let kube_proxy = Some(KubeProxy::Nftables);
    check(&Cluster::with_penstock(Shape {
        nodes: 2,
        cni: Cni::Routed,
        kube_proxy,
        attach: Attach::Tc,
        ..Shape::default()
    }));
}

/// The hairpin scenarios have no kube-proxy either, and two other tests install without one.
#[test]
#[ignore = "--full"]
fn alone_with_bridged_pods() {
    check(&Cluster::with_penstock(Shape { nodes: 2, kube_proxy: None, ..Shape::default() }));
}

fn check(cluster: &Cluster) {
    every_client_reaches_every_backend(&cluster.namespace());
    every_client_is_named_in_the_proxy_header(&cluster.namespace());
    cluster.assert_roles_suffice(&["agent", "controller"]);
}

/// Those that are not pods.
fn hosts(cluster: &Cluster) -> impl Iterator<Item = &Netns> {
    cluster.lab.nodes.iter().map(|node| &node.netns).chain([&cluster.lab.client])
}

fn assert_ip_mode(namespace: &Namespace, service: &str, mode: &str) {
    let service = namespace.get(&format!("services/{service}"));
    let ingress = items(&service["status"]["loadBalancer"]["ingress"]);
    assert_eq!(ingress.map(|entry| &entry["ipMode"]).collect::<Vec<_>>(), [mode; 2]);
}

/// Each of four pods is the only backend in turn, of one Service in each `ipMode`.
fn every_client_reaches_every_backend(namespace: &Namespace) {
    let cluster = namespace.cluster;
    let on_host = |node| Server::on(node).host_network(9092);
    let servers =
        [Server::on(0), Server::on(1), on_host(0), on_host(1), Server::on(0), Server::on(1)];
    let pods = namespace.run(servers.map(|server| server.app("idle")));
    let own_networks = pods.iter().filter(|pod| pod.netns.name != pod.node).map(|pod| &pod.netns);
    let clients: Vec<_> = own_networks.chain(hosts(cluster)).collect();
    let services = [("vip", "VIP"), ("proxy", "Proxy")];
    for (service, _) in services {
        let annotations = json!({"oci.oraclecloud.com/ingress-ip-mode": service});
        namespace.create_service(service, annotations, json!({"selector": {"app": "web"}}));
    }
    let label = |pod: &Pod, app: &str| {
        namespace
            .patch(&format!("pods/{}", pod.name), json!({"metadata": {"labels": {"app": app}}}))
    };

    for backend in &pods[..4] {
        label(backend, "web");
        for (service, mode) in services {
            let vips = namespace.wait_until_served(service, slice::from_ref(backend));
            assert_ip_mode(namespace, service, mode);
            let is_captured = mode == "VIP" && cluster.shape.kube_proxy.is_some();
            if is_captured {
                namespace.wait_for_kube_proxy(&vips);
                wait_for_kube_proxys_backend(namespace, service, backend);
            }
            for vip in vips {
                assert_eq!(cluster.lab.responders(vip).len(), 1, "nodes that answer for {vip}");
                for client in &clients {
                    let is_node = cluster.lab.nodes.iter().any(|node| node.name() == client.name);
                    // The two cases in which the backend's reply would never pass a hook.
                    let is_rewritten = [&backend.netns.name, &backend.node].contains(&&client.name);
                    let source = if is_rewritten { vip } else { client.address_like(vip) };
                    // kube-proxy gets at a node's own traffic first, and masquerades it.
                    check_cell(client, vip, backend, (!(is_node && is_captured)).then_some(source));
                }
            }
        }
        label(backend, "idle");
    }
}

/// Its rules for the cluster address change together with those for the VIP.
fn wait_for_kube_proxys_backend(namespace: &Namespace, service: &str, backend: &Pod) {
    let service = namespace.get(&format!("services/{service}"));
    for address in items(&service["spec"]["clusterIPs"]) {
        let address: IpAddr = address.as_str().unwrap().parse().unwrap();
        for node in &namespace.cluster.lab.nodes {
            // The backend before this one may have been listed beside it for a moment.
            let leads_there = |_| {
                Protocol::Tcp.ask(node, (address, PORT)).is_some_and(|it| it.pod == backend.name)
            };
            wait_until("kube-proxy to catch up", || (0..20).all(leads_there));
        }
    }
}

/// TCP, and connected and unconnected UDP. Their replies must come from the VIP.
fn check_cell(client: &Netns, vip: IpAddr, backend: &Pod, source: Option<IpAddr>) {
    let cell = format!("{} to {} by {vip}", client.address_like(vip), backend.address_like(vip));
    let stream = client.connect(vip).unwrap_or_else(|error| panic!("{cell}, TCP: {error}"));
    stream.echo(100_000).unwrap_or_else(|error| panic!("{cell}, bulk: {error}"));
    let datagrams = [client.udp(vip), client.udp(vip).connected()]
        .map(|flow| flow.greet().unwrap_or_else(|error| panic!("{cell}, UDP: {error}")));
    for greeting in datagrams.into_iter().chain([stream.greeting]) {
        assert_eq!(greeting.pod, backend.name, "{cell}");
        assert!(source.is_none_or(|source| source == greeting.saw.ip()), "{cell}: {greeting:?}");
    }
}

/// The backend hangs up on a client that kube-proxy has led round Penstock.
fn every_client_is_named_in_the_proxy_header(namespace: &Namespace) {
    let [backend, near, far] = namespace.run([
        Server::on(0).flag("--proxy-protocol"),
        Server::on(0).app("client"),
        Server::on(1).app("client"),
    ]);
    let annotations = json!({"loadbalancer.openstack.org/proxy-protocol": "true"});
    let vips = namespace.expose(slice::from_ref(&backend), annotations, json!({}));
    assert_ip_mode(namespace, "web", "Proxy");
    let check = || {
        for client in hosts(namespace.cluster).chain([&*backend, &near, &far]) {
            for &vip in &vips {
                let stream = client
                    .connect(vip)
                    .unwrap_or_else(|error| panic!("{client:?} to {vip}: {error}"));
                assert_eq!(stream.greeting.saw, stream.socket.local_addr().unwrap());
                stream.echo(100_000).unwrap();
            }
        }
    };
    check();

    // OpenStack needs this to keep kube-proxy away, so manifests have it.
    let hostname = json!({"loadbalancer.openstack.org/hostname": "web.example.com"});
    namespace.patch("services/web", json!({"metadata": {"annotations": hostname}}));
    wait_until("the status to show the name", || {
        let service = namespace.get("services/web");
        service["status"]["loadBalancer"]["ingress"][0]["hostname"] == "web.example.com"
    });
    check();
}
