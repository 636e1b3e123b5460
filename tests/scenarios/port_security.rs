//! "OpenStack port security drops the traffic silently" (metallb/metallb#536).

use std::{
    io::{ErrorKind, Read, Write},
    net::IpAddr,
};

use lab::{
    Attach, Cni, Config, Lab, Node, PORT, Pod, ROUTED_VIPS, Service, VIPS, load::Load, scenario,
    uninterrupted, wait_for, wait_until,
};
use serde_json::json;

use crate::backend_changes::Flows;

/// Three nodes with a pod each.
struct Cloud {
    lab: Lab,
    pods: [Pod; 3],
    /// The node that owns neither of [`VIPS`].
    backend_node: usize,
}

#[scenario(both)]
fn replies_return_through_a_node_that_may_send_them(attach: Attach) {
    // On a bridge, `br_netfilter` would join a backend's IPv6 fragments up to the link's MTU again.
    let (cni, flags) = (Cni::Routed, vec!["--sweep-interval=200ms"]);
    let lab = Lab::start(Config { cni, flags, ..attach.into() });
    let pods = lab.pods([0, 1, 2]);
    lab.apply(&Service::web(&pods));
    let owners = VIPS.map(|vip| lab.owner(vip).name());
    let backend_node = lab.nodes.iter().position(|node| !owners.contains(&node.name())).unwrap();
    let cloud = Cloud { lab, pods, backend_node };

    cloud.direct_replies_need_every_port();
    cloud.relayed_replies_need_only_the_owners();
    cloud.large_datagrams_return();
    cloud.resets_and_errors_return();
    cloud.chosen_and_moved_flows_return();
    cloud.clients_inside_are_served();
    cloud.a_selector_confines_routed_and_announced_vips();
    cloud.replies_follow_a_failover();
    cloud.a_nodes_address_replies_through_that_node();
}

impl Cloud {
    fn backend(&self) -> &Pod {
        &self.pods[self.backend_node]
    }

    /// All of its replies start on a node that may not send them.
    fn service(&self) -> Service {
        Service::web([self.backend()])
    }

    fn set_replies(&self, replies: &str) {
        let addresses =
            ["192.0.2.200/32", "2001:db8::200/128", "203.0.113.0/24", "2001:db8:2::/64"];
        self.lab.declare_pool("vips", json!({"addresses": addresses, "replies": replies}));
        // An agent that has this edit has the one before it.
        self.lab.apply(&self.service().ask("description", replies));
    }

    fn allow(&self, vips: &[IpAddr], on: impl Fn(&Node, IpAddr) -> bool) {
        self.lab.secure_ports(|node| {
            vips.iter().filter(|&&vip| on(node, vip)).map(IpAddr::to_string).collect()
        });
    }

    fn owns(&self, node: &Node, vip: IpAddr) -> bool {
        self.lab.owner(vip).name() == node.name()
    }

    fn direct_replies_need_every_port(&self) {
        let (lab, client) = (&self.lab, &self.lab.client);
        self.set_replies("Direct");
        self.allow(&VIPS, |_, _| true);
        VIPS.iter().for_each(|&vip| drop(client.spread(vip, 5)));
        assert_eq!((lab.spoofed(), lab.count(["flow_events", "relayed"])), (0, 0));

        self.allow(&VIPS, |node, vip| self.owns(node, vip));
        for vip in VIPS {
            assert!(client.can_ping(vip) && client.is_ignored_by(vip), "{vip}");
        }
        assert!(lab.spoofed() >= 2);
    }

    fn relayed_replies_need_only_the_owners(&self) {
        let (lab, client) = (&self.lab, &self.lab.client);
        self.set_replies("EntryNode");
        self.allow(&VIPS, |_, _| false);
        assert!(VIPS.iter().all(|&vip| client.is_ignored_by(vip)));

        self.allow(&VIPS, |node, vip| self.owns(node, vip));
        for vip in VIPS {
            let stream = client.connect(vip).unwrap();
            assert_eq!(stream.greeting.saw.ip(), client.address_like(vip));
            assert_eq!(client.udp(vip).greet().unwrap().saw.ip(), client.address_like(vip));
            stream.echo(10_000_000).unwrap();
        }
        assert_eq!(lab.count(["drops", "too_big"]), 0, "both ends' segments fit from the start");
        assert_eq!(lab.spoofed(), 0);
    }

    fn large_datagrams_return(&self) {
        let Self { lab, .. } = self;
        let datagram = |len: usize| [&b"="[..], &vec![7; len - 1]].concat();
        for vip in VIPS {
            let flow = lab.client.udp(vip).connected();
            let echoes = |len| assert!(flow.exchange(&datagram(len)).unwrap() == datagram(len));
            // Fragments are cut again to fit.
            [1_300, 3_000, 60_000].into_iter().for_each(echoes);
        }
        assert_eq!(lab.count(["drops", "too_big"]), 0);
        self.a_backend_learns_the_tunnels_size(self.service());
    }

    /// From a reply that fits its link and may not be fragmented.
    fn a_backend_learns_the_tunnels_size(&self, service: Service) {
        let (lab, backend) = (&self.lab, self.backend());
        lab.apply(&service.clone().to_port(9).over("UDP"));
        let server = backend.udp_from(9, (VIPS[0], 0).into()).socket;
        let server = [server, backend.udp_from(9, (VIPS[1], 0).into()).socket];
        for ((vip, server), room) in VIPS.into_iter().zip(server).zip([1440, 1420]) {
            backend.run(&format!("ip -{} route flush cache", if vip.is_ipv4() { 4 } else { 6 }));
            let (flow, reply) = (lab.client.udp(vip).connected(), [7; 1450]);
            flow.send(b"?");
            let (_, client) = uninterrupted(|| server.recv_from(&mut [0])).unwrap();
            server.send_to(&reply, client).unwrap();
            wait_until("the backend to learn how much fits", || {
                let route = backend.run(&format!("ip route get {}", client.ip()));
                route.contains(&format!("mtu {room}"))
            });
            server.send_to(&reply, client).unwrap();
            assert_eq!(uninterrupted(|| flow.socket.recv(&mut [0; 1500])).unwrap(), reply.len());
        }
        lab.apply(&service);
    }

