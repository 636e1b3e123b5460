//! Reads a frame's headers into a form that is the same for both families.

mod fragments;
mod unusual;

use lb_common::{
    net::{Addr, Family, Mac, Port, Protocol},
    pinned::{
        counters::{Reason, Traffic},
        flow::{Side, Tuple},
    },
    wire::tunnel::{self, IngressHop},
};
use network_types::{
    eth::{EthHdr, EtherType},
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};

pub use self::fragments::key as datagram_key;
use crate::kernel::{Aligned, Frame};

/// The offset of the IP header, in a frame that is not tunnelled.
pub const IP: u32 = EthHdr::LEN as u32;

/// As `EthHdr`, but aligned, so that it is copied by pairs of bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Ethernet {
    pub dst: Mac,
    pub src: Mac,
    pub ether_type: u16,
}

#[inline(always)]
pub fn ether_type(family: Family) -> u16 {
    if family.is_v4() { EtherType::Ipv4 as u16 } else { EtherType::Ipv6 as u16 }
}

/// As `TcpHdr`, but with the flags as one byte rather than as bit fields.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(4))]
pub struct TcpHeader {
    pub src_port: Port,
    pub dst_port: Port,
    pub seq: [u8; 4],
    pub ack: [u8; 4],
    pub data_offset: u8,
    pub flags: u8,
    pub window: [u8; 2],
    pub check: [u8; 2],
    pub urgent: [u8; 2],
}

impl TcpHeader {
    pub const LEN: u32 = size_of::<Self>() as u32;
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
}

pub const UDP_LEN: u32 = UdpHdr::LEN as u32;
/// The first eight bytes of an ICMP message are laid out alike in both families.
pub const ICMP_LEN: u32 = size_of::<Icmpv4Hdr>() as u32;

const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS_OR_OFFSET: u16 = 0x3fff;

/// The ECN field, and its value for "congestion experienced" (RFC 3168).
pub const CONGESTED: u8 = 0b11;

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
pub enum Form {
    #[default]
    Whole,
    /// It takes [`Packet::read_rest`] to tell.
    Unread,
    FirstFragment,
    /// It has the ports, numbers and flags of its first fragment.
    LaterFragment,
    /// An ICMP error. It has the tuple of the packets that it travels with: the quote's, reversed.
    Error,
}

/// It has no padding, since the verifier wants every byte of an argument written.
#[derive(Clone, Copy, Default)]
pub struct Packet {
    /// The ports are zero unless they are known.
    pub tuple: Tuple,
    /// The length of the IP packet.
    pub len: u32,
    pub seq: u32,
    pub ack: u32,
    /// A fragment's identification.
    pub id: u32,
    /// The length of the IP headers and of the one that follows them.
    pub headers_len: u16,
    /// In a last fragment, the length of its whole datagram.
    datagram_len: u16,
    /// The length of the IP headers, with options and extensions.
    pub ip_len: u8,
    /// The same, in an error's quote.
    pub quoted_ip_len: u8,
    /// The length of the tunnel's headers, if it arrived in them and still is.
    pub wrapping: u8,
    /// The length of the [`IngressHop`] that it has in the tunnel, or will have.
    pub way_len: u8,
    pub family: Family,
    /// TCP's flags, what SCTP's first chunk amounts to in them, or ICMP's type.
    pub flags: u8,
    /// DSCP and ECN.
    pub class: u8,
    pub may_fragment: bool,
    pub form: Form,
    /// What keeps us from reading beyond the addresses.
    pub defect: Option<Reason>,
    /// It is at an egress hook.
    pub leaving: bool,
    /// It has been at this hook before.
    pub replayed: bool,
}

const _: () = assert!(size_of::<Packet>() == 72);

impl Packet {
    /// Reads a frame's IP packet into an empty `Packet`. Fails only if even its addresses cannot be
    /// told; any other fault is a `defect`, which matters only if the packet is ours.
    #[inline(always)]
    pub fn read(&mut self, frame: impl Frame, ethernet: &Ethernet) -> bool {
        match ethernet.ether_type {
            other if other == ether_type(Family::V4) => self.read_at(frame, IP, Family::V4),
            other if other == ether_type(Family::V6) => self.read_at(frame, IP, Family::V6),
            _ => false,
        }
    }

