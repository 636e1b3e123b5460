//! Parses what most packets do not have: options, extension headers, fragments, SCTP and ICMP.

use network_types::ip::IpProto;

use super::{Form, Packet};
use crate::sys::prelude::*;

subprogram!(pub parse_headers(frame, packet: &mut Packet));
subprogram!(pub parse_icmp_error(frame, packet: &mut Packet) -> Result);

const MAX_EXTENSIONS: usize = 6;

/// What an IP header says, with its options or extension headers.
struct IpHeaders {
    len: u8,
    protocol: Protocol,
    id: u32,
    /// A fragment's offset within its datagram, in bytes.
    offset: u16,
    has_more: bool,
}

impl IpHeaders {
    #[inline(always)]
    fn read(frame: impl Frame, start: u32, family: Family) -> Result<Self> {
        if !family.is_v4() {
            return Self::read_ipv6(frame, start);
        }
        let Aligned::<Ipv4Hdr>(header) = frame.read(start)?;
        if !(0x45..=0x4f).contains(&header.vihl) {
            return Err(Reason::Malformed);
        }
        let fragment = u16::from_be_bytes(header.frags);
        Ok(Self {
            len: (header.vihl & 0xf) * 4,
            protocol: Protocol(header.proto),
            id: u16::from_be_bytes(header.id).into(),
            offset: fragment << 3,
            has_more: fragment & 0x2000 != 0,
        })
    }

    /// RFC 8200, 4.
    #[inline(always)]
    fn read_ipv6(frame: impl Frame, start: u32) -> Result<Self> {
        const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
        const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
        const ROUTING: u8 = IpProto::Ipv6Route as u8;
        const DESTINATION: u8 = IpProto::Ipv6Opts as u8;

        let [version, .., next, _] = frame.read::<[u8; 8]>(start)?;
        if version >> 4 != 6 {
            return Err(Reason::Malformed);
        }
        let (len, protocol) = (Ipv6Hdr::LEN as u8, Protocol(next));
        let mut ip = Self { len, protocol, id: 0, offset: 0, has_more: false };
        for _ in 0..=MAX_EXTENSIONS {
            let kind = ip.protocol.0;
            if ip.offset != 0 || !matches!(kind, FRAGMENT | HOP_BY_HOP | ROUTING | DESTINATION) {
                return Ok(ip);
            }
            let [next, mut units, high, low, id @ ..] =
                frame.read::<[u8; 8]>(start + u32::from(ip.len))?;
            if kind == FRAGMENT {
                (ip.offset, ip.has_more) = (u16::from_be_bytes([high, low]) & !7, low & 1 != 0);
                (ip.id, units) = (u32::from_be_bytes(id), 0);
            } else if kind == ROUTING && low != 0 {
                // With segments left, the VIP is not where it is going.
                break;
            }
            let Ok(len) = u8::try_from(u32::from(ip.len) + 8 + 8 * u32::from(units)) else {
                break;
            };
            (ip.len, ip.protocol) = (len, Protocol(next));
        }
        Err(Reason::IpOptions)
    }
}

/// Only an ICMP error is still [`Form::Unparsed`] after this.
#[inline(always)]
fn parse_headers(frame: impl Frame, packet: &mut Packet) {
    packet.defect = try_parse_headers(frame, packet).err();
    if packet.defect.is_some() {
        (packet.form, packet.tuple.src_port, packet.tuple.dst_port) = Default::default();
    }
}

