//! Turns a packet into the VIP's own answer to it: an ICMP echo reply or error, or a TCP reset.

use super::{
    encap,
    headers::{self, Ip, sum_of},
};
use crate::{
    packet::{Form, Packet},
    sys::prelude::*,
};

subprogram!(pub echo_reply(frame, packet: &Packet) -> Result);
subprogram!(pub rejection(frame, packet: &Packet, reason: Reason, mtu: u32) -> bool);

/// How much of a packet an ICMP error quotes at most: enough for its headers and, with QUIC, the
/// connection's identifier.
const QUOTE_WORDS: u32 = 24;

pub const ICMP_CHECK: usize = offset_of!(Icmpv4Hdr, check);

#[inline(always)]
fn echo_request(family: Family) -> u8 {
    if family.is_v4() { 8 } else { 128 }
}

#[inline(always)]
pub fn is_ping(packet: &Packet) -> bool {
    packet.is_icmp()
        && packet.flags == echo_request(packet.family)
        && packet.tuple.src.names_one_host()
}

#[inline(always)]
fn echo_reply(frame: impl Frame, packet: &Packet) -> Result {
    let (family, at) = (packet.family, packet.transport());
    let kind: u8 = if family.is_v4() { 0 } else { 129 };
    headers::swap_macs(frame, family)?;
    if packet.has_options() || packet.is_fragment() {
        let swapped = [&packet.tuple.dst, &packet.tuple.src];
        headers::set_addresses(frame, IP, family, swapped, Sum::ZERO)?;
    } else {
        Ip::answering(packet, packet.tuple.protocol, packet.len - family.header_len())
            .write(frame)?;
    }
    if packet.form == Form::LaterFragment {
        return Ok(());
    }
    let [old, code] = frame.read(at)?;
    frame.write(at, [kind, code])?;
    let body = Sum::pair([kind, 0]) - Sum::pair([old, 0]);
    let change = ChecksumDelta { family, pseudo_header: Sum::ZERO, body, optional: false };
    frame.update_checksum(at + ICMP_CHECK as u32, change)
}

/// Whether the packet may be answered, and has become that answer. `mtu` is reported with
/// [`Reason::TooBig`].
#[inline(always)]
fn rejection(frame: impl Frame, packet: &Packet, reason: Reason, mtu: u32) -> bool {
    let too_big = reason == Reason::TooBig;
    let resets = packet.is_tcp() && !too_big;
    let answerable = packet.tuple.src.names_one_host()
        && packet.has_transport_header()
        && !packet.has(TcpHeader::RST)
        && !(too_big && packet.may_fragment)
        && (resets || RateLimit::IcmpErrors.allows());
    answerable
        && encap::decapsulate(frame, packet).is_ok()
        && if resets { reset(frame, packet) } else { error(frame, packet, reason, mtu) }.is_ok()
}

/// Resets a connection as a closed port would (RFC 9293, 3.10.7.1).
#[inline(always)]
fn reset(frame: impl Frame, packet: &Packet) -> Result {
    let (seq, ack, flags) = if packet.has(TcpHeader::ACK) {
        (packet.ack, 0, TcpHeader::RST)
    } else {
        let controls =
            u32::from(packet.has(TcpHeader::SYN)) + u32::from(packet.has(TcpHeader::FIN));
        let next = packet.seq.wrapping_add(packet.payload_len()).wrapping_add(controls);
        (0, next, TcpHeader::RST | TcpHeader::ACK)
    };
    let tcp = TcpHeader {
        src_port: packet.tuple.dst_port,
        dst_port: packet.tuple.src_port,
        seq: seq.to_be_bytes(),
        ack: ack.to_be_bytes(),
        data_offset: (TcpHeader::LEN as u8 / 4) << 4,
        flags,
        ..TcpHeader::default()
    };
    let ip = Ip::answering(packet, Protocol::TCP, TcpHeader::LEN);
    frame.set_len(ip.payload() + TcpHeader::LEN);
    headers::swap_macs(frame, packet.family)?;
    ip.write(frame)?;
    frame.write(ip.payload(), tcp)?;
    ip.set_checksum(frame, offset_of!(TcpHeader, check), sum_of::<5>(bytemuck::cast(tcp)))
}

#[inline(always)]
fn error(frame: impl Frame, packet: &Packet, reason: Reason, mtu: u32) -> Result {
    let family = packet.family;
    // "Unknown protocol" is the one error that ends an SCTP association (RFC 9260, 10).
    let aborts = packet.is_sctp() && reason != Reason::TooBig;
    let reason = if aborts { Reason::UnknownProtocol } else { reason };
    // RFC 792, RFC 1191 and RFC 4443.
    let (kind, code, rest) = match (family.is_v4(), reason) {
        (true, Reason::TooBig) => (3, 4, mtu),
        (true, Reason::UnknownProtocol) => (3, 2, 0),
        (true, _) => (3, 3, 0),
        (false, Reason::TooBig) => (2, 0, mtu),
        (false, Reason::UnknownProtocol) => (4, 1, offset_of!(Ipv6Hdr, next_hdr) as u32),
        (false, _) => (1, 4, 0),
    };
    let icmp = [u32::from_ne_bytes([kind, code, 0, 0]), rest.to_be()];

    let words = (packet.len / 4).min(QUOTE_WORDS);
    let mut sum = sum_of(icmp);
    for word in 0..QUOTE_WORDS {
        if word >= words {
            break;
        }
        sum = sum + Sum::word(frame.read(IP + 4 * word)?);
    }

    let ethernet = headers::reversed(frame.read(0)?, family);
    let protocol = if family.is_v4() { Protocol::ICMP } else { Protocol::ICMPV6 };
    let ip = Ip::answering(packet, protocol, ICMP_LEN + 4 * words);
    frame.set_len(IP + 4 * words);
    frame.grow(family.header_len() + ICMP_LEN, RoomKind::Opaque)?;
    frame.write(0, ethernet)?;
    ip.write(frame)?;
    frame.write(ip.payload(), icmp)?;
    ip.set_checksum(frame, ICMP_CHECK, sum)
}