    /// Replaces a tunnel packet by the one inside it.
    #[inline(always)]
    pub fn read_inner(&mut self, frame: impl Frame, family: Family, has_ingress_hop: bool) -> bool {
        let outer_class = self.class;
        self.way_len = if has_ingress_hop { size_of::<IngressHop>() as u8 } else { 0 };
        self.wrapping = tunnel::overhead(self.family) as u8 + self.way_len;
        (self.tuple.src_port, self.tuple.dst_port, self.may_fragment) = Default::default();
        let is_read = self.read_at(frame, self.start(), family);
        // RFC 6040, 4.2.
        if outer_class & CONGESTED == CONGESTED && self.class & CONGESTED != 0 {
            self.class |= CONGESTED;
        }
        is_read
    }

    /// Finishes reading a packet that is [`Form::Unread`].
    #[inline(always)]
    pub fn read_rest(&mut self, frame: impl Frame) {
        unusual::read_layers::call(frame, self);
        if self.form == Form::Unread {
            unusual::read_quote::call(frame, self);
        } else if self.is_fragment() {
            fragments::relate::call(self);
        }
    }

    #[inline(always)]
    pub fn read_at(&mut self, frame: impl Frame, at: u32, family: Family) -> bool {
        (self.family, self.ip_len) = (family, family.header_len() as u8);
        let whole = if family.is_v4() {
            let Ok(Aligned(header)) = frame.read::<Aligned<Ipv4Hdr>>(at) else { return false };
            self.read_ipv4(&header).and_then(|()| self.read_payload(frame, at, 20))
        } else {
            let Ok(Aligned(header)) = frame.read::<Aligned<Ipv6Hdr>>(at) else { return false };
            // Such a packet is not valid, and would pass for IPv4 in the maps.
            if Addr::from_v6(header.dst_addr).is_v4() {
                return false;
            }
            self.read_ipv6(&header).and_then(|()| self.read_payload(frame, at, 40))
        };
        if let Err(defect) = whole {
            (self.defect, self.form) = (Some(defect), Form::Unread);
        }
        true
    }

    #[inline(always)]
    fn read_ipv4(&mut self, header: &Ipv4Hdr) -> Result<(), Reason> {
        self.tuple.src = Addr::from_v4(header.src_addr);
        self.tuple.dst = Addr::from_v4(header.dst_addr);
        self.tuple.protocol = Protocol(header.proto);
        self.len = u16::from_be_bytes(header.tot_len).into();
        self.class = header.tos;
        let fragment = u16::from_be_bytes(header.frags);
        self.may_fragment = fragment & DONT_FRAGMENT == 0;
        let is_plain = header.vihl == 0x45 && fragment & MORE_FRAGMENTS_OR_OFFSET == 0;
        if is_plain { Ok(()) } else { Err(Reason::IpOptions) }
    }

    #[inline(always)]
    fn read_ipv6(&mut self, header: &Ipv6Hdr) -> Result<(), Reason> {
        self.tuple.src = Addr::from_v6(header.src_addr);
        self.tuple.dst = Addr::from_v6(header.dst_addr);
        self.tuple.protocol = Protocol(header.next_hdr);
        self.len = u32::from(u16::from_be_bytes(header.payload_len)) + 40;
        self.class = header.vcf[0] << 4 | header.vcf[1] >> 4;
        // An extension header shows as an unknown protocol.
        if header.version() == 6 { Ok(()) } else { Err(Reason::Malformed) }
    }

