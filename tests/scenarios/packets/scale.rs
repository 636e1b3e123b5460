//! What only many backends or many Services show.

use std::{collections::BTreeMap, net::Ipv4Addr};

use lab::{
    Attach, Config, Lab, PORT, ROUTED_VIPS, Service, TARGET_PORT,
    frames::Wire,
    items,
    programs::{Fate, Hook},
    scenario,
};
use serde_json::{Value, json};

/// Of the backend's address in a tunnelled IPv4 packet.
const NAMED: usize = 70;

/// The backend that the first node names for a new connection, if it steers that.
fn steered(hook: &Hook, dst_mac: [u8; 6], from: u16, to: (Ipv4Addr, u16)) -> Option<Ipv4Addr> {
    let wire = Wire { dst_mac, ..Wire::between(([198, 51, 100, 10], from), to) };
    let syn = wire.tcp("S", 1, 0, &[], b"");
    let Some(Fate::Sent(frame)) = hook.try_run_inside(&syn) else { return None };
    frame.get(NAMED..).filter(|_| frame.len() > syn.len())?.first_chunk().map(|&it| it.into())
}

#[scenario(native)]
fn more_backends_than_a_byte_can_number_get_even_shares(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let mut service = Service::web(&lab.pods([1])).at("web", ROUTED_VIPS).over("TCP");
    let model = service.endpoints.remove(0);
    service.endpoints.extend((0..300u16).map(|number| {
        let ([high, low], mut endpoint) = (number.to_be_bytes(), model.clone());
        endpoint.addresses = [[10, 9, high, low].into(), [0xfd00, 9, 0, 0, 0, 0, 0, number].into()];
        endpoint
    }));
    let node = &lab.nodes[0];
    node.agent.apply(&service);

    let (hook, mac, mut shares) = (node.ingress(attach), node.device("eth0").1, BTreeMap::new());
    let vip = (Ipv4Addr::new(203, 0, 113, 1), PORT);
    node.enter(|| {
        (1..=30_000).for_each(|port| {
            *shares.entry(steered(&hook, mac, port, vip).unwrap()).or_insert(0) += 1
        })
    });
    assert_eq!(shares.len(), 300);
    assert!(shares.values().all(|share| (55..=150).contains(share)), "{shares:?}");
}

/// Of 5,880 frontends, many want the same slot of the frontend cache.
#[scenario(native)]
fn the_maps_are_as_large_as_the_first_objects_need_and_each_frontend_keeps_its_own_backend(
    attach: Attach,
) {
    const SERVICES: u8 = 84;
    const PORTS: u16 = 70;

    let lab = Lab::wire(Config { nodes: 2, flags: lab::HIGH_CEILINGS.into(), ..attach.into() });
    let (node, vip, pod) =
        (&lab.nodes[0], |n| Ipv4Addr::new(100, 65, 0, n), |n| Ipv4Addr::new(10, 9, 0, n));
    let ports = |target: Option<u16>| -> Value {
        (1..=PORTS)
            .map(|port| json!({"name": format!("p{port}"), "port": target.unwrap_or(port)}))
            .collect()
    };
    let write = |services: u8| {
        let objects = (1..=services).flat_map(|n| {
            let name = format!("s{n}");
            [
                json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"type": "LoadBalancer", "loadBalancerIP": vip(n), "ports": ports(None)}}),
                json!({
                    "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
                    "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
                    "ports": ports(Some(TARGET_PORT)), "endpoints": [{"addresses": [pod(n)], "nodeName": "n2"}],
                }),
            ]
        });
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.collect::<Value>()});
        node.agent.write("many.json", &format!("{list}\n"));
    };
    let serves = |services: u8| {
        node.agent.wait_for("the Services", |status| {
            items(&status["services"]).count() == usize::from(services)
        });
        let (hook, mac) = (node.ingress(attach), node.device("eth0").1);
        node.enter(|| {
            for (n, port) in (1..=SERVICES).flat_map(|n| (1..=PORTS).map(move |port| (n, port))) {
                let expected = (n <= services).then(|| pod(n));
                assert_eq!(steered(&hook, mac, 40_000, (vip(n), port)), expected, "port {port}");
            }
        });
    };
    write(SERVICES);
    lab.declare_nodes(&lab.nodes);
    lab.start_agents();
    serves(SERVICES);
    assert!(!node.agent.log().contains("the maps have grown"));
    assert!(node.agent.status()["maps"]["size"]["lines"].as_u64() > Some(1 << 17));
    write(SERVICES / 2);
    serves(SERVICES / 2);
}
