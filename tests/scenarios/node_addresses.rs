//! The nodes' own addresses as VIPs: the declared ports are ours, and all else stays the host's.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind},
    net::{IpAddr, SocketAddr},
};

use lab::{
    Attach, Cni, Config, Lab, Netns, PORT, Pod, Service, TARGET_PORT,
    frames::{Wire, fragments},
    items, scenario,
    traffic::Greeting,
    uninterrupted, wait_until,
};
use serde_json::json;

use crate::restarts::snapshot;

fn start(config: Config) -> Lab {
    let lab = Lab::wire(config);
    lab.declare_nodes(&lab.nodes);
    lab.declare_pool("nodes", json!({"nodeAddresses": "InternalIP"}));
    lab.start_agents();
    lab
}

fn two_nodes(attach: Attach) -> Lab {
    let cni = if attach == Attach::Native { Cni::Bridged } else { Cni::Routed };
    start(Config { nodes: 2, cni, ..attach.into() })
}

/// A Service at every node's addresses.
fn on_the_nodes<'a>(lab: &Lab, pods: impl IntoIterator<Item = &'a Pod>) -> Service {
    Service::web(pods).at("web", lab.nodes[0].addresses).ask("pool", "nodes")
}

fn addresses(lab: &Lab) -> impl Iterator<Item = IpAddr> {
    lab.nodes.iter().flat_map(|node| node.addresses)
}

/// Who answers over TCP, and over UDP.
fn greet(client: &Netns, to: SocketAddr) -> [Greeting; 2] {
    let cell = format!("{} to {to}", client.name);
    let stream = client.connect_from(0, to).unwrap_or_else(|error| panic!("{cell}: {error}"));
    stream.echo(100_000).unwrap_or_else(|error| panic!("{cell}, bulk: {error}"));
    let flow = client.udp_to(to);
    let greeting = flow.greet().unwrap_or_else(|error| panic!("{cell}, UDP: {error}"));
    let large = [b'='; 4000];
    let echoed = flow.exchange(&large).unwrap_or_else(|error| panic!("{cell}, fragments: {error}"));
    assert!(echoed == large, "{cell}");
    [stream.greeting, greeting]
}

/// Checks that a backend answers, and sees the client unless its reply would then pass no hook.
fn check(client: &Netns, vip: IpAddr, backend: &Pod) {
    let is_hidden = client.name == backend.netns.name || client.name == backend.node;
    for Greeting { pod, saw } in greet(client, (vip, PORT).into()) {
        assert_eq!(pod, backend.name, "{} to {vip}", client.name);
        assert!(
            is_hidden || saw.ip() == client.address_like(vip),
            "{pod} took {} for {saw}",
            client.name
        );
    }
}

#[scenario(native)]
fn every_client_reaches_every_backend_by_every_node(attach: Attach) {
    let lab = two_nodes(attach);
    let [backend, mate, remote] = lab.pods([0, 0, 1]);
    let clients = [&lab.client, &backend, &mate, &remote, &lab.nodes[0], &lab.nodes[1]];
    for backend in [&backend, &lab.host_network_pod(1)] {
        lab.apply(&on_the_nodes(&lab, [backend]));
        for vip in addresses(&lab) {
            clients.iter().for_each(|client| check(client, vip, backend));
        }
    }
    lab.assert_no_drops_but(&[]);

    let both = on_the_nodes(&lab, [&backend, &remote]);
    lab.apply(&both);
    addresses(&lab).for_each(|vip| assert_eq!(lab.client.spread(vip, 40).len(), 2));
    lab.apply(&both.set("externalTrafficPolicy", "Local"));
    for (node, own) in lab.nodes.iter().zip([&backend, &remote]) {
        for vip in node.addresses {
            assert_eq!(lab.client.spread(vip, 20), [(own.name.clone(), 20)].into());
        }
    }
}

#[scenario(native)]
fn a_backend_may_have_the_very_port_that_is_declared(attach: Attach) {
    let lab = two_nodes(attach);
    let [first, second] = [0, 1].map(|node| lab.host_network_pod_at(node, PORT));
    let pods = lab.pods([0, 1]);

    // The first node's server is no backend, so nobody reaches it.
    lab.apply(&on_the_nodes(&lab, [&second]).to_port(PORT));
    for vip in addresses(&lab) {
        for client in [&lab.client, &pods[0], &pods[1], &lab.nodes[0], &lab.nodes[1]] {
            check(client, vip, &second);
        }
    }

    // A second choice, by the frontend that the first has led to, would spoil the turns.
    let both = on_the_nodes(&lab, [&first, &second]).to_port(PORT);
    lab.apply(&both.annotate("loadbalancer.openstack.org/lb-method", "ROUND_ROBIN"));
    for vip in addresses(&lab) {
        for client in [&lab.client, &pods[0]] {
            assert_eq!(Vec::from_iter(client.spread(vip, 20).into_values()), [10, 10], "{vip}");
            let greetings = [(); 4].map(|()| client.udp(vip).greet().unwrap());
            assert!(greetings.windows(2).all(|pair| pair[0].pod != pair[1].pod), "{greetings:?}");
        }
    }
    // As health checks do, the kubelet's among them.
    for (node, own) in lab.nodes.iter().zip([&first, &second]) {
        for vip in node.addresses {
            assert_eq!(node.spread(vip, 4), [(own.name.clone(), 4)].into());
        }
    }

    // The other node's address stands for a client that has been admitted.
    let hidden = on_the_nodes(&lab, [&second]).to_port(PORT).ask("preserve-source", "false");
    lab.apply(&hidden.set("loadBalancerSourceRanges", ["198.51.100.0/24", "2001:db8:1::/64"]));
    for vip in lab.nodes[0].addresses {
        let greetings = greet(&lab.client, (vip, PORT).into());
        assert_eq!(greetings.map(|it| it.saw.ip()), [vip; 2]);
    }
    lab.assert_no_drops_but(&[]);
}

