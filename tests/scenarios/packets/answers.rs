//! What a VIP answers by itself.

use std::net::{IpAddr, Ipv6Addr};

use lab::{
    Attach, VIPS,
    frames::{ETHERNET_LEN, Wire},
    programs::Fate,
    scenario,
};

use super::{Fixture, ROUTER_MAC};

#[scenario(both)]
fn what_no_backend_takes_is_refused(attach: Attach) {
    let fixture = Fixture::new(attach);
    for vip in VIPS {
        let by_family = |v4: (u8, u8, u32), v6| if vip.is_ipv4() { v4 } else { v6 };
        let wire = Wire { dst: (vip, 22).into(), ..fixture.request(vip) };
        let refused = |frame: &[u8], reason, answer| {
            fixture.assert_counted(0, frame, reason, Fate::Sent(answer))
        };
        let dropped =
            |frame: &[u8], reason| fixture.assert_counted(0, frame, reason, Fate::Dropped);

        let ((ping, ..), (pong, ..)) =
            (by_family((8, 0, 0), (128, 0, 0)), by_family((0, 0, 0), (129, 0, 0)));
        assert_eq!(
            fixture.arrive(&wire.icmp(ping, 0, 0x1234_0001, b"odd")),
            Fate::Sent(wire.answer().icmp(pong, 0, 0x1234_0001, b"odd"))
        );
        dropped(&wire.icmp(pong, 0, 0, b""), "icmp");

        refused(
            &wire.tcp("S", 100, 0, &[2, 4, 5, 180], b""),
            "closed_port",
            wire.answer().tcp("RA", 0, 101, &[], b""),
        );
        refused(
            &wire.tcp("SF", u32::MAX, 0, &[], b"abc"),
            "closed_port",
            wire.answer().tcp("RA", 0, 4, &[], b""),
        );
        refused(
            &wire.tcp("A", 100, 777, &[], &[0; 1000]),
            "closed_port",
            wire.answer().tcp("R", 777, 0, &[], b""),
        );
        dropped(&wire.tcp("R", 100, 0, &[], b""), "closed_port");

        let error = |(kind, code, rest), frame: &[u8], quoted: usize| {
            wire.answer().icmp(kind, code, rest, &frame[ETHERNET_LEN..][..quoted])
        };
        let (port, protocol, headers) = (
            by_family((3, 3, 0), (1, 4, 0)),
            by_family((3, 2, 0), (4, 1, 6)),
            wire.transport() - ETHERNET_LEN,
        );
        for (payload, quoted) in [(0, headers + 8), (7, headers + 12), (1200, 96)] {
            let datagram = wire.udp(&vec![9; payload]);
            refused(&datagram, "closed_port", error(port, &datagram, quoted));
        }
        let gre = wire.other(47, &[1; 8]);
        refused(&gre, "unknown_protocol", error(protocol, &gre, headers + 8));

        // An answer to a group would be an amplifier.
        let group: IpAddr = if vip.is_ipv4() { "224.0.0.1" } else { "ff02::1" }.parse().unwrap();
        let from_group = Wire { src: (group, 1).into(), ..wire };
        dropped(&from_group.udp(b""), "closed_port");
        dropped(&from_group.icmp(ping, 0, 0, b""), "icmp");
        assert_eq!(
            fixture.arrive(&Wire { dst_mac: [0xff; 6], ..fixture.request(vip) }.udp(b"")),
            Fate::Dropped
        );
    }
    assert!(fixture.lab.count(["drops", "other_mac"]) >= 2);
}

#[scenario(both)]
fn only_the_owner_answers_arp_and_ndp(attach: Attach) {
    let fixture = Fixture::with_both_agents(attach);
    let (mac, [IpAddr::V4(v4), IpAddr::V6(v6)]) = (fixture.macs[0], VIPS) else { unreachable!() };
    assert!(VIPS.iter().all(|&vip| fixture.lab.owner(vip).name() == "n1"));

    let arp =
        |to: [u8; 6], operation: u8, sender: ([u8; 6], [u8; 4]), target: ([u8; 6], [u8; 4])| {
            [
                &to[..],
                &sender.0,
                &[8, 6, 0, 1, 8, 0, 6, 4, 0, operation],
                &sender.0,
                &sender.1,
                &target.0,
                &target.1,
            ]
            .concat()
        };
    let router = (ROUTER_MAC, [192, 0, 2, 1]);
    let question = arp([0xff; 6], 1, router, ([0; 6], v4.octets()));
    assert_eq!(
        fixture.arrive(&question),
        Fate::Sent(arp(ROUTER_MAC, 2, (mac, v4.octets()), router))
    );

    let asking = |src: &str| {
        let (src, dst) = (src.parse().unwrap(), "[ff02::1:ff00:200]:0".parse().unwrap());
        Wire { src_mac: ROUTER_MAC, dst_mac: [0x33, 0x33, 0xff, 0, 2, 0], src, dst, hop_limit: 255 }
    };
    let solicit = |wire: Wire, target: Ipv6Addr, options: &[u8]| {
        wire.icmp(135, 0, 0, &[&target.octets(), options].concat())
    };
    let advertise = |wire: Wire, flags: u32| {
        Wire { src_mac: mac, src: (v6, 0).into(), ..wire }.icmp(
            136,
            0,
            flags << 24,
            &[&v6.octets()[..], &[2, 1], &mac].concat(),
        )
    };
    let neighbour = asking("[fe80::1]:0");
    for options in [&[1, 1, 2, 0, 0, 0, 0, 0x99][..], &[]] {
        assert_eq!(
            fixture.arrive(&solicit(neighbour, v6, options)),
            Fate::Sent(advertise(neighbour.answer(), 0x60))
        );
    }
    // A host that checks whether the address is free.
    let to_all = Wire {
        dst_mac: [0x33, 0x33, 0, 0, 0, 1],
        dst: "[ff02::1]:0".parse().unwrap(),
        ..neighbour
    };
    assert_eq!(
        fixture.arrive(&solicit(asking("[::]:0"), v6, &[])),
        Fate::Sent(advertise(to_all, 0x20))
    );

    for (node, frame) in [
        (1, question),
        (1, solicit(neighbour, v6, &[])),
        (0, arp([0xff; 6], 1, router, ([0; 6], [192, 0, 2, 11]))),
        (0, arp([0xff; 6], 1, (ROUTER_MAC, v4.octets()), ([0; 6], v4.octets()))),
        (0, solicit(neighbour, "2001:db8::11".parse().unwrap(), &[])),
        (0, solicit(Wire { hop_limit: 254, ..neighbour }, v6, &[])),
    ] {
        assert_eq!(fixture.ingress[node].run(&frame), Fate::Passed(frame.clone()));
    }
}
