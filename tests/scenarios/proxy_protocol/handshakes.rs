//! The header arrives once, whole and first, whatever is lost while a connection opens.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use lab::{Attach, Lab, Netns, PORT, Pod, ROUTED_VIPS, Service, scenario};
use nix::libc::MSG_FASTOPEN;
use socket2::{Domain, SockRef, Socket, Type};

use super::SERVER_PORT;

/// The backend is on n2.
struct Rig {
    lab: Lab,
    backend: Pod,
    listener: TcpListener,
    version: &'static str,
}

impl Rig {
    fn new(attach: Attach) -> Self {
        let lab = Lab::start(lab::Config { nodes: 2, ..attach.into() });
        let [backend] = lab.pods([1]);
        // Lets every listener take Fast Open.
        backend.sysctl("ipv4/tcp_fastopen", "0x402");
        lab.route_vips_to(0);
        let mut rig = Self { listener: backend.listen(SERVER_PORT), lab, backend, version: "" };
        rig.speak("v1");
        rig
    }

    fn speak(&mut self, version: &'static str) {
        let service = Service::web([&self.backend]).at("web", ROUTED_VIPS).to_port(SERVER_PORT);
        let service = service.ask("health-protocol", "none");
        self.lab.apply(&if version.is_empty() {
            service
        } else {
            service.ask("proxy-protocol", version)
        });
        self.version = version;
    }

    fn header(&self, client: SocketAddr, vip: IpAddr) -> Vec<u8> {
        let (from, port) = (client.ip(), client.port());
        if self.version.is_empty() {
            return Vec::new();
        }
        if self.version == "v1" {
            return format!(
                "PROXY TCP{} {from} {vip} {port} {PORT}\r\n",
                if vip.is_ipv4() { 4 } else { 6 }
            )
            .into();
        }
        let addresses = match (from, vip) {
            (IpAddr::V4(from), IpAddr::V4(vip)) => {
                [&[0x11, 0, 12][..], &from.octets(), &vip.octets()].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(vip)) => {
                [&[0x21, 0, 36][..], &from.octets(), &vip.octets()].concat()
            }
            _ => unreachable!(),
        };
        [&b"\r\n\r\n\0\r\nQUIT\n\x21"[..], &addresses, &port.to_be_bytes(), &PORT.to_be_bytes()]
            .concat()
    }

    /// The client sends `request` and closes its side or, with none, waits for the server to speak.
    fn converse(&self, mut stream: TcpStream, sent: &[u8], request: Option<&[u8]>, case: &str) {
        let header = self.header(stream.local_addr().unwrap(), stream.peer_addr().unwrap().ip());
        let listener = &self.listener;
        thread::scope(|scope| {
            scope.spawn(|| {
                let (mut accepted, _) = listener.accept().expect(case);
                let (mut first, mut rest) = (vec![0; header.len()], Vec::new());
                accepted
                    .read_exact(&mut first)
                    .and_then(|()| accepted.write_all(b"hello"))
                    .expect(case);
                assert_eq!(first, header, "{case}");
                accepted.read_to_end(&mut rest).expect(case);
                assert!(rest == [sent, request.unwrap_or_default()].concat(), "{case}");
            });
            if let Some(request) = request {
                stream
                    .write_all(request)
                    .and_then(|()| stream.shutdown(Shutdown::Write))
                    .expect(case);
            }
            let mut greeting = [0; 5];
            stream.read_exact(&mut greeting).expect(case);
            assert_eq!(&greeting, b"hello");
            drop(stream);
        });
    }
}

/// Drops the first packet that matches, while `work` runs.
fn losing(host: &Netns, hook: &str, matching: &str, work: impl FnOnce()) {
    host.nft(&format!(
        "table inet loss {{ chain once {{ type filter hook {hook} priority 0; {matching} limit rate 1/day burst 1 packets counter drop; }}; }}\n"
    ));
    work();
    assert!(
        host.run("nft list table inet loss").contains("packets 1 "),
        "nothing was lost: {matching}"
    );
    host.nft("delete table inet loss\n");
}

