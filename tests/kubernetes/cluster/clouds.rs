//! What OCI's and OpenStack's guides have their users do, where it takes a cluster to show it.

use std::{net::IpAddr, slice};

use lab::{
    PORT, TARGET_PORT,
    kubernetes::{Cluster, Server},
    wait_until,
};
use serde_json::json;

use super::clients::{Protocol, names, reached};

const OURS: &str = "/apis/penstock.dev/v1alpha1";

#[test]
fn the_clouds_manifests_work_as_they_are() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let pods = namespace.run([0, 2].map(Server::on));
    let manifests = concat!(env!("CARGO_MANIFEST_DIR"), "/kubernetes/cluster/manifests");
    cluster.kubectl(&["apply", "--namespace", &namespace.name, "--filename", manifests]);
    for service in ["network", "flexible", "octavia"] {
        let [vip] = namespace.wait_until_served(service, &pods)[..] else {
            panic!("not one address")
        };
        let row = cluster.kubectl(&[
            "get",
            "svc",
            service,
            "--no-headers",
            "--namespace",
            &namespace.name,
        ]);
        assert_eq!(row.split_whitespace().nth(3), Some(&*vip.to_string()));
        let held = client.connect_many(vip, 40, |stream| stream);
        assert!(held.iter().all(|stream| stream.greeting.saw.ip() == client.address_like(vip)));
        assert!(pods.iter().all(|pod| held.iter().any(|stream| stream.greeting.pod == pod.name)));
    }
}

/// The pool is off the nodes' subnet, so the router is told where it is.
#[test]
fn an_internal_balancer_gets_a_private_address_in_both_dialects() {
    let cluster = Cluster::shared();
    let (namespace, lab) = (cluster.namespace(), &cluster.lab);
    let subnet = "ocid1.subnet.oc1.phx.lab";
    namespace.pool(
        "private",
        json!({"addresses": ["10.250.0.0/28"], "internal": true, "aliases": [subnet]}),
    );
    lab.router.ip(&format!("route add 10.250.0.0/28 via {}", lab.nodes[2].addresses[0]));
    let [backend, inside] = namespace.run([Server::on(0), Server::on(1).app("client")]);

    let openstack = json!({"service.beta.kubernetes.io/openstack-internal-load-balancer": "true"});
    let oci = json!({
        "oci.oraclecloud.com/load-balancer-type": "nlb",
        "oci-network-load-balancer.oraclecloud.com/internal": "true",
        "oci-network-load-balancer.oraclecloud.com/subnet": subnet,
    });
    for (name, annotations, asked) in
        [("openstack", openstack, Some("10.250.0.10")), ("oci", oci, None)]
    {
        let spec = json!({"ipFamilyPolicy": "SingleStack", "selector": {"app": "web"}, "loadBalancerIP": asked});
        namespace.create_service(name, annotations, spec);
        let vip = namespace.wait_until_served(name, slice::from_ref(&backend))[0];
        assert!(vip.to_string().starts_with(asked.unwrap_or("10.250.0.")), "{name} has {vip}");
        for client in [&lab.client, &inside] {
            assert_eq!(reached(client, vip), names([&backend]));
        }
    }
}

#[test]
fn a_kept_floating_address_is_silent_until_a_new_service_asks_for_it() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let pods = namespace.run([Server::on(1)]);
    let mut annotations = json!({"loadbalancer.openstack.org/keep-floatingip": "true"});
    let mut spec = json!({"ipFamilyPolicy": "SingleStack", "selector": {"app": "web"}});
    let vip = namespace.expose(&pods, annotations.clone(), spec.clone())[0];
    namespace.delete("services/web");
    wait_until("the address to go silent", || Protocol::Tcp.ask(client, (vip, PORT)).is_none());

    namespace.create_service("unrelated", json!({}), spec.clone());
    assert_ne!(namespace.addresses("unrelated"), [vip]);

    annotations["loadbalancer.openstack.org/load-balancer-address"] = json!(vip);
    spec["loadBalancerIP"] = json!(vip);
    assert_eq!(namespace.expose(&pods, annotations, spec), [vip]);
    assert_eq!(reached(client, vip), names(&pods));
}

