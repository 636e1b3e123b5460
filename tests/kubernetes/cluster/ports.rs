//! How a Service's ports and families lead to its pods'.

use lab::{
    PORT, TARGET_PORT,
    kubernetes::{Cluster, Server},
    wait_for, wait_until,
};
use serde_json::json;

use super::clients::{Protocol, names, reached};

#[test]
fn a_named_port_has_another_number_in_each_pod_on_the_host_network_too() {
    let cluster = Cluster::shared();
    let namespace = cluster.namespace();
    let pods =
        namespace.run([Server::on(0), Server::on(0).port(9090), Server::on(1).host_network(9091)]);
    for vip in namespace.expose(&pods, json!({}), json!({})) {
        assert_eq!(reached(&cluster.lab.client, vip), names(&pods));
    }
    let slices = cluster
        .list(&format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", namespace.name));
    assert_eq!(slices.len(), 6, "one for each number and family");
}

#[test]
fn tcp_and_udp_share_a_port_and_each_may_have_others() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let pods = namespace.run([Server::on(2)]);
    let ports = [("TCP", 53), ("UDP", 53), ("TCP", 443), ("UDP", 123)].map(|(protocol, port)| {
        let name = format!("{protocol}-{port}").to_lowercase();
        json!({"name": name, "protocol": protocol, "port": port, "targetPort": TARGET_PORT})
    });
    for vip in namespace.expose(&pods, json!({}), json!({"ports": ports})) {
        for (tcp, udp) in [(53, 53), (443, 123)] {
            let stream = client.connect_from(0, (vip, tcp).into()).unwrap();
            for greeting in [stream.greeting, client.udp_to((vip, udp).into()).greet().unwrap()] {
                assert_eq!(
                    (&greeting.pod, greeting.saw.ip()),
                    (&pods[0].name, client.address_like(vip))
                );
            }
        }
        assert_eq!(Protocol::Tcp.ask(client, (vip, 123)), None);
        assert_eq!(Protocol::Udp.ask(client, (vip, 443)), None);
    }
}

#[test]
fn a_second_family_comes_and_goes_without_disturbing_the_first() {
    let cluster = Cluster::shared();
    let (namespace, client) = (cluster.namespace(), &cluster.lab.client);
    let pods = namespace.run([Server::on(0)]);
    let single = json!({"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv6"]});
    let [v6] = namespace.expose(&pods, json!({}), single.clone())[..] else {
        panic!("not one address")
    };
    assert!(v6.is_ipv6());
    let held = client.connect(v6).unwrap();

    namespace.patch("services/web", json!({"spec": {"ipFamilyPolicy": "RequireDualStack"}}));
    let v4 = wait_for("an IPv4 address", || {
        namespace.addresses("web").into_iter().find(|vip| vip.is_ipv4())
    });
    assert!(namespace.wait_until_served("web", &pods).contains(&v6));
    assert_eq!(reached(client, v4), names(&pods));

    namespace.patch("services/web", json!({"spec": single}));
    wait_until("the IPv4 address to go", || {
        namespace.addresses("web") == [v6] && Protocol::Tcp.ask(client, (v4, PORT)).is_none()
    });
    held.echo(1000).unwrap();
}