#[scenario(native)]
fn every_loss_is_made_good(attach: Attach) {
    let mut rig = Rig::new(attach);
    let large: Vec<_> = (0..100_000).map(|index| (index % 251) as u8).collect();
    for (version, vips) in [("v1", ROUTED_VIPS), ("v2", [ROUTED_VIPS[1], ROUTED_VIPS[0]])] {
        rig.speak(version);
        let (router, backend) = (&rig.lab.router, &rig.backend.netns);
        // Where a packet is lost, which, and whether a server that keeps no state can get over it.
        let losses = [
            (router, "forward", "tcp dport 80 tcp flags == ack", true),
            (router, "forward", "tcp sport 80 tcp flags == syn | ack", true),
            (backend, "input", "tcp dport 9000 tcp flags & psh == psh", false),
            (backend, "output", "tcp sport 9000 tcp flags == ack", true),
        ];
        for cookies in [false, true] {
            backend.sysctl("ipv4/tcp_syncookies", if cookies { "2" } else { "0" });
            for (turn, request) in
                [Some(&b"hi"[..]), Some(&large), Some(b""), None].into_iter().enumerate()
            {
                let talk = |vip, loss: &str| {
                    let case = format!(
                        "{version} to {vip}, cookies {cookies}, {:?} bytes, losing {loss}",
                        request.map(<[u8]>::len)
                    );
                    rig.converse(rig.lab.client.dial(vip).unwrap(), b"", request, &case);
                };
                for (entry, vip) in
                    [0, 1].into_iter().flat_map(|entry| vips.map(|vip| (entry, vip)))
                {
                    rig.lab.route_vips_to(entry);
                    talk(vip, "nothing");
                }
                rig.lab.route_vips_to(0);
                for (index, (host, hook, matching, needs_no_state)) in
                    losses.into_iter().enumerate()
                {
                    // With cookies, nobody repeats a silent client's ACK, header or no header.
                    if !cookies || (needs_no_state && (request.is_some() || index != 0)) {
                        losing(host, hook, matching, || talk(vips[turn % 2], matching));
                    }
                }
            }
        }
    }
    assert!(rig.backend.kernel_count("SyncookiesRecv") > 0);
    assert_eq!(rig.backend.kernel_count("CsumErrors"), 0);
    rig.lab.assert_no_drops_but(&["unknown_flow", "before_header"]);
}

#[scenario(both)]
fn the_header_goes_with_its_annotation(attach: Attach) {
    let mut rig = Rig::new(attach);
    for version in ["v1", "", "v2", ""] {
        rig.speak(version);
        for vip in ROUTED_VIPS {
            rig.converse(rig.lab.client.dial(vip).unwrap(), b"", Some(b"only this"), version);
        }
    }
}

#[scenario(native)]
fn fast_open_falls_back(attach: Attach) {
    let rig = Rig::new(attach);
    // The first connection fetches a cookie, and the second has data in its SYN.
    for vip in ROUTED_VIPS.into_iter().flat_map(|vip| [vip; 2]) {
        let to = SocketAddr::new(vip, PORT);
        let socket = rig
            .lab
            .client
            .enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None))
            .unwrap();
        socket.set_read_timeout(Some(lab::PATIENCE)).unwrap();
        socket.send_to_with_flags(b"early", &to.into(), MSG_FASTOPEN).unwrap();
        rig.converse(socket.into(), b"early", Some(b" and late"), "Fast Open");
    }
    assert_eq!(
        rig.lab.client.kernel_count("FastOpenActiveFail"),
        2,
        "SYNs whose data was not taken"
    );
}

#[scenario(tc)]
fn a_refusal_reaches_the_client(attach: Attach) {
    let rig = Rig::new(attach);
    for vip in ROUTED_VIPS {
        let stream = rig.lab.client.dial(vip).unwrap();
        let (mut accepted, _) = rig.listener.accept().unwrap();
        SockRef::from(&stream).set_linger(Some(Default::default())).unwrap();
        drop(stream);
        assert_eq!(
            accepted.read_to_end(&mut Vec::new()).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
    for refusal in ["tcp reset", "icmpx port-unreachable"] {
        rig.backend.nft(&format!(
            "flush ruleset\ntable inet closed {{ chain input {{ type filter hook input priority 0; tcp dport 9000 reject with {refusal}; }}; }}\n"
        ));
        for vip in ROUTED_VIPS {
            assert_eq!(
                rig.lab.client.dial(vip).unwrap_err().kind(),
                ErrorKind::ConnectionRefused,
                "{refusal}"
            );
        }
    }
}
