//! A pool of the nodes' own addresses, for machines that have none to spare.

use std::{collections::BTreeSet, net::TcpStream};

use lab::{
    kubernetes::{Cluster, Server, Shape},
    wait_until,
};
use serde_json::json;

use super::clients::{names, reached};

const SSH: u16 = 22;

/// The scenarios have a lone node too, and the next test has the rest.
#[test]
#[ignore = "--full"]
fn a_lone_node_serves_on_its_own_address() {
    check(1);
}

#[test]
#[ignore = "--full"]
fn each_of_several_nodes_does_even_without_a_pod() {
    check(3);
}

fn check(nodes: u8) {
    let cluster = Cluster::with_penstock(Shape { nodes, ..Shape::default() });
    let (namespace, lab) = (cluster.namespace(), &cluster.lab);
    let addresses: BTreeSet<_> = lab.nodes.iter().flat_map(|node| node.addresses).collect();
    let listeners: Vec<_> = lab.nodes.iter().map(|node| node.listen(SSH)).collect();
    let pods = namespace.run([Server::on(0), Server::on(usize::from(nodes / 2))]);

    namespace.pool("nodes", json!({"nodeAddresses": "InternalIP", "automatic": false}));
    namespace.create_service("web", json!({"penstock.dev/pool": "nodes"}), json!({}));
    wait_until("the status to list every node", || {
        BTreeSet::from_iter(namespace.addresses("web")) == addresses
    });
    namespace.wait_until_served("web", &pods);

    // It is also the proof that the kubelets and the agents are still in touch with the rest.
    let [inside] = namespace.run([Server::on(0).app("client")]);
    for (node, listener) in lab.nodes.iter().zip(&listeners) {
        for address in node.addresses {
            assert_eq!(reached(&lab.client, address), names(&pods));
            assert_eq!(reached(&inside, address), names(&pods));
            lab.client.udp(address).greet().unwrap();
            for host in &lab.nodes {
                host.connect(address)
                    .unwrap_or_else(|error| panic!("{} to {address}: {error}", host.name()));
            }

            let session = lab.client.enter(|| TcpStream::connect((address, SSH))).unwrap();
            assert_eq!(listener.accept().unwrap().1.port(), session.local_addr().unwrap().port());
            assert!(lab.client.can_ping(address));
        }
    }
}
