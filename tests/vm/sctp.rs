//! SCTP, single-homed, between real sockets.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr},
    thread,
};

use lab::{Attach, Config, Lab, Netns, PATIENCE, PORT, ROUTED_VIPS, Service, scaled, wait_until};
use nix::libc::IPPROTO_SCTP;
use socket2::{Domain, Socket, Type};

const SERVER_PORT: u16 = 9000;

/// Bound to one address, so that it tells its peer of no other.
fn socket(host: &Netns, like: IpAddr, port: u16) -> Socket {
    let own = SocketAddr::new(host.address_like(like), port);
    let socket = host
        .enter(|| Socket::new(Domain::for_address(own), Type::STREAM, Some(IPPROTO_SCTP.into())))
        .unwrap();
    socket
        .set_read_timeout(Some(scaled(PATIENCE)))
        .and_then(|()| socket.bind(&own.into()))
        .unwrap();
    socket
}

fn connect(client: &Netns, vip: IpAddr) -> io::Result<Socket> {
    let socket = socket(client, vip, 0);
    socket.connect_timeout(&SocketAddr::new(vip, PORT).into(), scaled(PATIENCE)).map(|()| socket)
}

/// Full-size chunks: the tunnel makes the client fragment those that it has already cut.
fn carry(mut from: &Socket, mut to: &Socket) {
    let sent: Vec<_> = (0..20_000).map(|index| (index % 251) as u8).collect();
    let mut received = vec![0; sent.len()];
    thread::scope(|scope| {
        scope.spawn(|| from.write_all(&sent).unwrap());
        to.read_exact(&mut received).unwrap();
    });
    assert!(sent == received);
}

fn associations_are_balanced_and_kept(attach: Attach) {
    let lab = Lab::start(Config { nodes: 2, ..attach.into() });
    let [near, far, other] = lab.pods([0, 1, 0]);
    // No wire carries SCTP GSO packets, or an unfinished checksum.
    lab.client.run("ethtool -K eth0 tx-sctp-segmentation off tx-checksum-sctp off");
    lab.route_vips_to(0);
    let service = Service::web([]).at("web", ROUTED_VIPS).over("SCTP").to_port(SERVER_PORT);

    let mut held = Vec::new();
    for backend in [&far, &near] {
        lab.apply(&service.clone().with([backend]));
        for vip in ROUTED_VIPS {
            let listener = socket(backend, vip, SERVER_PORT);
            listener.listen(8).unwrap();
            for client in [&lab.client, &other] {
                let (ours, (theirs, peer)) =
                    (connect(client, vip).unwrap(), listener.accept().unwrap());
                assert_eq!(peer.as_socket().unwrap().ip(), client.address_like(vip));
                held.push([ours, theirs]);
            }
        }
        // Those that began on the first backend stay there.
        for [ours, theirs] in &held {
            carry(ours, theirs);
            carry(theirs, ours);
        }
    }
    assert!(lab.count(["flow_events", "detoured"]) > 0 && lab.count(["flow_events", "parked"]) > 0);
    for host in [&lab.client, &near, &far] {
        assert_eq!(
            host.run("grep SctpChecksumErrors /proc/net/sctp/snmp").split_whitespace().last(),
            Some("0")
        );
    }

    // Nobody listens any more.
    lab.apply(
        &service
            .with([&near])
            .ask("health-protocol", "connect")
            .ask("health-interval", "1s")
            .ask("health-fall", "1")
            .ask("health-rise", "1"),
    );
    let is = |state: &str| lab.nodes[0].agent.backend(ROUTED_VIPS[0], &near)["state"] == state;
    for vip in ROUTED_VIPS {
        assert_eq!(connect(&lab.client, vip).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    wait_until("a probe to fail", || is("unhealthy"));
    drop(held);
    let listener = lab::wait_for("the port to be free", || {
        let listener = near
            .enter(|| Socket::new(Domain::IPV4, Type::STREAM, Some(IPPROTO_SCTP.into())))
            .unwrap();
        listener
            .bind(&SocketAddr::new(near.addresses[0], SERVER_PORT).into())
            .ok()
            .map(|()| listener)
    });
    listener.listen(128).unwrap();
    wait_until("a probe to pass", || is("healthy"));
}

#[test]
fn native() {
    associations_are_balanced_and_kept(Attach::Native);
}

#[test]
fn tc() {
    associations_are_balanced_and_kept(Attach::Tc);
}
