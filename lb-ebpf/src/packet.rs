//! Reads a frame's headers into a form that is the same for both families.

use lb_common::{
    counters::{Reason, Traffic},
    flow::{Side, Tuple},
    net::{Addr, Family, Mac, Port, Protocol},
    tunnel,
};
use network_types::{
    eth::{EthHdr, EtherType},
    icmp::Icmpv4Hdr,
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};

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
    pub const ACK: u8 = 0x10;
}

pub const UDP_LEN: u32 = UdpHdr::LEN as u32;
/// The first eight bytes of an ICMP message are laid out alike in both families.
pub const ICMP_LEN: u32 = size_of::<Icmpv4Hdr>() as u32;

const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS_OR_OFFSET: u16 = 0x3fff;

#[derive(Clone, Copy, Default)]
pub struct Packet {
    /// The ports are zero unless this is a whole TCP or UDP packet.
    pub tuple: Tuple,
    /// The length of the IP packet.
    pub len: u32,
    pub seq: u32,
    pub ack: u32,
    /// The length of the tunnel's headers, if it arrived in them and still is.
    pub wrapping: u32,
    pub family: Family,
    /// The length of the IP header and of the one that follows it.
    pub headers_len: u8,
    /// TCP's flags, or ICMP's type.
    pub flags: u8,
    pub may_fragment: bool,
    /// What keeps us from reading beyond the addresses.
    pub defect: Option<Reason>,
    /// The verifier wants every byte of an argument written.
    _padding: [u8; 3],
}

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
    pub fn read_inner(&mut self, frame: impl Frame, family: Family) -> bool {
        self.wrapping = tunnel::overhead(self.family);
        (self.tuple.src_port, self.tuple.dst_port, self.may_fragment) = Default::default();
        self.read_at(frame, IP + self.wrapping, family)
    }

    #[inline(always)]
    fn read_at(&mut self, frame: impl Frame, at: u32, family: Family) -> bool {
        self.family = family;
        let whole = if family.is_v4() {
            let Ok(Aligned(header)) = frame.read::<Aligned<Ipv4Hdr>>(at) else { return false };
            self.read_ipv4(&header).and_then(|()| self.read_payload(frame, at + 20))
        } else {
            let Ok(Aligned(header)) = frame.read::<Aligned<Ipv6Hdr>>(at) else { return false };
            // Such a packet is not valid, and would pass for IPv4 in the maps.
            if Addr::from_v6(header.dst_addr).is_v4() {
                return false;
            }
            self.read_ipv6(&header).and_then(|()| self.read_payload(frame, at + 40))
        };
        self.defect = whole.err();
        true
    }

    #[inline(always)]
    fn read_ipv4(&mut self, header: &Ipv4Hdr) -> Result<(), Reason> {
        self.tuple.src = Addr::from_v4(header.src_addr);
        self.tuple.dst = Addr::from_v4(header.dst_addr);
        self.tuple.protocol = Protocol(header.proto);
        self.len = u16::from_be_bytes(header.tot_len).into();
        let fragment = u16::from_be_bytes(header.frags);
        self.may_fragment = fragment & DONT_FRAGMENT == 0;
        match header.vihl {
            0x45 if fragment & MORE_FRAGMENTS_OR_OFFSET == 0 => Ok(()),
            0x45 => Err(Reason::Fragment),
            0x46..=0x4f => Err(Reason::IpOptions),
            _ => Err(Reason::Malformed),
        }
    }

    #[inline(always)]
    fn read_ipv6(&mut self, header: &Ipv6Hdr) -> Result<(), Reason> {
        const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
        const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
        const ROUTING: u8 = IpProto::Ipv6Route as u8;
        const DESTINATION: u8 = IpProto::Ipv6Opts as u8;

        self.tuple.src = Addr::from_v6(header.src_addr);
        self.tuple.dst = Addr::from_v6(header.dst_addr);
        self.tuple.protocol = Protocol(header.next_hdr);
        self.len = u32::from(u16::from_be_bytes(header.payload_len)) + 40;
        match header.next_hdr {
            _ if header.version() != 6 => Err(Reason::Malformed),
            FRAGMENT => Err(Reason::Fragment),
            HOP_BY_HOP | ROUTING | DESTINATION => Err(Reason::IpOptions),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn read_payload(&mut self, frame: impl Frame, at: u32) -> Result<(), Reason> {
        let ip_len = self.family.header_len();
        let available = frame.len().wrapping_sub(at - ip_len);
        if frame.segment_size() != 0 {
            // Packets merged to over 64 KiB have no length in their header.
            self.len = available;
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
            _ if self.is_icmp() => {
                self.flags = frame.read::<Aligned<Icmpv4Hdr>>(at)?.0.type_;
                (ICMP_LEN, Default::default())
            }
            _ => (0, Default::default()),
        };
        if self.len < ip_len + len || self.len > available {
            return Err(Reason::Malformed);
        }
        self.headers_len = (ip_len + len) as u8;
        (self.tuple.src_port, self.tuple.dst_port) = ports;
        Ok(())
    }

    /// The offset of the TCP, UDP or ICMP header, in a frame that is not tunnelled.
    #[inline(always)]
    pub fn transport(&self) -> u32 {
        IP + self.family.header_len()
    }

    /// The family of the tunnel that a wrapped packet is in.
    #[inline(always)]
    pub fn outer(&self) -> Family {
        if self.wrapping == tunnel::overhead(Family::V4) { Family::V4 } else { Family::V6 }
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

    /// Whether this TCP or UDP packet has any of these TCP flags.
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
