//! Options, fragments, ICMP errors and SCTP are translated like any other packet.

use lab::{
    Attach, Service, VIPS,
    frames::{ETHERNET_LEN, Wire, fragments, with_options},
    programs::Fate,
    scenario,
};

use super::{Fixture, delivery::wires};

/// The frames of one datagram.
type Shape = fn(Wire) -> Vec<Vec<u8>>;

#[scenario(both)]
fn options_and_fragments_are_kept(attach: Attach) {
    let fixture = Fixture::new(attach);
    let shapes: [Shape; 3] = [
        |wire| vec![with_options(&wire.udp(b"data"))],
        |wire| fragments(&wire.udp(&[7; 200]), 1, 96),
        |wire| {
            fragments(&wire.udp(&[8; 200]), 2, 96).iter().map(|part| with_options(part)).collect()
        },
    ];
    for vip in VIPS {
        let [request, delivered, reply, restored] = wires(&fixture, vip, 40_000);
        for shape in shapes {
            for (hook, from, to) in
                [(&fixture.ingress[0], request, delivered), (&fixture.egress, reply, restored)]
            {
                let fates: Vec<_> = shape(from).iter().map(|frame| hook.run(frame)).collect();
                assert_eq!(fates, Vec::from_iter(shape(to).into_iter().map(Fate::Passed)));
            }
        }
        let syn = |wire: Wire| with_options(&wire.tcp("S", 100, 0, &[], b""));
        assert_eq!(fixture.arrive(&syn(request)), Fate::Passed(syn(delivered)));

        let closed = Wire { dst: (vip, 22).into(), ..request };
        fixture.assert_counted(
            0,
            &syn(closed),
            "closed_port",
            Fate::Sent(closed.answer().tcp("RA", 0, 101, &[], b"")),
        );
    }
    assert_eq!(
        fixture.lab.count(["flow_events", "parked"]),
        0,
        "what comes in order and fits needs no agent"
    );
}

#[scenario(both)]
fn an_error_is_translated_with_its_quote(attach: Attach) {
    let fixture = Fixture::new(attach);
    for vip in VIPS {
        let [request, delivered, reply, restored] = wires(&fixture, vip, 40_000);
        let error = |wire: Wire, about: Wire| {
            let (kind, code) = if vip.is_ipv4() { (3, 4) } else { (2, 0) };
            wire.icmp(kind, code, 1280, &about.udp_without_checksum(b"data")[ETHERNET_LEN..])
        };
        let from =
            |host: &lab::Netns, wire| Wire { src: (host.address_like(vip), 0).into(), ..wire };
        let (router, node) = (&fixture.lab.router, &fixture.lab.nodes[0]);
        fixture.arrive(&request.udp(b"data"));

        assert_eq!(
            fixture.arrive(&error(from(router, request), restored)),
            Fate::Passed(error(from(router, delivered), reply))
        );
        for sender in [reply, from(node, reply)] {
            assert_eq!(
                fixture.egress.run(&error(sender, delivered)),
                Fate::Passed(error(restored, request))
            );
        }

        // It opens no flow, and is never answered.
        let [_, _, _, unknown] = wires(&fixture, vip, 40_001);
        let is_dropped = || fixture.arrive(&error(request, unknown)) == Fate::Dropped;
        assert!(is_dropped() && fixture.lab.count(["drops", "unknown_flow"]) > 0);
        fixture.assert_counted(0, &error(request, reply), "icmp", Fate::Dropped);
    }
}

#[scenario(both)]
fn a_client_cannot_write_its_own_proxy_header(attach: Attach) {
    let fixture = Fixture::new(attach);
    fixture.lab.apply(&Service::web(&fixture.pods[..1]).ask("proxy-protocol", "v2"));
    // XDP leaves a connection to tc until the backend has its header.
    let hook = fixture.lab.nodes[0].ingress(Attach::Tc);
    for (vip, gap) in VIPS.into_iter().zip([28, 52]) {
        let [request, delivered, reply, restored] = wires(&fixture, vip, 40_000);
        let segment = |wire: Wire, flags, seq, ack| wire.tcp(flags, seq, ack, &[], b"");
        let forged =
            |syn: u32| request.tcp("A", syn + 1 - gap, 901, &[], &vec![b'x'; gap as usize]);
        let open = |syn: u32| {
            let first = segment(request, "S", syn, 0);
            if attach == Attach::Native {
                assert_eq!(fixture.arrive(&first), Fate::Passed(first.clone()));
            }
            assert_eq!(hook.run(&first), Fate::Passed(segment(delivered, "S", syn - gap, 0)));
        };
        let answer = |syn: u32| fixture.egress.run(&segment(reply, "SA", 900, syn + 1 - gap));
        open(1000);
        assert_eq!(answer(1000), Fate::Passed(segment(restored, "SA", 900, 1001)));
        assert_eq!(hook.run(&forged(1000)), Fate::Dropped);
        assert_eq!(hook.run(&fragments(&forged(1000), 1, 32)[0]), Fate::Dropped);
        assert!(
            matches!(hook.run(&segment(request, "A", 1001, 901)), Fate::Passed(header) if header.len() == forged(1000).len())
        );
        assert_eq!(hook.run(&forged(1000)), Fate::Dropped);
        fixture.egress.run(&segment(reply, "A", 901, 1001));

        // Nor by way of that connection's flow entry, once a second SYN has displaced the new one's.
        open(2000);
        open(3000);
        answer(2000);
        assert!(!matches!(hook.run(&forged(2000)), Fate::Passed(_)));
    }
}

/// One chunk, whose first word is `value`.
pub fn sctp(wire: Wire, tag: u32, kind: u8, value: u32, len: usize) -> Vec<u8> {
    let ports = [wire.src.port(), wire.dst.port()].map(u16::to_be_bytes).concat();
    let chunk =
        [&[kind, 0][..], &(len as u16 + 8).to_be_bytes(), &value.to_be_bytes(), &vec![5; len]]
            .concat();
    let mut packet = [&ports[..], &tag.to_be_bytes(), &[0; 4], &chunk].concat();
    let checksum = crc32c::crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    wire.other(132, &packet)
}

/// The virtual machine's scenarios have real sockets.
#[scenario(both)]
fn sctp_keeps_a_right_checksum(attach: Attach) {
    let fixture = Fixture::new(attach);
    fixture.lab.apply(&Service::web(&fixture.pods[..1]).over("SCTP"));
    let (client_tag, backend_tag) = (0x1111, 0x2222);
    for vip in VIPS {
        let [request, delivered, reply, restored] = wires(&fixture, vip, 40_000);
        let (inward, outward) =
            ((&fixture.ingress[0], request, delivered), (&fixture.egress, reply, restored));
        for ((hook, from, to), tag, kind, value, len) in [
            (inward, 0, 1, client_tag, 12),
            (outward, client_tag, 2, backend_tag, 200),
            (inward, backend_tag, 10, 0, 188),
            (outward, client_tag, 0, 0, 1400),
        ] {
            assert_eq!(
                hook.run(&sctp(from, tag, kind, value, len)),
                Fate::Passed(sctp(to, tag, kind, value, len))
            );
        }
    }
    assert_eq!(fixture.lab.count(["flow_events", "established"]), 2);
}
