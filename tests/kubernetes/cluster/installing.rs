//! Installing, upgrading and uninstalling, with Helm and without.

use std::{collections::BTreeSet, fs};

use lab::{
    Attach, Cni, Node, PORT, items,
    kubernetes::{Cluster, DEPLOY, Namespace, POOLS, Server, Shape, holds},
    wait_until,
};
use serde_json::{Value, json};

use super::{
    clients::{Protocol, names, reached, under_load},
    editing::has_finalizer,
    gates::gated_namespace,
};

/// The objects of some kinds that the chart has made, wherever they are.
fn ours(cluster: &Cluster, kinds: &str) -> Vec<Value> {
    let selector = "--selector=app.kubernetes.io/name=penstock";
    let list = cluster.kubectl(&["get", kinds, selector, "--all-namespaces", "--output=json"]);
    items(&serde_json::from_str::<Value>(&list).unwrap()["items"]).cloned().collect()
}

#[test]
fn an_upgrade_breaks_no_connection_and_keeps_the_key() {
    let cluster = Cluster::with_penstock(Shape { nodes: 2, ..Shape::default() });
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let field = |kinds, pointer| -> Vec<_> {
        ours(&cluster, kinds)
            .iter()
            .map(|object| object.pointer(pointer).unwrap().clone())
            .collect()
    };
    let secrets = || {
        [
            field("secrets", "/data"),
            field("mutatingwebhookconfigurations", "/webhooks/0/clientConfig/caBundle"),
        ]
    };
    let pods = namespace.run([0, 1, 1].map(Server::on));
    let vips = namespace.expose(&pods, json!({}), json!({}));
    let held: Vec<_> = (vips.iter().flat_map(|&vip| [(client, vip), (&pods[0], vip)]))
        .flat_map(|(client, vip)| client.connect_many(vip, 20, |stream| stream))
        .collect();
    let (secrets_before, pods_before) = (secrets(), field("pods", "/metadata/uid"));

    under_load(client, &vips, || {
        cluster.install(&[
            "agent.podAnnotations.release=next",
            "controller.podAnnotations.release=next",
        ]);
    });
    wait_until("all of Penstock's pods to be new", || {
        field("pods", "/metadata/uid").iter().all(|pod| !pods_before.contains(pod))
    });
    held.iter().for_each(|stream| stream.echo(10_000).unwrap());
    assert!(secrets() == secrets_before, "the key or the webhook's certificate has changed");
    assert_eq!(namespace.addresses("web"), vips);

    namespace.create_service("later", json!({}), json!({"selector": {"app": "web"}}));
    assert_eq!(reached(client, namespace.wait_until_served("later", &pods)[0]), names(&pods));
    cluster.assert_roles_suffice(&["agent", "controller"]);
}

#[test]
#[ignore = "--full"]
fn helm_uninstall_leaves_no_trace_and_a_reinstall_finds_the_addresses() {
    // kube-proxy's rules and a bridge's counters would change with or without Penstock.
    let cluster =
        Cluster::start(Shape { nodes: 2, cni: Cni::Routed, kube_proxy: None, ..Shape::default() });
    let before: Vec<_> = cluster.lab.nodes.iter().map(snapshot).collect();
    cluster.install(&[]);
    let namespace = cluster.namespace();
    // So that the next is not the address that a fresh start would give.
    namespace.create_service("first", json!({}), json!({}));
    namespace.addresses("first");
    let pods = namespace.run([Server::on(0), Server::on(1).host_network(9093)]);
    let annotations = json!({"penstock.dev/preserve-source": "false"});
    let vips = namespace.expose(&pods, annotations, json!({}));
    namespace.delete("services/first");
    cluster.lab.client.connect_many(vips[0], 20, drop);
    cluster
        .lab
        .nodes
        .iter()
        .zip(&before)
        .for_each(|(node, before)| assert_ne!(&snapshot(node), before));

    cluster.helm(&["uninstall", "penstock"]);
    assert_uninstalled(&namespace);
    assert_eq!(Protocol::Tcp.ask(&cluster.lab.client, (vips[0], PORT)), None);
    namespace.delete(&format!("pods/{}", pods[0].name));
    for (node, before) in cluster.lab.nodes.iter().zip(&before) {
        let after = snapshot(node);
        let differences: Vec<_> = after.symmetric_difference(before).collect();
        assert!(differences.is_empty(), "on {}: {differences:#?}", node.name());
    }

    cluster.install(&[]);
    assert_eq!(namespace.wait_until_served("web", &pods[1..]), vips);
    cluster.lab.client.connect(vips[0]).unwrap();
}

