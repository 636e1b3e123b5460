//! A client outside reaches every backend, and the backend sees its address.

use std::{collections::BTreeSet, io::ErrorKind};

use lab::{
    Attach, Config, Lab, PORT, Pod, ROUTED_VIPS, Service, TARGET_PORT, VIPS,
    frames::{Wire, with_class, with_options},
    scenario, uninterrupted,
};

/// Moves full-size segments both ways to each of `pods`, and a datagram.
fn reach_all(lab: &Lab, client: &lab::Netns, pods: &[Pod], bytes: usize) {
    for vip in VIPS {
        let (mut by_tcp, mut by_udp) = (BTreeSet::new(), BTreeSet::new());
        for stream in client.connect_many(vip, 80, |stream| stream) {
            assert_eq!(stream.greeting.saw, stream.socket.local_addr().unwrap());
            if by_tcp.insert(stream.greeting.pod.clone()) {
                stream.echo(bytes).unwrap();
            }
            let flow = client.udp(vip).connected();
            let greeting = flow.greet().unwrap();
            assert_eq!(greeting.saw, flow.socket.local_addr().unwrap());
            by_udp.insert(greeting.pod);
        }
        let all = pods.iter().map(|pod| pod.name.clone()).collect();
        assert_eq!((&by_tcp, &by_udp), (&all, &all));
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(both)]
fn tcp_and_udp_on_one_port_reach_every_node(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = [lab.pod(0), lab.pod(1), lab.host_network_pod(2)];
    lab.apply(&Service::web(&pods));
    reach_all(&lab, &lab.client, &pods, 100_000);
    reach_all(&lab, &lab.neighbour, &pods, 100_000);
}

#[scenario(native)]
fn a_node_on_its_own_needs_no_node_object_and_no_key(attach: Attach) {
    let lab = Lab::start(Config { nodes: 1, flags: vec!["--key-file=/nowhere"], ..attach.into() });
    let pods = [lab.pod(0), lab.host_network_pod(0)];
    lab.apply(&Service::web(&pods));
    reach_all(&lab, &lab.client, &pods, 100_000);
}

#[scenario(both)]
fn the_tunnel_carries_either_family_over_the_other(attach: Attach) {
    for node_families in [[true, false], [false, true]] {
        // On a port of its own, as no other scenario has it.
        let flags = vec!["--tunnel-port=7690"];
        let lab = Lab::start(Config { nodes: 2, node_families, flags, ..attach.into() });
        let pods = lab.pods([0, 1]);
        lab.apply(&Service::web(&pods));
        reach_all(&lab, &lab.client, &pods, 2_000_000);
    }
}

/// "Ping works and TCP does not" (xdp-project/xdp-tutorial#160).
#[scenario(both)]
fn bulk_traffic_has_good_checksums_at_default_offloads(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    reach_all(&lab, &lab.client, &pods, 10_000_000);

    // Over a veth a checksum may never be finished, nor checked. These make the kernel do both.
    lab.router.run("ethtool -K outside tx off");
    lab.client.run("ethtool -K eth0 tx off rx off");
    for pod in &pods {
        let node = lab.nodes.iter().find(|node| node.name() == pod.node).unwrap();
        node.run(&format!("ethtool -K {} tx off", pod.name));
        pod.run("ethtool -K eth0 rx off");
        pod.nft("table inet zero { chain in { type filter hook input priority 0; udp checksum 0 counter; }; }\n");
    }
    reach_all(&lab, &lab.client, &pods, 2_000_000);

    let datagram = [b'='; 1372];
    for vip in VIPS {
        for _ in 0..200 {
            assert_eq!(lab.client.udp(vip).exchange(&datagram).unwrap(), datagram);
        }
    }
    let zeros = || -> usize {
        let count = |pod: &Pod| {
            pod.run("nft list table inet zero")
                .split("packets ")
                .nth(1)?
                .split(' ')
                .next()?
                .parse::<usize>()
                .ok()
        };
        pods.iter().map(|pod| count(pod).unwrap()).sum()
    };
    assert_eq!(zeros(), 0);
    lab.client.nft("table ip zero { chain out { type filter hook output priority 0; udp checksum set 0; }; }\n");
    for _ in 0..50 {
        assert_eq!(lab.client.udp(VIPS[0]).exchange(&datagram).unwrap(), datagram);
    }
    assert_eq!(zeros(), 50, "no checksum stays no checksum");

    for host in pods
        .iter()
        .map(|pod| &pod.netns)
        .chain(lab.nodes.iter().map(|node| &node.netns))
        .chain([&lab.client])
    {
        assert_eq!(host.kernel_count("CsumErrors"), 0, "on {}", host.name);
    }
    lab.assert_no_drops_but(&[]);
}

/// "Client IP or even balance: pick one" (metallb/metallb#2475).
#[scenario(native)]
fn a_routed_local_service_keeps_new_flows_on_the_entry_node(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([1, 2, 2]);
    lab.apply(&Service::web(&pods).at("web", ROUTED_VIPS).set("externalTrafficPolicy", "Local"));
    for (entry, served_by) in [(0, &pods[..]), (1, &pods[..1]), (2, &pods[1..])] {
        lab.route_vips_to(entry);
        for vip in ROUTED_VIPS {
            assert!(lab.client.spread(vip, 100).keys().eq(served_by.iter().map(|pod| &pod.name)));
        }
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(tc)]
fn a_vip_answers_ping_and_refuses_the_rest(attach: Attach) {
    let lab = Lab::start(attach);
    let [pod] = lab.pods([0]);
    lab.apply(&Service::web([]));
    // Something of the host's that listens on every address must not be reached.
    let _listeners = Vec::from_iter(lab.nodes.iter().map(|node| node.listen(TARGET_PORT)));
    for vip in VIPS {
        for client in [&lab.client, &lab.neighbour, &pod]
            .into_iter()
            .chain(lab.nodes.iter().map(|node| &node.netns))
        {
            assert!(client.can_ping(vip), "{} pings {vip}", client.name);
            for port in [PORT, TARGET_PORT] {
                let to = (vip, port).into();
                assert_eq!(
                    client.connect_from(0, to).unwrap_err().kind(),
                    ErrorKind::ConnectionRefused,
                    "{} to {to}",
                    client.name
                );
                let udp = client.udp_from(0, to).connected();
                assert_eq!(
                    udp.greet().unwrap_err().kind(),
                    ErrorKind::ConnectionRefused,
                    "{} to {to}",
                    client.name
                );
            }
        }
    }
    // Six clients, two families, two protocols: each packet was refused once, and went no further.
    assert_eq!([lab.count(["drops", "no_backend"]), lab.count(["drops", "closed_port"])], [24, 24]);
    lab.assert_no_drops_but(&["no_backend", "closed_port"]);
}

#[scenario(native)]
fn flows_that_would_look_alike_both_work(attach: Attach) {
    let lab = Lab::start(attach);
    let pods = lab.pods([0, 1]);
    lab.apply(&Service::web(&pods[..1]));
    lab.apply(&Service::web(&pods[..1]).at("twin", ROUTED_VIPS));
    lab.route_vips_to(2);
    for (vip, twin) in VIPS.into_iter().zip(ROUTED_VIPS) {
        let streams =
            [vip, twin].map(|to| lab.client.connect_from(20_000, (to, PORT).into()).unwrap());
        let [first, second] = streams.each_ref().map(|stream| stream.greeting.saw);
        assert_eq!((first.port(), first.ip()), (20_000, second.ip()));
        assert_ne!(second.port(), 20_000);
        streams.iter().for_each(|stream| stream.echo(10_000).unwrap());

        // A pod that is connected to the backend directly, and then through the VIP.
        let direct =
            pods[1].connect_from(20_000, (pods[0].address_like(vip), TARGET_PORT).into()).unwrap();
        let indirect = pods[1].connect_from(20_000, (vip, PORT).into()).unwrap();
        assert_eq!(indirect.greeting.saw.ip(), direct.greeting.saw.ip());
        [direct, indirect].iter().for_each(|stream| stream.echo(10_000).unwrap());
    }
}

#[scenario(tc)]
fn options_dscp_and_ecn_reach_a_remote_pod(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let [backend] = lab.pods([1]);
    lab.apply(&Service::web([&backend]).at("web", ROUTED_VIPS));
    lab.route_vips_to(0);
    backend.nft(
        "table inet only { chain input { type filter hook input priority 0;
            ip hdrlength 7 ip dscp ef ip ecn ect0 accept;
            exthdr hbh exists exthdr dst exists ip6 dscp ef ip6 ecn ect0 accept;
            meta l4proto udp drop; }; }\n",
    );
    for vip in ROUTED_VIPS {
        let flow = lab.client.udp(vip).connected();
        let wire = Wire::between(flow.socket.local_addr().unwrap(), (vip, PORT));
        let dressed = |frame: &[u8]| with_options(&with_class(frame, 46 << 2 | 2));
        lab.client.send_raw(vip, [wire.udp(b"=plain"), dressed(&wire.udp(b"=dressed"))]);
        let mut echo = [0; 16];
        let len = uninterrupted(|| flow.socket.recv(&mut echo)).unwrap();
        assert_eq!(&echo[..len], b"=dressed");
    }
    lab.assert_no_drops_but(&[]);
}
