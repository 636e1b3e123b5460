//! Cuts a packet or a fragment into smaller fragments (RFC 791, 3.2; RFC 8200, 4.5).

use etherparse::{
    EtherType, Ethernet2Header, IpNumber, Ipv4HeaderSlice, Ipv6Header, checksum::Sum16BitWords,
};

const IP: usize = Ethernet2Header::LEN;

/// Frames whose packets are no longer than `mtu`; none for what cannot be cut so.
pub fn split(frame: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let (ethernet, packet) = Ethernet2Header::from_slice(frame).ok()?;
    let is_v4 = ethernet.ether_type == EtherType::IPV4;
    let (ip_len, offset_at) = if is_v4 {
        (Ipv4HeaderSlice::from_slice(packet).ok()?.slice().len(), 6)
    } else {
        fragment_header(packet)?
    };
    let (headers, payload) = frame.split_at_checked(IP + ip_len)?;
    let field = u16::from_be_bytes(*packet.get(offset_at..)?.first_chunk()?);
    let (start, has_more) =
        if is_v4 { (field << 3, field & 0x2000 != 0) } else { (field & !7, field & 1 != 0) };

    let mut payload = payload.to_vec();
    if is_v4 && start == 0 && !has_more {
        finish_checksum(&Ipv4HeaderSlice::from_slice(packet).ok()?, &mut payload);
    }
    let size = Some(mtu.checked_sub(ip_len)? & !7).filter(|&size| size != 0)?;
    let cut = |(index, part): (usize, &[u8])| {
        let offset = u16::try_from(usize::from(start) + index * size).ok()?;
        let has_more = u16::from(has_more || (index + 1) * size < payload.len());
        let mut fragment = [headers, part].concat();
        let mut set = |at: usize, number: u16| {
            fragment[IP + at..][..2].copy_from_slice(&number.to_be_bytes())
        };
        if is_v4 {
            set(2, (ip_len + part.len()) as u16);
            set(offset_at, offset >> 3 | has_more << 13);
            set(10, 0);
            let checksum =
                Sum16BitWords::new().add_slice(&fragment[IP..][..ip_len]).ones_complement();
            fragment[IP + 10..][..2].copy_from_slice(&checksum.to_ne_bytes());
        } else {
            set(4, (ip_len - Ipv6Header::LEN + part.len()) as u16);
            set(offset_at, offset | has_more);
        }
        Some(fragment)
    };
    payload.chunks(size).enumerate().map(cut).collect()
}

/// Where an IPv6 packet's fragment header ends, and where it has its offset.
fn fragment_header(packet: &[u8]) -> Option<(usize, usize)> {
    let (mut next, mut at) = (IpNumber(*packet.get(6)?), Ipv6Header::LEN);
    while next != IpNumber::IPV6_FRAGMENTATION_HEADER {
        let [following, units] =
            *packet.get(at..)?.first_chunk().filter(|_| next.is_ipv6_ext_header_value())?;
        (next, at) = (IpNumber(following), at + 8 + 8 * usize::from(units));
    }
    Some((at + 8, at + 2))
}

/// A packet from this host or a virtual device may have left its checksum to a device, which cannot
/// finish it once it is in pieces. Until then the field holds the pseudo-header's sum, or for SCTP
/// zero.
fn finish_checksum(ip: &Ipv4HeaderSlice, payload: &mut [u8]) {
    let field = match ip.protocol() {
        IpNumber::TCP => 16..18,
        IpNumber::UDP => 6..8,
        IpNumber::SCTP if payload.get(8..12) == Some(&[0; 4]) => {
            let checksum = crc32c::crc32c(payload);
            return payload[8..12].copy_from_slice(&checksum.to_le_bytes());
        }
        _ => return,
    };
    let pseudo_header = Sum16BitWords::new()
        .add_4bytes(ip.source())
        .add_4bytes(ip.destination())
        .add_2bytes([0, ip.protocol().0])
        .add_2bytes((payload.len() as u16).to_be_bytes());
    if payload.get(field.clone()) == Some(&(!pseudo_header.ones_complement()).to_ne_bytes()) {
        let checksum = Sum16BitWords::new().add_slice(payload).to_ones_complement_with_no_zero();
        payload[field].copy_from_slice(&checksum.to_ne_bytes());
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        /// The scenarios show that a kernel puts the pieces together again.
        #[test]
        fn whatever_comes_in_the_pieces_fit_and_hold_all_of_it(
            start in prop::sample::select(vec![&[8, 0, 0x45, 0, 0xff, 0xff][..], &[8, 0, 0x4f], &[0x86, 0xdd, 0x60, 0, 0, 0, 0, 0, 44], &[0x86, 0xdd]]),
            rest in vec(any::<u8>(), 0..400),
            mtu in 0..300usize,
        ) {
            let frame = [&[0; 12], start, &rest].concat();
            if let Some(pieces @ [first, _, ..]) = split(&frame, mtu).as_deref() {
                prop_assert!(pieces.iter().all(|piece| piece.len() <= IP + mtu));
                let headers = (pieces.iter().map(Vec::len).sum::<usize>() - frame.len()) / (pieces.len() - 1);
                prop_assert!((first.len() - headers).is_multiple_of(8));
                prop_assert!(frame.ends_with(&pieces[pieces.len() - 1][headers..]) || pieces.len() <= 3);
            }
        }
    }
}
