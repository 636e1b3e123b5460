//! Holds the fragments that the slow path makes against those of an independent library.

use etherparse::{
    EtherType, Ethernet2Header, IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions,
    Ipv6FragmentHeader, Ipv6Header, Ipv6RawExtHeader,
};
use proptest::{collection::vec, prelude::*, sample::select};

use super::split::split;
use crate::fuzz::{damaged, quick};

const IP: usize = Ethernet2Header::LEN;

/// A fragment, or in IPv4 perhaps a whole packet.
#[derive(Clone, Debug)]
struct Piece {
    is_v4: bool,
    has_options: bool,
    protocol: IpNumber,
    /// In units of eight bytes.
    offset: u16,
    has_more: bool,
    payload: Vec<u8>,
}

impl Piece {
    /// As an independent library writes it.
    fn frame(&self) -> Vec<u8> {
        let Self { protocol, has_more, .. } = *self;
        let offset = IpFragOffset::try_new(self.offset).unwrap();
        let mut headers = if self.is_v4 {
            let mut header = Ipv4Header::new(0, 64, protocol, [1; 4], [2; 4]).unwrap();
            (header.dont_fragment, header.more_fragments) = (false, has_more);
            (header.identification, header.fragment_offset) = (7, offset);
            header.options = vec![1; 8 * usize::from(self.has_options)][..].try_into().unwrap();
            IpHeaders::Ipv4(header, Default::default())
        } else {
            let padding = Ipv6RawExtHeader::new_raw(protocol, &[1, 4, 0, 0, 0, 0]).unwrap();
            let extensions = Ipv6Extensions {
                hop_by_hop_options: self.has_options.then_some(padding),
                fragment: Some(Ipv6FragmentHeader::new(protocol, offset, has_more, 7)),
                ..Default::default()
            };
            IpHeaders::Ipv6(Ipv6Header::default(), extensions)
        };
        headers.set_next_headers(protocol);
        headers.set_payload_len(self.payload.len()).unwrap();
        let ether_type = if self.is_v4 { EtherType::IPV4 } else { EtherType::IPV6 };
        let mut frame = Ethernet2Header { ether_type, ..Default::default() }.to_bytes().to_vec();
        headers.write(&mut frame).unwrap();
        [frame, self.payload.clone()].concat()
    }
}

fn pieces() -> impl Strategy<Value = Piece> {
    let protocol = select(&[IpNumber::TCP, IpNumber::UDP, IpNumber::SCTP, IpNumber::ICMP]);
    // Other bytes might look like a checksum that is left to the device, and be changed.
    let payload = vec(0x60..0x80u8, 1..300);
    let held = (any::<[bool; 3]>(), protocol, prop_oneof![Just(0), 0..8_000u16], payload);
    held.prop_map(|([is_v4, has_options, has_more], protocol, offset, payload)| Piece {
        is_v4,
        has_options,
        protocol,
        offset,
        has_more,
        payload,
    })
}

proptest! {
    #![proptest_config(quick(1_000))]

    #[test]
    fn the_pieces_are_those_that_a_sender_would_have_made(whole in pieces(), mtu in 0..200usize) {
        let headers = whole.frame().len() - IP - whole.payload.len();
        let units = mtu.saturating_sub(headers) / 8;
        let piece = |(index, part): (usize, &[u8])| Piece {
            offset: whole.offset + (index * units) as u16,
            has_more: whole.has_more || (index + 1) * units * 8 < whole.payload.len(),
            payload: part.into(),
            ..whole.clone()
        }.frame();
        let expected = (units > 0).then(|| whole.payload.chunks(units * 8).enumerate().map(piece).collect());
        prop_assert_eq!(split(&whole.frame(), mtu), expected);
    }

    #[test]
    fn a_damaged_packets_pieces_fit_too(
        frame in damaged(pieces().prop_map(|piece| Piece { payload: vec![7; 30], ..piece }.frame())),
        mtu in 0..100usize,
    ) {
        prop_assert!(split(&frame, mtu).iter().flatten().all(|piece| piece.len() <= IP + mtu));
    }
}
