//! NAT of an ICMP error, and the other way round of the packet that it quotes (RFC 5508, 4.2).

use super::{
    encap, headers,
    icmp::ICMP_CHECK,
    nat::{addresses, ports},
};
use crate::{packet::Packet, sys::prelude::*};

subprogram!(pub translate_error(frame, packet: &Packet, entry: &FlowEntry) -> Result);

/// The quote's own TCP or UDP checksum stays: it may be cut off, and nobody checks it.
#[inline(always)]
fn translate_error(frame: impl Frame, packet: &Packet, entry: &FlowEntry) -> Result {
    let (family, from, to) = (packet.family, &packet.tuple, &entry.to);
    encap::decapsulate(frame, packet)?;

    // A router outside keeps its address. Whoever answers from inside does so as the VIP.
    let old = headers::source(frame, IP, family)?;
    let sender = if packet.is_reply() || old == from.src { &to.src } else { &old };
    let outer = Sum::addr(sender) + Sum::addr(&to.dst) - Sum::addr(&old) - Sum::addr(&from.dst);
    headers::set_addresses(frame, IP, family, [sender, &to.dst], outer)?;

    let (quote, inner) = (packet.transport() + ICMP_LEN, addresses(to) - addresses(from));
    headers::set_addresses(frame, quote, family, [&to.dst, &to.src], inner)?;
    let transport = quote + u32::from(packet.quoted_ip_len);
    frame.write(transport, [to.dst_port.to_wire(), to.src_port.to_wire()])?;
    let mut body = ports(to) - ports(from);

    if packet.is_reply() && entry.header != Version::NONE {
        // The client believes an error only if it quotes a number that the client has sent.
        let seq = u32::from_be(frame.read(transport + 4)?);
        let own = seq.wrapping_add(entry.header_len.into());
        if own.wrapping_sub(entry.syn) <= 1 {
            frame.write(transport + 4, own.to_be())?;
            body = body + Sum::number(own) - Sum::number(seq);
        }
    }

    // In IPv4, the quoted header's checksum has made up for its addresses, and ICMP's covers no
    // others.
    let (pseudo_header, body) =
        if family.is_v4() { (Sum::ZERO, body) } else { (outer, body + inner) };
    let change = ChecksumDelta { family, pseudo_header, body, optional: false };
    frame.update_checksum(packet.transport() + ICMP_CHECK as u32, change)
}
