//! DNAT of a flow on its backend's node.

use lab::{Attach, VIPS, frames::Wire, programs::Fate, scenario};

use super::Fixture;

/// A request as it arrives and as it is delivered; a reply as the backend sends it and as it
/// leaves.
pub fn wires(fixture: &Fixture, vip: std::net::IpAddr, port: u16) -> [Wire; 4] {
    let mut request = fixture.request(vip);
    request.src.set_port(port);
    let delivered = Wire { dst: fixture.backend(0, vip), ..request };
    [request, delivered, delivered.answer(), request.answer()]
}

#[scenario(both)]
fn a_connection_is_translated_both_ways(attach: Attach) {
    let fixture = Fixture::new(attach);
    for (vip, mss) in VIPS.into_iter().zip([1400_u16, 1360]) {
        let [high, low] = mss.to_be_bytes();
        // The MSS first, at an odd offset, behind another option, small enough, and absent.
        let options: [(&[u8], &[u8]); 5] = [
            (&[2, 4, 5, 180], &[2, 4, high, low]),
            (&[1, 2, 4, 5, 180, 1, 1, 1], &[1, 2, 4, high, low, 1, 1, 1]),
            (&[3, 3, 7, 1, 2, 4, 35, 0], &[3, 3, 7, 1, 2, 4, high, low]),
            (&[2, 4, 2, 24], &[2, 4, 2, 24]),
            (&[1, 1, 4, 2], &[1, 1, 4, 2]),
        ];
        for (port, (offered, clamped)) in (40_000..).zip(options) {
            let [request, delivered, reply, restored] = wires(&fixture, vip, port);
            let inward = |flags, seq, ack, payload: &[u8]| {
                assert_eq!(
                    fixture.arrive(&request.tcp(flags, seq, ack, &[], payload)),
                    Fate::Passed(delivered.tcp(flags, seq, ack, &[], payload))
                );
            };
            inward("S", 100, 0, b"");
            assert_eq!(
                fixture.egress.run(&reply.tcp("SA", 900, 101, offered, b"")),
                Fate::Passed(restored.tcp("SA", 900, 101, clamped, b""))
            );
            inward("A", 101, 901, b"odd length");
            inward("A", 111, 901, &[7; 1301]);
            assert_eq!(
                fixture.egress.run(&reply.tcp("FA", 901, 1412, &[], b"bye")),
                Fate::Passed(restored.tcp("FA", 901, 1412, &[], b"bye"))
            );
        }
    }
    fixture.lab.assert_no_drops_but(&[]);
}

#[scenario(both)]
fn a_datagram_keeps_its_checksums_meaning(attach: Attach) {
    let fixture = Fixture::new(attach);
    for vip in VIPS {
        let [request, delivered, reply, restored] = wires(&fixture, vip, 40_000);
        let checksum =
            |frame: &[u8]| [frame[request.transport() + 6], frame[request.transport() + 7]];
        // A payload that makes the translated sum zero, which is sent as 0xffff.
        let cancelling = checksum(&delivered.udp(&[0, 0]));
        assert_eq!(checksum(&delivered.udp(&cancelling)), [0xff; 2]);
        for payload in [&b""[..], b"x", &cancelling] {
            assert_eq!(fixture.arrive(&request.udp(payload)), Fate::Passed(delivered.udp(payload)));
            assert_eq!(
                fixture.egress.run(&reply.udp(payload)),
                Fate::Passed(restored.udp(payload))
            );
        }
    }
    let [request, delivered, reply, restored] = wires(&fixture, VIPS[0], 40_000);
    assert_eq!(
        fixture.arrive(&request.udp_without_checksum(b"x")),
        Fate::Passed(delivered.udp_without_checksum(b"x"))
    );
    assert_eq!(
        fixture.egress.run(&reply.udp_without_checksum(b"x")),
        Fate::Passed(restored.udp_without_checksum(b"x"))
    );

    // Ethernet pads a short frame.
    let padded = |wire: Wire| [wire.udp(b"x"), vec![0; 17]].concat();
    assert_eq!(fixture.arrive(&padded(request)), Fate::Passed(padded(delivered)));
}

