//! A VIP works from everywhere: "Hairpin hangs one time in N" (cilium/cilium#17747).

use std::net::IpAddr;

use lab::{Attach, Cni, Config, Lab, Netns, Pod, ROUTED_VIPS, Service, VIPS, scenario, wait_until};

/// One cell of the matrix, for TCP and for connected and unconnected UDP.
pub fn check(client: &Netns, vip: IpAddr, backend: &Pod) {
    // The two cases in which the backend's reply would never pass a hook.
    let rewritten = client.name == backend.netns.name || client.name == backend.node;
    check_source(client, vip, backend, if rewritten { vip } else { client.address_like(vip) });
}

/// The same, with the address that the backend must see.
pub fn check_source(client: &Netns, vip: IpAddr, backend: &Pod, source: IpAddr) {
    let cell = format!("{} to {} by {vip}", client.name, backend.name);

    let stream = client.connect(vip).unwrap_or_else(|error| panic!("{cell}, TCP: {error}"));
    stream.echo(300_000).unwrap_or_else(|error| panic!("{cell}, bulk: {error}"));
    let mut greetings = vec![stream.greeting];
    for flow in [client.udp(vip), client.udp(vip).connected()] {
        greetings.extend(
            [(); 3].map(|()| flow.greet().unwrap_or_else(|error| panic!("{cell}, UDP: {error}"))),
        );
    }
    for greeting in greetings {
        assert_eq!((&greeting.pod, greeting.saw.ip()), (&backend.name, source), "{cell}");
    }
}

/// Every host and pod is a client of every backend in turn. One node owns each VIP and two do not.
fn matrix(config: Config) {
    let lab = Lab::start(config);
    let (backends, others) = (lab.pods([0, 1, 2]), lab.pods([0, 1, 2]));
    let on_hosts = [0, 1, 2].map(|node| lab.host_network_pod(node));
    let pods = backends.iter().chain(&others).map(|pod| &pod.netns);
    let clients: Vec<_> = pods.chain(lab.nodes.iter().map(|node| &node.netns)).collect();
    for backend in backends.iter().chain(&on_hosts) {
        lab.apply(&Service::web([backend]));
        for vip in VIPS {
            clients.iter().for_each(|client| check(client, vip, backend));
        }
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn every_cell_works_with_bridged_pods(attach: Attach) {
    matrix(Config { cni: Cni::Bridged, ..attach.into() });
}

#[scenario(tc)]
fn every_cell_works_with_routed_pods(attach: Attach) {
    matrix(Config { cni: Cni::Routed, ..attach.into() });
}

/// Also OCI's documented limit: `Local`, `proxy` mode, and client and backend on one node.
#[scenario(tc)]
fn a_routed_vip_works_from_inside_without_a_route_to_it(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, node_families: [true, false], ..attach.into() });
    let [backend, mate, remote] = lab.pods([0, 0, 1]);
    for backend in [&backend, &lab.host_network_pod(0)] {
        let service =
            Service::web([backend]).at("web", ROUTED_VIPS).set("externalTrafficPolicy", "Local");
        lab.apply(&service.annotate("oci.oraclecloud.com/ingress-ip-mode", "proxy"));
        for vip in ROUTED_VIPS {
            for client in [&backend.netns, &mate, &remote, &lab.nodes[0], &lab.nodes[1]] {
                check(client, vip, backend);
            }
        }
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(native)]
fn pod_devices_are_followed_as_they_come_and_go(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let [backend] = lab.pods([0]);
    lab.apply(&Service::web([&backend]));
    let agent = &lab.nodes[0].agent;
    let attachments = || std::fs::read_dir(agent.path("pins").join("links")).unwrap().count();
    // An address among the pods' own must not make their bridge count as an uplink.
    lab.apply(
        &Service::web([&backend])
            .at("among", ["10.244.1.200", "fd00:1::200"].map(|vip| vip.parse().unwrap())),
    );
    let before = attachments();
    for _ in 0..3 {
        let newcomer = lab.pod(0);
        check(&newcomer, VIPS[0], &backend);
        assert!(attachments() > before);
        lab.unplug(&newcomer);
        wait_until("the pod's hooks to go", || attachments() == before);
        assert_eq!(agent.status()["pod_devices"], 1);
    }
}