/// So its DNS record can be made first.
#[test]
fn an_address_that_was_reserved_beforehand_serves() {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let reserved = namespace.spare[0];
    cluster.create(
        &format!("{OURS}/addressreservations"),
        json!({
            "apiVersion": "penstock.dev/v1alpha1", "kind": "AddressReservation",
            "metadata": {"name": reserved}, "spec": {"namespace": namespace.name},
        }),
    );
    let pods = namespace.run([Server::on(2)]);
    let annotations = json!({"oci.oraclecloud.com/load-balancer-type": "nlb", "oci.oraclecloud.com/reserved-ips": reserved});
    assert_eq!(
        namespace.expose(&pods, annotations, json!({"ipFamilyPolicy": "SingleStack"})),
        [reserved]
    );
    assert_eq!(reached(&cluster.lab.client, reserved), names(&pods));
}

#[test]
fn two_services_share_an_address_and_one_outlives_the_other() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let [web, mail] = namespace.run([Server::on(0), Server::on(1).app("mail")]);
    let shared = json!({"loadbalancer.openstack.org/load-balancer-id": "one-for-both"});
    let vips = namespace.expose(slice::from_ref(&web), shared.clone(), json!({}));
    namespace.create_service(
        "mail",
        shared,
        json!({"ports": [{"port": 25, "targetPort": TARGET_PORT}]}),
    );
    assert_eq!(namespace.wait_until_served("mail", slice::from_ref(&mail)), vips);

    let open_mail = |&vip: &IpAddr| client.connect_from(0, (vip, 25).into()).unwrap();
    let held: Vec<_> = vips.iter().map(open_mail).collect();
    vips.iter().for_each(|&vip| assert_eq!(reached(client, vip), names([&web])));
    namespace.delete("services/web");
    for (stream, vip) in held.iter().zip(&vips) {
        wait_until("port 80 to close", || Protocol::Tcp.ask(client, (*vip, PORT)).is_none());
        stream.echo(1000).unwrap();
        assert_eq!(open_mail(vip).greeting.pod, mail.name);
    }
}

#[test]
fn a_network_security_group_is_found_by_its_ocid_and_followed() {
    let cluster = Cluster::shared();
    let (namespace, lab) = (cluster.namespace(), &cluster.lab);
    let (groups, ocid) =
        (format!("{OURS}/securitygroups"), "ocid1.networksecuritygroup.oc1.phx.lab");
    let admitting = |range: &str| json!({"aliases": [ocid], "rules": [{"cidrs": [range]}]});
    cluster.create(
        &groups,
        json!({
            "apiVersion": "penstock.dev/v1alpha1", "kind": "SecurityGroup",
            "metadata": {"name": "office"}, "spec": admitting("198.51.100.0/24"),
        }),
    );
    let pods = namespace.run([Server::on(0)]);
    let annotations = json!({"oci.oraclecloud.com/oci-network-security-groups": ocid});
    let vip = namespace.expose(&pods, annotations, json!({}))[0];
    // kube-proxy would let a node in, if it were given the address.
    let admitted = || {
        [&lab.client, &lab.neighbour, &lab.nodes[1]]
            .map(|client| Protocol::Tcp.ask(client, (vip, PORT)).is_some())
    };
    wait_until("the group to admit the client alone", || admitted() == [true, false, false]);

    cluster.patch(&format!("{groups}/office"), json!({"spec": admitting("192.0.2.50/32")}));
    wait_until("the group to admit the neighbour alone", || admitted() == [false, true, false]);
}

#[test]
fn a_node_label_selector_follows_the_nodes_labels() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let label = |node: &str, value: Option<&str>| {
        cluster.patch(
            &format!("/api/v1/nodes/{node}"),
            json!({"metadata": {"labels": {"lbset": value}}}),
        )
    };
    let pods = namespace.run([Server::on(0)]);
    let annotations = json!({"oci.oraclecloud.com/node-label-selector": "lbset=edge"});
    namespace.create_service("web", annotations, json!({}));
    for node in ["n2", "n3"] {
        label(node, Some("edge"));
        for vip in namespace.wait_until_served("web", &pods) {
            wait_until(&format!("{node} to own {vip}"), || {
                cluster.agents().all(|agent| agent.owner(vip).as_deref() == Some(node))
            });
            assert_eq!(reached(client, vip), names(&pods));
        }
        label(node, None);
    }
}
