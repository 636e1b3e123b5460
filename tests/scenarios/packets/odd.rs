//! Truncated and odd frames: dropped by name if they are ours, and untouched if not.

use std::net::IpAddr;

use lab::{
    Attach, ROUTED_VIPS, VIPS,
    frames::{ETHERNET_LEN, Wire, fragments, with_options},
    programs::Fate,
    scenario,
};

use super::Fixture;

/// Frames with a fault each, and the name of that fault.
fn faulty(wire: Wire) -> Vec<(Vec<u8>, &'static str)> {
    let (syn, ip, transport) = (wire.tcp("S", 1, 0, &[], b"data"), ETHERNET_LEN, wire.transport());
    let with = |at: usize, bytes: &[u8]| {
        let mut frame = syn.clone();
        frame[at..][..bytes.len()].copy_from_slice(bytes);
        frame
    };
    let mut frames = if wire.src.is_ipv4() {
        vec![
            (with(ip, &[0x44]), "malformed"),
            (with(ip, &[0x65]), "malformed"),
            (with(ip, &[0x4f]), "malformed"),
            (with(ip + 2, &[0, 39]), "malformed"),
            (with(ip + 2, &[0, 45]), "malformed"),
        ]
    } else {
        vec![
            (with(ip, &[0x40]), "malformed"),
            (with(ip + 4, &[0, 19]), "malformed"),
            (with(ip + 4, &[0, 25]), "malformed"),
            // A route with a segment left, and options longer than anyone needs.
            (wire.other(43, &[6, 0, 4, 1, 0, 0, 0, 0]), "ip_options"),
            (wire.other(60, &[6, 40, 1, 4, 0, 0, 0, 0]), "ip_options"),
        ]
    };
    // A first fragment must hold the whole TCP header (RFC 1858, RFC 7112).
    frames.push((fragments(&syn, 1, 16).remove(0), "malformed"));
    frames.extend([[0x40], [0xf0]].map(|offset| (with(transport + 12, &offset), "malformed")));
    for whole in [syn.clone(), wire.udp(b"data"), wire.icmp(8, 0, 0, b"data")] {
        frames.extend(
            (transport..whole.len()).step_by(3).map(|len| (whole[..len].to_vec(), "malformed")),
        );
    }
    frames
}

#[scenario(both)]
fn odd_packets_for_a_vip_are_dropped_by_name(attach: Attach) {
    let fixture = Fixture::new(attach);
    for vip in [VIPS[0], ROUTED_VIPS[1]] {
        for (frame, reason) in faulty(fixture.request(vip)) {
            fixture.assert_counted(0, &frame, reason, Fate::Dropped);
        }
    }
}

#[scenario(both)]
fn all_other_traffic_passes_untouched(attach: Attach) {
    let fixture = Fixture::new(attach);
    let mut frames = Vec::new();
    for vip in VIPS {
        let to = |address: IpAddr| Wire { dst: (address, 80).into(), ..fixture.request(vip) };
        let from_the_vip = Wire { dst_mac: fixture.macs[0], ..fixture.request(vip).answer() };
        for wire in [
            to(fixture.lab.nodes[0].address_like(vip)),
            to(fixture.pods[0].address_like(vip)),
            from_the_vip,
        ] {
            frames.extend([
                wire.tcp("SA", 1, 2, &[2, 4, 35, 0], b""),
                wire.udp(b"x"),
                wire.icmp(8, 0, 0, b""),
                wire.other(132, &[0; 12]),
            ]);
            frames.push(with_options(&wire.udp(b"x")));
            frames.extend(fragments(&wire.udp(&[7; 100]), 2, 48).into_iter().rev());
            frames.extend(fragments(&wire.udp(&[7; 100]), 3, 48));
            let quote = &wire.answer().udp(b"x")[ETHERNET_LEN..];
            frames.push(wire.icmp(if vip.is_ipv4() { 3 } else { 1 }, 3, 0, quote));
            frames.extend(faulty(wire).into_iter().map(|(frame, _)| frame));
        }

        // For a VIP, but cut before that can be told, in a VLAN, or under another EtherType.
        let ours = fixture.request(vip).udp(b"x");
        frames.extend(
            (ETHERNET_LEN..fixture.request(vip).transport()).map(|len| ours[..len].to_vec()),
        );
        frames.push([&ours[..12], &[0x81, 0, 0, 200], &ours[12..]].concat());
        frames.push([&ours[..12], &[0x88, 0xb5], &ours[14..]].concat());
    }
    let IpAddr::V4(v4) = VIPS[0] else { unreachable!() };
    frames
        .push(Wire { dst: (v4.to_ipv6_mapped(), 80).into(), ..fixture.request(VIPS[1]) }.udp(b"x"));
    frames.push([&[0xff; 12][..], &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1]].concat());

    for frame in frames {
        for hook in [&fixture.ingress[0], &fixture.egress] {
            match hook.try_run(&frame) {
                Some(fate) => assert_eq!(fate, Fate::Passed(frame.clone())),
                None => assert!(
                    frame.len() < ETHERNET_LEN + 40,
                    "only tc refuses to run, and only a cut IP header"
                ),
            }
        }
    }
    fixture.lab.assert_no_drops_but(&[]);
}