#[scenario(both)]
fn only_the_real_handshake_counts(attach: Attach) {
    let fixture = Fixture::new(attach);
    for vip in VIPS {
        let [request, delivered, reply, restored] = wires(&fixture, vip, 40_000);
        let segment = |wire: Wire, flags, seq, ack| wire.tcp(flags, seq, ack, &[], b"");
        let assert_unknown = |frame: Vec<u8>| {
            let asked = || fixture.lab.count(["flow_events", "asked"]);
            let before = asked();
            assert!(
                matches!(fixture.arrive(&frame), Fate::Sent(query) if query.ends_with(&frame[14..]))
            );
            assert_eq!(asked(), before + 1);
        };
        let established = || fixture.lab.count(["flow_events", "established"]);
        let before = established();

        // Someone who forges the source cannot see the SYN-ACK, before it is sent or after.
        fixture.arrive(&segment(request, "S", 100, 0));
        assert_unknown(segment(request, "A", 101, 101));
        fixture.egress.run(&segment(reply, "SA", 900, 101));
        assert_unknown(segment(request, "A", 101, 555));
        assert_eq!(established(), before);
        assert_eq!(
            fixture.arrive(&segment(request, "A", 101, 901)),
            Fate::Passed(segment(delivered, "A", 101, 901))
        );
        assert_eq!(established(), before + 1);

        // A stray SYN does not disturb the connection.
        fixture.arrive(&segment(request, "S", 7_000_000, 0));
        assert_eq!(
            fixture.egress.run(&segment(reply, "A", 901, 101)),
            Fate::Passed(segment(restored, "A", 901, 101))
        );
        assert_eq!(
            fixture.arrive(&segment(request, "A", 101, 901)),
            Fate::Passed(segment(delivered, "A", 101, 901))
        );

        // A SYN-ACK that answers another SYN is someone else's connection, and so is what follows.
        for foreign in
            [segment(reply, "SA", 5, 3_000_000_000), segment(reply, "A", 6, 3_000_000_000)]
        {
            assert_eq!(fixture.egress.run(&foreign), Fate::Passed(foreign.clone()));
        }
    }
}

#[scenario(both)]
fn an_ended_connection_claims_only_its_own_last_segments(attach: Attach) {
    let fixture = Fixture::new(attach);
    let [request, delivered, reply, _] = wires(&fixture, VIPS[0], 40_000);
    let segment = |wire: Wire, flags, seq, ack| wire.tcp(flags, seq, ack, &[], b"");
    let is_claimed = |seq| {
        fixture.arrive(&segment(request, "A", seq, 901))
            == Fate::Passed(segment(delivered, "A", seq, 901))
    };
    let far = 2_000_000_000;
    fixture.arrive(&segment(request, "S", 100, 0));
    fixture.egress.run(&segment(reply, "SA", 900, 101));
    assert!(is_claimed(101) && is_claimed(far));

    // A blind reset ends nothing.
    fixture.arrive(&segment(request, "R", far, 0));
    assert!(is_claimed(far));

    fixture.arrive(&segment(request, "FA", 101, 901));
    fixture.egress.run(&segment(reply, "FA", 901, 102));
    assert!(is_claimed(102) && !is_claimed(far));
}

/// That happens when another node announces a new VIP a moment before this one has it.
#[scenario(both)]
fn a_hosts_flow_that_once_came_from_outside_is_not_trapped(attach: Attach) {
    let fixture = Fixture::new(attach);
    let (host, vip) = (&fixture.lab.nodes[0], VIPS[0]);
    let returning = Wire { src: (host.address_like(vip), 5000).into(), ..fixture.request(vip) };
    fixture.arrive(&returning.udp(b"!"));
    assert_eq!(host.udp_from(5000, returning.dst).greet().unwrap().pod, fixture.pods[0].name);
}