    #[inline(always)]
    fn read_payload(&mut self, frame: impl Frame, start: u32, ip_len: u32) -> Result<(), Reason> {
        let at = start + ip_len;
        if frame.segment_size() != 0 {
            // Packets merged to over 64 KiB have no length in their header.
            self.len = frame.len().wrapping_sub(start);
        }
        let (len, ports) = match self.tuple.protocol {
            Protocol::TCP => {
                let tcp: TcpHeader = frame.read(at)?;
                self.flags = tcp.flags;
                self.seq = u32::from_be_bytes(tcp.seq);
                self.ack = u32::from_be_bytes(tcp.ack);
                let len = u32::from(tcp.data_offset >> 4) * 4;
                if len < TcpHeader::LEN {
                    return Err(Reason::Malformed);
                }
                (len, (tcp.src_port, tcp.dst_port))
            }
            Protocol::UDP => {
                let Aligned::<UdpHdr>(udp) = frame.read(at)?;
                (UDP_LEN, (Port::from_wire(udp.src), Port::from_wire(udp.dst)))
            }
            _ => {
                self.form = Form::Unread;
                (0, Default::default())
            }
        };
        self.check_len(frame, start, ip_len + len)?;
        (self.tuple.src_port, self.tuple.dst_port) = ports;
        Ok(())
    }

    #[inline(always)]
    fn check_len(&mut self, frame: impl Frame, start: u32, headers: u32) -> Result<(), Reason> {
        self.headers_len = headers as u16;
        let fits = self.len >= headers && frame.reaches(start.wrapping_add(self.len));
        if fits { Ok(()) } else { Err(Reason::Malformed) }
    }

    /// The offset of the IP header, in the tunnel or not.
    #[inline(always)]
    pub fn start(&self) -> u32 {
        IP + u32::from(self.wrapping)
    }

    /// The offset of what follows the IP headers, in a frame that is not tunnelled.
    #[inline(always)]
    pub fn transport(&self) -> u32 {
        IP + u32::from(self.ip_len)
    }

    #[inline(always)]
    pub fn has_options(&self) -> bool {
        u32::from(self.ip_len) != self.family.header_len()
    }

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        matches!(self.form, Form::FirstFragment | Form::LaterFragment)
    }

    /// Whether it is a packet of its own, or the start of one, rather than an error or a rest.
    #[inline(always)]
    pub fn has_transport_header(&self) -> bool {
        matches!(self.form, Form::Whole | Form::FirstFragment)
    }

    /// The family of the tunnel that a wrapped packet is in.
    #[inline(always)]
    pub fn outer(&self) -> Family {
        if u32::from(self.wrapping) < tunnel::overhead(Family::V6) {
            Family::V4
        } else {
            Family::V6
        }
    }

    #[inline(always)]
    pub fn payload_len(&self) -> u32 {
        self.len.wrapping_sub(self.headers_len.into())
    }

    #[inline(always)]
    pub fn is_reply(&self) -> bool {
        self.tuple.side == Side::REPLY
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.tuple.protocol == if self.family.is_v4() { Protocol::ICMP } else { Protocol::ICMPV6 }
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.tuple.protocol == Protocol::TCP
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        self.tuple.protocol == Protocol::UDP
    }

    #[inline(always)]
    pub fn is_sctp(&self) -> bool {
        self.tuple.protocol == Protocol::SCTP
    }

    #[inline(always)]
    pub fn has_ports(&self) -> bool {
        self.is_tcp() || self.is_udp() || self.is_sctp()
    }

    /// Whether it may be a flow's first, as a SYN or any datagram may.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        self.is_syn() || (self.is_udp() && self.form != Form::Error)
    }

    /// Whether this packet with ports has any of these TCP flags.
    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    fn handshake_flags(&self) -> u8 {
        self.flags & (TcpHeader::SYN | TcpHeader::ACK | TcpHeader::RST)
    }

    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.handshake_flags() == TcpHeader::SYN
    }

    #[inline(always)]
    pub fn is_syn_ack(&self) -> bool {
        self.handshake_flags() == TcpHeader::SYN | TcpHeader::ACK
    }

    /// The length of the longest packet that this is on the wire.
    #[inline(always)]
    pub fn wire_len(&self, frame: impl Frame) -> u32 {
        match frame.segment_size() {
            0 => self.len,
            size => self.len.min(size + u32::from(self.headers_len)),
        }
    }

    /// Counts the packets that this is on the wire, so that XDP and tc agree.
    #[inline(always)]
    pub fn count(&self, frame: impl Frame, traffic: &mut Traffic) {
        let more = self.payload_len().saturating_sub(1).checked_div(frame.segment_size());
        let more = u64::from(more.unwrap_or(0));
        traffic.add(1 + more, u64::from(self.len) + more * u64::from(self.headers_len));
    }
}
