//! `loadBalancerSourceRanges`, seen from outside, from pods and from a node.

use lab::{
    PORT,
    kubernetes::{Cluster, Server},
    wait_until,
};
use serde_json::json;

use super::clients::Protocol;

/// "should only allow access from service loadbalancer source ranges"
#[test]
fn only_the_listed_clients_get_in_as_the_list_is_edited() {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let [backend, friend, stranger] =
        namespace.run([Server::on(0), Server::on(1).app("client"), Server::on(1).app("client")]);
    let vips = namespace.expose(&[backend], json!({}), json!({}));
    let [v4, v6] = friend.addresses;

    let clients = [&cluster.lab.client, &friend, &stranger, &cluster.lab.nodes[1]];
    for (ranges, admitted) in [
        (json!(null), [true; 4]),
        (
            json!([format!("{v4}/32"), format!("{v6}/128"), "192.0.2.12/32", "2001:db8::12/128"]),
            [false, true, false, true],
        ),
        (json!(["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1"]), [true; 4]),
        (json!(["203.0.113.0/24", "2001:db8:ffff::/48"]), [false; 4]),
        (json!(["198.51.100.0/24", "2001:db8:1::/64"]), [true, false, false, false]),
        (json!(null), [true; 4]),
    ] {
        namespace.patch("services/web", json!({"spec": {"loadBalancerSourceRanges": ranges}}));
        for &vip in &vips {
            wait_until(&format!("{ranges} to admit {admitted:?} at {vip}"), || {
                clients.map(|client| Protocol::Tcp.ask(client, (vip, PORT)).is_some()) == admitted
            });
        }
    }
}
