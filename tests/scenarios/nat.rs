//! SNAT and DNAT: what a backend sees as source and destination, and backends on no agent's node.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use lab::{
    Attach, Config, Lab, PORT, ROUTED_VIPS, Service, VIPS, scenario, uninterrupted, wait_until,
};

use crate::{
    backend_changes::Flows,
    hairpin::{check, check_source},
};

const PRESERVE_SOURCE: &str = "oci-network-load-balancer.oraclecloud.com/is-preserve-source";

#[scenario(both)]
fn the_source_is_kept_or_hidden_under_either_policy(attach: Attach) {
    let lab = Lab::start(attach);
    let ([pod, mate, remote], on_host) = (lab.pods([1, 1, 2]), lab.host_network_pod(1));
    let gateway =
        |vip: IpAddr| if vip.is_ipv4() { "10.244.2.1" } else { "fd00:2::1" }.parse().unwrap();
    for policy in ["Cluster", "Local"] {
        for backend in [&pod, &on_host] {
            let service =
                Service::web([backend]).at("web", ROUTED_VIPS).set("externalTrafficPolicy", policy);
            lab.apply(&service.clone().annotate(PRESERVE_SOURCE, "true"));
            lab.route_vips_to(0);
            ROUTED_VIPS.iter().for_each(|&vip| check(&lab.client, vip, backend));
            let kept = Flows::open(&lab.client, ROUTED_VIPS, 2);

            lab.apply(&service.annotate(PRESERVE_SOURCE, "false"));
            kept.check();
            for vip in ROUTED_VIPS {
                let source = if backend.name == pod.name { gateway(vip) } else { vip };
                for entry in [0, 1] {
                    lab.route_vips_to(entry);
                    check_source(&lab.client, vip, backend, source);
                }
                for client in [&mate.netns, &lab.nodes[0], &lab.nodes[1]] {
                    check_source(client, vip, backend, source);
                }
                check_source(&remote, vip, backend, lab.nodes[2].address_like(vip));
            }
        }
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(tc)]
fn a_hidden_source_takes_no_port_of_the_hosts(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let (node, [backend]) = (&lab.nodes[0], lab.pods([0]));
    let before = node.run("nft list ruleset");
    lab.apply(&Service::web([&backend]).ask("preserve-source", "false"));
    for vip in VIPS {
        let direct = node
            .connect_from(20_000, (backend.address_like(vip), lab::TARGET_PORT).into())
            .unwrap();
        let hidden = [&lab.client, &lab.neighbour]
            .map(|client| client.connect_from(20_000, (vip, PORT).into()).unwrap());
        for stream in &hidden {
            assert_eq!(stream.greeting.saw.ip(), direct.greeting.saw.ip());
        }
        hidden.iter().chain([&direct]).for_each(|stream| stream.echo(10_000).unwrap());
    }

    node.nft("delete table ip penstock\ndelete table ip6 penstock\n");
    for vip in VIPS {
        wait_until("the rules to return", || {
            lab.client.connect(vip).unwrap().greeting.saw.ip() != lab.client.address_like(vip)
        });
    }
    node.agent.stop();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert_eq!(node.run("nft list ruleset"), before);
}

#[scenario(native)]
fn a_host_backend_can_be_handed_the_vip(attach: Attach) {
    let lab = Lab::start(attach);
    let [near, far] = lab.pods([1, 2]);
    let (node, backend) = (&lab.nodes[1], lab.host_network_pod(1));
    let before = node.run("ip address show dev lo");
    let service = Service::web([&backend]).ask("preserve-destination", "true");
    // So that another node owns the addresses.
    *node.labels.lock().unwrap() = serde_json::json!({"inner": ""});
    lab.declare_nodes(&lab.nodes);
    lab.apply(&service.clone().ask("node-selector", "!inner"));
    lab.apply(&service.at("routed", ROUTED_VIPS));
    lab.route_vips_to(1);
    let mixed = Service::web([&backend, &far])
        .at("routed", ROUTED_VIPS)
        .ask("preserve-destination", "true");
    lab.write(&mixed.file(), &mixed.manifest());
    wait_until("a warning about the pod", || {
        node.agent.describe().contains("10.244.3.12 is not used")
    });

    let listener = node.listen(PORT);
    for vip in VIPS.into_iter().chain(ROUTED_VIPS) {
        let frontend = SocketAddr::new(vip, PORT);
        let datagrams = node.enter(|| UdpSocket::bind(frontend)).unwrap();
        datagrams.set_read_timeout(Some(lab::PATIENCE)).unwrap();
        for client in [&lab.client, &lab.neighbour, &near, &far, &lab.nodes[0]] {
            let (stream, (accepted, peer)) =
                (client.dial(vip).unwrap(), listener.accept().unwrap());
            let (reached, own) = (accepted.local_addr().unwrap(), stream.local_addr().unwrap());
            assert_eq!((reached.ip().to_canonical(), reached.port()), (vip, PORT));
            assert_eq!((peer.ip().to_canonical(), peer.port()), (own.ip(), own.port()));

            let flow = client.udp(vip).connected();
            for _ in 0..3 {
                flow.send(b"?");
                let (_, peer) = uninterrupted(|| datagrams.recv_from(&mut [0])).unwrap();
                datagrams
                    .send_to(b"!", peer)
                    .and_then(|_| uninterrupted(|| flow.socket.recv(&mut [0])))
                    .unwrap();
            }
        }
        // The host's other ports stay out of reach.
        assert!(lab.client.connect_from(0, (vip, lab::TARGET_PORT).into()).is_err());
    }

    // The backend's node neither answers for the VIP, nor asks under it.
    let (_, mac) = node.device("eth0");
    let mac = mac.map(|octet| format!("{octet:02x}")).join(":");
    lab.neighbour.nft(&format!("table arp seen {{ chain claims {{ type filter hook input priority 0; arp saddr ether {mac} arp saddr ip {} counter; }}; }}\n", VIPS[0]));
    [&lab.neighbour, &node.netns].iter().for_each(|host| host.ip("neigh flush dev eth0"));
    lab.neighbour.dial(VIPS[0]).unwrap();
    assert!(lab.neighbour.run("nft list table arp seen").contains("packets 0 "));

    node.agent.stop();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert_eq!(node.run("ip address show dev lo"), before);
}

#[scenario(native)]
fn plain_servers_are_reached_from_everywhere(attach: Attach) {
    let lab = Lab::start(attach);
    let ([pod, other], server) = (lab.pods([0, 1]), lab.plain_server());
    let service = Service::web([&server]).at("web", ROUTED_VIPS).checked_often(1);
    lab.apply(&service);
    for vip in ROUTED_VIPS {
        for (entry, node) in lab.nodes.iter().enumerate() {
            lab.route_vips_to(entry);
            check_source(&lab.client, vip, &server, node.address_like(vip));
            check_source(node, vip, &server, node.address_like(vip));
        }
        check_source(&other, vip, &server, lab.nodes[1].address_like(vip));
    }

    // While their first entry node lives, its flows outlive a change of route.
    lab.apply(&service.with([&server, &pod]));
    let streams = ROUTED_VIPS.map(|vip| lab.client.connect_many(vip, 30, |stream| stream));
    lab.route_vips_to(1);
    streams.iter().flatten().for_each(|stream| stream.echo(5_000).unwrap());
    assert!(
        streams
            .iter()
            .all(|streams| streams.iter().any(|stream| stream.greeting.pod == server.name))
    );

    server.block(&format!("tcp dport {}", lab::TARGET_PORT));
    for vip in ROUTED_VIPS {
        wait_until("every node to find it down", || {
            lab.agents().all(|agent| agent.backend(vip, &server)["state"] == "unhealthy")
        });
        assert!(lab.client.spread(vip, 20).keys().eq([&pod.name]));
    }
}

#[scenario(tc)]
fn a_single_node_tells_plain_servers_from_its_pods(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, ..attach.into() });
    let ([mut pod], server) = (lab.pods([0]), lab.plain_server());
    pod.node.clear();
    lab.apply(&Service::web([&pod]));
    VIPS.iter().for_each(|&vip| check(&lab.client, vip, &pod));
    lab.apply(&Service::web([&server]));
    VIPS.iter()
        .for_each(|&vip| check_source(&lab.client, vip, &server, lab.nodes[0].address_like(vip)));
}
