//! No path and no form of a packet gets round a filter.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    time::Duration,
};

use lab::{
    Attach, Config, Lab, Netns, Node, PORT, Service, TARGET_PORT, VIPS,
    frames::{ETHERNET_LEN, Wire, fragments},
    scaled, scenario, uninterrupted, wait_until,
};
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{MsgFlags, sendto},
};
use serde_json::json;
use socket2::{Domain, Socket, Type};

const RANGES: &str = "loadBalancerSourceRanges";
const CLIENTS: [&str; 2] = ["198.51.100.0/24", "2001:db8:1::/64"];
const SILENCE: Duration = Duration::from_millis(300);

/// Has the switch hand a node these frames as they are.
fn inject(lab: &Lab, node: &Node, frames: &[Vec<u8>]) {
    lab.switch.enter(|| {
        let port = format!("{}-port", node.name());
        let mut addresses = getifaddrs().unwrap().filter(|it| it.interface_name == port);
        let link = addresses.find_map(|it| it.address?.as_link_addr().copied()).unwrap();
        let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
        for frame in frames {
            sendto(socket.as_raw_fd(), frame, &link, MsgFlags::empty()).unwrap();
        }
    });
}

fn wire(client: &Netns, node: &Node, to: IpAddr) -> Wire {
    let between = Wire::between((client.address_like(to), 40_000), (to, PORT));
    Wire { src_mac: [2, 0, 0, 0, 0, 9], dst_mac: node.device("eth0").1, ..between }
}

fn tagged(frame: &[u8], tags: usize) -> Vec<u8> {
    let (addresses, rest) = frame.split_at(ETHERNET_LEN - 2);
    [addresses, &[0x81, 0, 0xa0, 0].repeat(tags), rest].concat()
}

#[scenario(both)]
fn a_priority_tag_changes_nothing(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let ([backend], entry) = (lab.pods([1]), &lab.nodes[0]);
    lab.apply(&Service::web([&backend]).set(RANGES, CLIENTS));
    // Or a frame that the ingress hook had passed over would be caught on its way out again.
    entry.nft("table inet f { chain c { type filter hook forward priority 0; policy drop; }; }\n");
    let mut sent = Vec::new();
    for (vip, tags) in VIPS.into_iter().flat_map(|vip| [1, 3].map(|tags| (vip, tags))) {
        let note = sent.push_mut(format!("{vip} under {tags}"));
        let frames = [(&lab.neighbour, "!barred".into()), (&lab.client, format!("!{note}"))];
        let frames =
            frames.map(|(from, text)| tagged(&wire(from, entry, vip).udp(text.as_bytes()), tags));
        inject(&lab, entry, &frames);
        wait_until(&format!("a datagram for {note}"), || backend.heard().contains(note));
    }
    assert_eq!(backend.heard(), sent);
    assert_eq!(lab.count(["drops", "source_range"]), 4);
}

/// With a header of destination options that is longer than the programs read.
fn with_long_options(frame: &[u8]) -> Vec<u8> {
    const DESTINATION_OPTIONS: u8 = 60;
    const LEN: usize = 256;

    let (headers, payload) = frame.split_at(ETHERNET_LEN + 40);
    let (mut headers, mut options) = (headers.to_vec(), vec![0; LEN]);
    let next = std::mem::replace(&mut headers[ETHERNET_LEN + 6], DESTINATION_OPTIONS);
    headers[ETHERNET_LEN + 4..][..2].copy_from_slice(&((LEN + payload.len()) as u16).to_be_bytes());
    // One option for experiments, which a receiver passes over (RFC 4727).
    options[..4].copy_from_slice(&[next, (LEN / 8 - 1) as u8, 0x1e, (LEN - 4) as u8]);
    [&headers, &options, payload].concat()
}

fn lone_node_at_its_own_addresses(attach: Attach) -> Lab {
    let lab = Lab::wire(Config { nodes: 1, ..attach.into() });
    lab.declare_nodes(&lab.nodes);
    lab.declare_pool("nodes", json!({"nodeAddresses": "InternalIP"}));
    lab.declare_pool("lan", json!({"addresses": ["192.0.2.200/29", "2001:db8::200/124"]}));
    lab.start_agents();
    lab
}

#[scenario(both)]
fn a_packet_that_hides_its_ports_does_not_reach_a_nodes_filtered_port(attach: Attach) {
    let lab = lone_node_at_its_own_addresses(attach);
    let (node, backend) = (&lab.nodes[0], lab.host_network_pod_at(0, PORT));
    let service = Service::web([&backend])
        .to_port(PORT)
        .annotate("loadbalancer.openstack.org/enable-health-monitor", "false");
    // This leaves the socket open to all as far as netfilter can tell, so only the programs judge.
    lab.apply(&service.clone().at("other", VIPS));
    let at_the_node = service.at("web", node.addresses).ask("pool", "nodes");
    let [v4, v6] = node.addresses.map(|address| wire(&lab.neighbour, node, address));
    let odd = |text: &[u8]| {
        let syn = fragments(&v4.tcp("S", 1, 0, &[], b""), 7, 8);
        [syn, vec![with_long_options(&v6.udp(text))]].concat()
    };
    let handshakes = || node.kernel_count("TcpInSegs");

    // The control: with no filter, they are the host's business.
    lab.apply(&at_the_node);
    let before = handshakes();
    inject(&lab, node, &odd(b"!open"));
    wait_until("both to arrive", || backend.heard() == ["open"] && handshakes() > before);

    lab.apply(&at_the_node.set(RANGES, CLIENTS));
    inject(&lab, node, &odd(b"!barred"));
    inject(&lab, node, &[tagged(&v4.udp(b"!barred"), 1), tagged(&v4.udp(b"!barred"), 20)]);
    let drops = || ["malformed", "ip_options", "source_range"].map(|it| lab.count(["drops", it]));
    wait_until("each to be dropped", || drops() == [2, 1, 1]);
    assert_eq!(backend.heard(), ["open"]);
    assert!(node.addresses.into_iter().all(|address| lab.client.connect(address).is_ok()));
}