#[inline(always)]
fn try_parse_headers(frame: impl Frame, packet: &mut Packet) -> Result {
    let start = packet.start();
    let ip = IpHeaders::read(frame, start, packet.family)?;
    (packet.ip_len, packet.tuple.protocol, packet.id) = (ip.len, ip.protocol, ip.id);
    let ip_len = u32::from(ip.len);
    if ip.offset != 0 {
        packet.form = Form::LaterFragment;
        packet.check_len(frame, start, ip_len)?;
        if !ip.has_more {
            packet.datagram_len = ip.offset.wrapping_add(packet.payload_len() as u16);
        }
        return Ok(());
    }

    packet.parse_transport(frame, start, ip_len)?;
    packet.form = Form::Whole;
    if packet.is_sctp() {
        parse_sctp(frame, packet, start, ip_len)?;
    } else if packet.is_icmp() {
        packet.flags = frame.read::<Aligned<Icmpv4Hdr>>(start + ip_len)?.0.type_;
        packet.check_len(frame, start, ip_len + ICMP_LEN)?;
        // Unreachable, too big, time exceeded and parameter problem (RFC 792, RFC 4443).
        if matches!((packet.family.is_v4(), packet.flags), (true, 3 | 11 | 12) | (false, 1..=4)) {
            packet.form = Form::Unparsed;
        }
    }
    if ip.has_more {
        packet.form = Form::FirstFragment;
    }
    Ok(())
}

/// Describes an SCTP packet as the TCP segment that plays the same part (RFC 9260, 3). An end's
/// verification tag stands for its first sequence number, which every packet to it acknowledges.
#[inline(always)]
fn parse_sctp(frame: impl Frame, packet: &mut Packet, start: u32, ip_len: u32) -> Result {
    const INIT: u8 = 1;
    const INIT_ACK: u8 = 2;
    const ABORT: u8 = 6;
    const SHUTDOWN_COMPLETE: u8 = 14;

    let [ports, tag, _, chunk]: [u32; 4] = frame.read(start + ip_len)?;
    packet.check_len(frame, start, ip_len + 16)?;
    [packet.tuple.src_port, packet.tuple.dst_port] = bytemuck::cast::<_, [Port; 2]>(ports);
    packet.ack = u32::from_be(tag).wrapping_add(1);
    packet.flags = match chunk.to_ne_bytes()[0] {
        INIT => TcpHeader::SYN,
        INIT_ACK => TcpHeader::SYN | TcpHeader::ACK,
        ABORT | SHUTDOWN_COMPLETE => TcpHeader::RST | TcpHeader::ACK,
        _ => TcpHeader::ACK,
    };
    packet.seq = if packet.has(TcpHeader::SYN) {
        u32::from_be(frame.read(start + ip_len + 16)?)
    } else {
        packet.ack
    };
    Ok(())
}

/// Gives an error the reversed tuple of the packet that it quotes. One that quotes nothing that its
/// receiver can have sent stays a mere ICMP message.
#[inline(always)]
fn parse_icmp_error(frame: impl Frame, packet: &mut Packet) -> Result {
    packet.form = Form::Whole;
    let start = packet.start() + u32::from(packet.ip_len) + ICMP_LEN;
    let ip = IpHeaders::read(frame, start, packet.family)?;
    let [src_port, dst_port]: [[u8; 2]; 2] = frame.read(start + u32::from(ip.len))?;
    let (src, dst) = if packet.family.is_v4() {
        let Aligned::<Ipv4Hdr>(header) = frame.read(start)?;
        (Addr::from_v4(header.src_addr), Addr::from_v4(header.dst_addr))
    } else {
        let [src, dst] = frame.read(start + 8)?;
        (Addr(src), Addr(dst))
    };
    // RFC 792 promises eight bytes behind the IP headers.
    let is_whole = packet.payload_len() >= u32::from(ip.len) + 8;
    let has_ports = matches!(ip.protocol, Protocol::TCP | Protocol::UDP | Protocol::SCTP);
    if src != packet.tuple.dst || ip.offset != 0 || !is_whole || !has_ports {
        return Err(Reason::Icmp);
    }
    let tuple = &mut packet.tuple;
    (tuple.src, tuple.protocol) = (dst, ip.protocol);
    (tuple.src_port, tuple.dst_port) = (Port::from_wire(dst_port), Port::from_wire(src_port));
    (packet.form, packet.flags, packet.quoted_ip_len) = (Form::IcmpError, 0, ip.len);
    Ok(())
}