    fn resets_and_errors_return(&self) {
        let (lab, client) = (&self.lab, &self.lab.client);
        let streams = VIPS.map(|vip| client.connect(vip).unwrap());
        lab.nodes[self.backend_node].lose_flows();
        for stream in streams {
            (&stream.socket).write_all(b"?").unwrap();
            let error = uninterrupted(|| (&stream.socket).read(&mut [0])).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "a refusal");
        }

        lab.apply(&self.service().ask("idle-timeout", "300ms"));
        for stream in VIPS.map(|vip| client.connect(vip).unwrap()) {
            let error = uninterrupted(|| (&stream.socket).read(&mut [0])).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the flow GC's reset");
        }

        lab.apply(&self.service().to_port(9).over("UDP"));
        for vip in VIPS {
            let error = client.udp(vip).connected().greet().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "the backend's ICMP error");
        }
    }

    fn chosen_and_moved_flows_return(&self) {
        let Self { lab, pods, .. } = self;
        lab.apply(&self.service());
        let flows = Flows::open(&lab.client, VIPS, 10);
        lab.apply(&Service::web(pods));
        flows.check();
        assert!(lab.count(["flow_events", "detoured"]) > 0);

        lab.apply(&Service::web(pods).ask("method", "round-robin"));
        for vip in VIPS {
            assert_eq!(Vec::from_iter(lab.client.spread(vip, 9).into_values()), [3; 3]);
        }
        Flows::open(&lab.client, VIPS, 3).check();
    }

    fn clients_inside_are_served(&self) {
        let Self { lab, pods, .. } = self;
        // Without an overlay, a CNI needs its pods' addresses allowed.
        lab.secure_ports(|node| {
            let number = &node.name()[1..];
            let vips = VIPS.iter().filter(|&&vip| self.owns(node, vip)).map(IpAddr::to_string);
            vips.chain([format!("10.244.{number}.0/24"), format!("fd00:{number}::/64")]).collect()
        });
        lab.apply(&self.service());
        let hosts = lab.nodes.iter().map(|node| &node.netns);
        for client in hosts.chain(pods.iter().map(|pod| &pod.netns)) {
            for vip in VIPS {
                client.connect(vip).unwrap().echo(200_000).unwrap();
                client.udp(vip).greet().unwrap();
            }
        }
    }

    fn label_as_edge(&self, is_edge: impl Fn(usize) -> bool) {
        for (index, node) in self.lab.nodes.iter().enumerate() {
            *node.labels.lock().unwrap() = json!({"edge": is_edge(index).to_string()});
        }
        self.lab.declare_nodes(&self.lab.nodes);
    }

    fn confined(&self) -> Service {
        self.service().ask("node-selector", "edge=true")
    }

    fn a_selector_confines_routed_and_announced_vips(&self) {
        let (lab, edge) = (&self.lab, (self.backend_node + 1) % 3);
        let vips = [VIPS, ROUTED_VIPS].concat();
        self.allow(&vips, |node, _| node.name() != lab.nodes[self.backend_node].name());
        self.label_as_edge(|node| node == edge);
        lab.apply(&self.confined());
        lab.apply(&self.confined().at("routed", ROUTED_VIPS));
        lab.route_vips_to(edge);
        for vip in vips {
            lab.client.connect(vip).unwrap().echo(200_000).unwrap();
        }
        // A barred node takes no error from outside, but must take its own.
        self.a_backend_learns_the_tunnels_size(self.confined());
    }

    fn replies_follow_a_failover(&self) {
        let (lab, client) = (&self.lab, &self.lab.client);
        self.label_as_edge(|node| node != self.backend_node);
        let listener = self.backend().listen(9);
        lab.apply(&self.confined().to_port(9).over("TCP"));
        let feeds = VIPS.map(|vip| {
            let listening = client.dial(vip).unwrap();
            // Health checks come here too.
            let speaking = wait_for("the client's connection", || {
                let (stream, peer) = listener.accept().unwrap();
                (peer.ip().to_canonical() == client.address_like(vip)).then_some(stream)
            });
            (speaking, listening)
        });
        lab.apply(&self.confined());
        let load = Load::start(client, &VIPS);

        let owner = lab.owner(VIPS[0]);
        assert!(self.owns(owner, VIPS[1]), "both families are to move");
        lab.power_off(owner);
        feeds.iter().for_each(|(speaking, _)| (&*speaking).write_all(&[7; 5_000]).unwrap());
        for (_, mut listening) in feeds {
            listening.read_exact(&mut [0; 5_000]).unwrap();
        }
        load.check();
    }

    fn a_nodes_address_replies_through_that_node(&self) {
        let (lab, backend_node) = (&self.lab, &self.lab.nodes[self.backend_node]);
        let entry = lab.owner(VIPS[0]);
        lab.declare_pool("nodes", json!({"nodeAddresses": "InternalIP", "replies": "EntryNode"}));
        lab.apply(&self.service().at("lent", backend_node.addresses).ask("pool", "nodes"));
        for address in entry.addresses {
            // The host reaches its own address by way of a stand-in.
            for client in [&lab.client, &entry.netns] {
                client.connect_from(0, (address, PORT).into()).unwrap().echo(200_000).unwrap();
            }
        }
    }
}