/// Whether a datagram gets from one socket to another.
fn passes(from: &UdpSocket, to: SocketAddr, receiver: &UdpSocket) -> Option<SocketAddr> {
    // The sender may be told that its own host has dropped it.
    let _ = from.send_to(b"?", to);
    receiver.set_read_timeout(Some(scaled(SILENCE))).unwrap();
    uninterrupted(|| receiver.recv_from(&mut [0])).ok().map(|(_, peer)| peer)
}

#[scenario(tc)]
fn a_barred_client_hears_no_more_from_its_backend(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let [backend, pod] = lab.pods([0, 1]);
    let service = Service::web([&backend]).over("UDP").to_port(TARGET_PORT + 1);
    lab.apply(&service);
    let servers = backend
        .addresses
        .map(|it| backend.enter(|| UdpSocket::bind((it, TARGET_PORT + 1))).unwrap());
    let mut flows = Vec::new();
    for (vip, server) in VIPS.into_iter().zip(&servers) {
        for client in [&lab.client, &lab.neighbour, &pod, &lab.nodes[1]] {
            let socket = client.udp(vip).socket;
            let opened = || passes(&socket, (vip, PORT).into(), server);
            let peer = lab::wait_for("the flow to open", opened);
            assert_eq!(passes(server, peer, &socket), Some((vip, PORT).into()));
            flows.push((client, server, peer, socket));
        }
    }
    lab.apply(&service.set(RANGES, CLIENTS));
    for (client, server, peer, socket) in flows {
        let hears = passes(server, peer, &socket).is_some();
        assert_eq!(hears, client.name == lab.client.name, "{} at {peer}", client.name);
    }
}

/// A VXLAN device stands for a VPN's, which has no hooks.
#[scenario(native)]
fn filters_hold_at_the_hosts_own_sockets_for_traffic_by_any_device(attach: Attach) {
    const INSIDE: [&str; 2] = ["172.16.0.2/32", "fd16::2/128"];

    let lab = lone_node_at_its_own_addresses(attach);
    let (node, peer) = (&lab.nodes[0], &lab.neighbour);
    for (host, other, last) in [(&node.netns, peer, 1), (peer, &node.netns, 2)] {
        host.ip(&format!(
            "link add vpn type vxlan id 7 dstport 4789 remote {}\nlink set vpn up\n\
             addr add 172.16.0.{last}/24 dev vpn\naddr add fd16::{last}/64 dev vpn nodad",
            other.addresses[0]
        ));
    }
    node.sysctl("ipv4/conf/all/rp_filter", "0");
    // The tunnel itself goes to the node's first address.
    let addresses = [VIPS[0], VIPS[1], node.addresses[1]];
    for address in addresses {
        peer.ip(&format!(
            "route add {address} via {}",
            if address.is_ipv4() { "172.16.0.1" } else { "fd16::1" }
        ));
    }
    let backend = lab.host_network_pod(0);
    let service = Service::web([&backend]).over("UDP").to_port(PORT);
    let services = [
        service.clone().ask("preserve-destination", "true"),
        service.at("own", node.addresses).ask("pool", "nodes"),
    ];
    let admit =
        |ranges: &[&str]| services.iter().for_each(|it| lab.apply(&it.clone().set(RANGES, ranges)));

    admit(&[INSIDE, CLIENTS].concat());
    let flows = addresses.map(|address| {
        let to = SocketAddr::new(address, PORT);
        let (server, client) =
            (node.enter(|| UdpSocket::bind(to)).unwrap(), peer.udp(address).socket);
        let seen = lab::wait_for("the flow to open", || passes(&client, to, &server));
        assert!(INSIDE.iter().any(|it| it.starts_with(&seen.ip().to_string())), "{seen}");
        assert_eq!(passes(&server, seen, &client), Some(to));
        (to, server, seen, client)
    });
    let from_the_host =
        |to: SocketAddr, server| passes(&node.udp_to(to).socket, to, server).is_some();

    admit(&CLIENTS);
    for (to, server, seen, client) in &flows {
        assert_eq!(
            (passes(client, *to, server), passes(server, *seen, client)),
            (None, None),
            "{to}"
        );
        assert!(passes(&lab.client.udp_to(*to).socket, *to, server).is_some(), "{to}");
        // Health checks must reach a backend at the node's address.
        assert_eq!(from_the_host(*to, server), !VIPS.contains(&to.ip()), "{to}");
    }
    assert!(node.run("nft list ruleset").contains("192.0.2.200 . udp . 80 : goto guard_in_0"));

    admit(&["192.0.2.11/32", "::/0"]);
    assert!(flows.iter().all(|(to, server, ..)| from_the_host(*to, server)));
}