#[scenario(tc)]
fn all_that_is_undeclared_is_untouched(attach: Attach) {
    let lab = two_nodes(attach);
    let (pods, ssh) = (lab.pods([0, 1]), [0, 1].map(|node| lab.host_network_pod(node)));
    let outsider = lab.plain_server();
    lab.apply(&on_the_nodes(&lab, &pods));

    let mut ids = 1..;
    let mut check_all = || {
        // Until its first comes, nothing tells that a fragment is for an undeclared port.
        for (address, id) in ssh[0].addresses.into_iter().zip(&mut ids) {
            let flow = lab.client.udp_to((address, TARGET_PORT).into());
            let from = (lab.client.address_like(address), flow.socket.local_addr().unwrap().port());
            let whole = Wire::between(from, (address, TARGET_PORT)).udp(&[b'='; 3000]);
            lab.client.send_raw(address, fragments(&whole, id, 1000).into_iter().rev());
            assert_eq!(uninterrupted(|| flow.socket.recv(&mut [0; 4000])).unwrap(), 3000);
        }
        let clients = [&lab.client, &lab.neighbour, &pods[0], &lab.nodes[0], &lab.nodes[1]];
        for (client, server) in
            clients.iter().flat_map(|client| ssh.iter().map(move |server| (client, server)))
        {
            for address in server.addresses {
                for greeting in greet(client, (address, TARGET_PORT).into()) {
                    assert_eq!(greeting.pod, server.name);
                }
            }
        }
        for (node, pod) in lab.nodes.iter().zip(&pods) {
            for address in outsider.addresses {
                // The replies come to the node's address, for a masqueraded pod too.
                for client in [&node.netns, &pod.netns] {
                    for Greeting { saw, .. } in greet(client, (address, TARGET_PORT).into()) {
                        assert_eq!(saw.ip(), node.address_like(address));
                    }
                    let closed = client.udp_to((address, 9).into()).connected();
                    assert_eq!(closed.greet().unwrap_err().kind(), ErrorKind::ConnectionRefused);
                }
            }
        }
    };
    for host in [&lab.neighbour, &lab.router, &lab.nodes[0], &lab.nodes[1]] {
        host.ip("neigh flush dev eth0");
    }
    lab.neighbour.sysctl("ipv4/icmp_ratelimit", "0");
    lab.neighbour.sysctl("ipv6/icmp/ratelimit", "0");
    check_all();
    for (node, address) in lab.nodes.iter().flat_map(|node| node.addresses.map(|it| (node, it))) {
        let echoes = || node.kernel_count("InEchos");
        let before = echoes();
        assert!(lab.client.can_ping(address));
        assert_eq!(echoes(), before + 1, "the host itself answers");
        for agent in lab.agents() {
            assert_eq!(agent.owner(address), None);
        }
    }
    for node in &lab.nodes {
        let ours = node.run("ip route show table all proto 112");
        assert!(addresses(&lab).all(|address| !ours.contains(&address.to_string())), "{ours}");
    }
    lab.settle();
    lab.assert_no_drops_but(&[]);

    lab.nodes.iter().for_each(|node| node.agent.kill());
    check_all();
}

#[scenario(tc)]
fn a_lone_node_lends_a_port_and_gets_it_back(attach: Attach) {
    let lab = start(Config { nodes: 1, ..attach.into() });
    let (node, [pod], own) = (&lab.nodes[0], lab.pods([0]), lab.host_network_pod_at(0, PORT));
    let answers = |backend: &Pod| {
        for vip in node.addresses {
            [&lab.client, &pod, node].iter().for_each(|client| check(client, vip, backend));
        }
    };
    let traces = || (snapshot(node), node.run("nft --stateless list ruleset"));
    node.agent.stop();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    let before = traces();
    node.agent.start();

    let service = Service::web([&pod]).at("web", node.addresses);
    lab.apply(&service);
    answers(&pod);
    // The Service goes while the agent is away.
    node.agent.stop();
    fs::remove_file(node.agent.path("manifests").join(service.file())).unwrap();
    node.agent.start();
    answers(&own);

    lab.apply(&service);
    for harm in ["delete table ip penstock\n", "flush chain ip6 penstock own\n"] {
        let rules = traces().1.matches("dnat").count();
        node.nft(harm);
        wait_until("the rules to be restored", || traces().1.matches("dnat").count() == rules);
    }
    answers(&pod);
    node.agent.kill();
    assert!(node.agent.penstock(&["cleanup"]).status.success());
    assert_eq!(traces(), before);
    answers(&own);
}