#[test]
#[ignore = "--full"]
fn a_dead_node_does_not_block_the_uninstall() {
    let cluster = Cluster::start(Shape { nodes: 1, ..Shape::default() });
    cluster.install(&["uninstall.timeout=10s"]);
    let namespace = cluster.namespace();
    namespace.expose(&[], json!({}), json!({}));
    // It is given an agent and a cleaner, and has no kubelet to run them.
    let dead = json!({"metadata": {"name": "dead", "labels": {"kubernetes.io/os": "linux"}}});
    cluster.create("/api/v1/nodes", dead);

    cluster.helm(&["uninstall", "penstock"]);
    assert!(!has_finalizer(&namespace, "web"));
    assert!(!cluster.lab.nodes[0].agent.path("state").exists());
}

#[test]
#[ignore = "--full"]
fn the_plain_manifests_install_and_uninstall_too() {
    let cluster = Cluster::start(Shape {
        nodes: 2,
        attach: Attach::Tc,
        system: "kube-system",
        ..Shape::default()
    });
    let kubectl = |line: &str| {
        let mut command = cluster.client("kubectl");
        assert!(
            command.current_dir(DEPLOY).args(line.split(' ')).output().unwrap().status.success(),
            "{line}"
        );
    };
    kubectl("apply -f penstock.yaml");
    cluster.wait_for_penstock();
    let namespace = gated_namespace(&cluster);
    let pods = namespace.run([0, 1].map(Server::on));
    for vip in namespace.expose(&pods, json!({}), json!({})) {
        assert_eq!(reached(&cluster.lab.client, vip), names(&pods));
    }

    // It never listens, so only the uninstall can open its gate.
    let gated = namespace.create_pod(&Server::on(0).unprobed().flag("--delay=3600"));
    namespace.pod_when(&gated, "ContainersReady");
    assert!(!holds(&namespace.get(&format!("pods/{gated}")), "Ready"));

    cluster.assert_roles_suffice(&["agent", "controller"]);

    let instructions = fs::read_to_string(format!("{DEPLOY}/uninstall.yaml")).unwrap();
    instructions.lines().filter_map(|line| line.strip_prefix("#   kubectl ")).for_each(kubectl);
    assert_uninstalled(&namespace);
    namespace.pod_when(&gated, "Ready");
}

fn assert_uninstalled(namespace: &Namespace) {
    let cluster = namespace.cluster;
    assert!(!has_finalizer(namespace, "web"));
    assert_eq!(namespace.get("services/web")["status"]["loadBalancer"], json!({}));
    for agent in cluster.agents() {
        assert!(!agent.path("state").exists() && !agent.path("bpf/penstock").exists());
    }
    let kinds = "all,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,mutatingwebhookconfigurations";
    wait_until("Penstock's objects to go", || ours(cluster, kinds).is_empty());
    let lease =
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/penstock", cluster.shape.system);
    assert_eq!(cluster.get(&lease), None);
    assert_eq!(cluster.list(POOLS).len(), 1);
    // The others lose their roles a moment before they end.
    cluster.assert_roles_suffice(&["uninstall"]);
}

/// A line for each thing that an agent might change.
fn snapshot(node: &Node) -> BTreeSet<String> {
    let commands = [
        "ip -details link",
        "ip address",
        "ip route show table all",
        "ip rule",
        "ip -6 rule",
        "ip neighbour show nud permanent",
        "ip maddress",
        "tc qdisc",
        "nft --stateless list ruleset",
        "sysctl net.ipv4.conf net.ipv6.conf",
    ];
    commands.map(|command| node.run(command)).concat().lines().map(String::from).collect()
}