#[scenario(native)]
fn the_address_that_stands_in_for_a_hosts_own_does_not_show(attach: Attach) {
    let lab = two_nodes(attach);
    let (node, [pod]) = (&lab.nodes[0], lab.pods([1]));
    let server = pod.listen(9000);
    let service = on_the_nodes(&lab, [&pod]).to_port(9000).over("TCP");
    lab.apply(&service.annotate("loadbalancer.openstack.org/proxy-protocol", "true"));
    for vip in node.addresses {
        let port = node.dial(vip).unwrap().local_addr().unwrap().port();
        // Health checks come too.
        let mut headers =
            server.incoming().filter_map(|stream| BufReader::new(stream.unwrap()).lines().next());
        let header =
            headers.find_map(|line| line.ok().filter(|line| line.contains(&format!(" {port} "))));
        assert!(
            header.as_ref().unwrap().ends_with(&format!(" {vip} {vip} {port} {PORT}")),
            "{header:?}"
        );
    }

    let status = node.agent.status();
    assert_eq!(items(&status["services"][0]["frontends"]).count(), addresses(&lab).count());
    let routes = node.run("ip route show table all proto 112");
    let stand_ins: Vec<IpAddr> =
        routes.lines().map(|route| route.split(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!(stand_ins.len(), 2);
    for stand_in in stand_ins {
        lab.router.ip(&format!("route add {stand_in} via {}", node.address_like(stand_in)));
        assert!(lab.client.is_ignored_by(stand_in));
    }
    assert!(lab.count(["drops", "excluded"]) >= 2);
}

#[scenario(tc)]
fn what_a_nodes_address_rules_out_is_reported_and_the_service_still_works(attach: Attach) {
    let lab = two_nodes(attach);
    let backend = lab.host_network_pod(0);
    for (key, value, warning) in [
        ("preserve-destination", "true", "cannot be kept as destination"),
        ("preserve-source", "false", "sees the addresses of clients"),
    ] {
        lab.apply(&on_the_nodes(&lab, [&backend]).ask(key, value));
        assert!(lab.nodes[0].agent.describe().contains(warning));
        for vip in addresses(&lab) {
            for client in [&lab.client, &lab.nodes[0], &lab.nodes[1]] {
                assert!(greet(client, (vip, PORT).into()).iter().all(|it| it.pod == backend.name));
            }
        }
    }
}

#[scenario(tc)]
fn two_services_may_have_one_port_on_different_nodes(attach: Attach) {
    let lab = two_nodes(attach);
    let pods = lab.pods([1, 0]);
    for (node, pod) in lab.nodes.iter().zip(&pods) {
        lab.apply(&Service::web([pod]).at(node.name(), node.addresses));
    }
    for (node, pod) in lab.nodes.iter().zip(&pods) {
        for vip in node.addresses {
            lab.nodes.iter().for_each(|client| check(client, vip, pod));
        }
    }
}

#[scenario(native)]
fn a_pod_that_is_masqueraded_to_a_services_port_gets_its_answers(attach: Attach) {
    let lab = two_nodes(attach);
    let ([pod, backend], node) = (lab.pods([0, 1]), &lab.nodes[0]);
    // The kernel keeps a pod's port where it can.
    node.nft(&format!(
        "table inet cni {{ chain out {{ type nat hook postrouting priority 100; \
         meta l4proto {{ tcp, udp }} th sport {PORT} th dport {TARGET_PORT} masquerade; }}; }}\n",
    ));
    // The other node's own traffic for that port is barred, but not its answers.
    let ranges =
        lab.neighbour.addresses.map(|it| format!("{it}/{}", if it.is_ipv4() { 32 } else { 128 }));
    lab.apply(&on_the_nodes(&lab, [&backend]).set("loadBalancerSourceRanges", ranges));
    let servers = [&lab.plain_server(), &lab.host_network_pod(1), &backend];
    let mut streams = Vec::new();
    for (server, address) in servers.iter().flat_map(|it| it.addresses.map(|address| (it, address)))
    {
        let (to, own) = ((address, TARGET_PORT).into(), (node.address_like(address), PORT).into());
        let (stream, datagram) = (pod.connect_from(PORT, to), pod.udp_from(PORT, to).greet());
        let stream = stream.unwrap_or_else(|error| panic!("TCP to {to}: {error}"));
        let datagram = datagram.unwrap_or_else(|error| panic!("UDP to {to}: {error}"));
        let greeting = Greeting { pod: server.name.clone(), saw: own };
        assert_eq!([&stream.greeting, &datagram], [&greeting; 2]);
        streams.push(stream);
    }
    node.agent.stop();
    node.agent.start();
    assert!(streams.iter().all(|stream| stream.echo(100_000).is_ok()));
    node.addresses.into_iter().for_each(|vip| check(&lab.neighbour, vip, &backend));
    lab.assert_no_drops_but(&[]);
}
