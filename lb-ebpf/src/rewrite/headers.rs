//! Writes Ethernet and IP headers.

use crate::{packet::Packet, sys::prelude::*};

subprogram!(pub swap_macs(frame, family: Family) -> Result);

/// The highest hop limit, which is also the one that NDP demands (RFC 4861, 7.1.2).
pub const HOP_LIMIT: u8 = 255;

/// An IP header of either family.
pub struct Ip<'a> {
    pub family: Family,
    pub src: &'a Addr,
    pub dst: &'a Addr,
    pub protocol: Protocol,
    pub payload_len: u32,
}

impl<'a> Ip<'a> {
    /// The header of an answer to `packet`.
    #[inline(always)]
    pub fn answering(packet: &'a Packet, protocol: Protocol, payload_len: u32) -> Self {
        let (src, dst) = (&packet.tuple.dst, &packet.tuple.src);
        Self { family: packet.family, src, dst, protocol, payload_len }
    }

    #[inline(always)]
    pub fn write(&self, frame: impl Frame) -> Result {
        let length = |len: u32| (len as u16).to_be_bytes();
        if !self.family.is_v4() {
            let header = Ipv6Hdr {
                vcf: [0x60, 0, 0, 0],
                payload_len: length(self.payload_len),
                next_hdr: self.protocol.0,
                hop_limit: HOP_LIMIT,
                src_addr: self.src.v6(),
                dst_addr: self.dst.v6(),
            };
            return frame.write(IP, Aligned(header));
        }
        let (tot_len, dont_fragment) = (length(self.payload_len + 20), [0x40, 0]);
        let sum = Sum::pair([0x45, 0])
            + Sum::pair(tot_len)
            + Sum::pair(dont_fragment)
            + Sum::pair([HOP_LIMIT, self.protocol.0])
            + Sum::word(u32::from_ne_bytes(self.src.v4()))
            + Sum::word(u32::from_ne_bytes(self.dst.v4()));
        let header = Ipv4Hdr {
            vihl: 0x45,
            tos: 0,
            tot_len,
            id: [0; 2],
            frags: dont_fragment,
            ttl: HOP_LIMIT,
            proto: self.protocol.0,
            check: sum.to_checksum(),
            src_addr: self.src.v4(),
            dst_addr: self.dst.v4(),
        };
        frame.write(IP, Aligned(header))
    }

    /// The offset of the IP payload in the frame.
    #[inline(always)]
    pub fn payload(&self) -> u32 {
        IP + self.family.header_len()
    }

    /// Fills in the zeroed checksum at `field` of the payload, whose sum is `body`.
    #[inline(always)]
    pub fn set_checksum(&self, frame: impl Frame, field: usize, body: Sum) -> Result {
        let pseudo_header = if self.protocol == Protocol::ICMP {
            Sum::ZERO
        } else {
            Sum::addr(self.src)
                + Sum::addr(self.dst)
                + Sum::number(self.payload_len + u32::from(self.protocol.0))
        };
        frame.update_checksum(
            self.payload() + field as u32,
            ChecksumDelta { family: self.family, pseudo_header, body, optional: false },
        )
    }
}

#[inline(always)]
pub fn sum_of<const N: usize>(words: [u32; N]) -> Sum {
    words.into_iter().fold(Sum::ZERO, |sum, word| sum + Sum::word(word))
}

/// The Ethernet header of an answer to a frame that `arrived`.
#[inline(always)]
pub fn reversed(arrived: Ethernet, family: Family) -> Ethernet {
    Ethernet { dst: arrived.src, src: arrived.dst, ether_type: ether_type(family) }
}

#[inline(always)]
pub fn swap_macs(frame: impl Frame, family: Family) -> Result {
    frame.write(0, reversed(frame.read(0)?, family))
}

/// Updates the checksum of the IPv4 header at `start`, whose sum has changed by `change`.
#[inline(always)]
pub fn update_ipv4(frame: impl Frame, start: u32, change: Sum) -> Result {
    let at = start + offset_of!(Ipv4Hdr, check) as u32;
    frame.write(at, change.applied_to(frame.read(at)?))
}

/// The source in the IP header at `start`, which in an ICMP error is not the tuple's.
#[inline(always)]
pub fn source(frame: impl Frame, start: u32, family: Family) -> Result<Addr> {
    if family.is_v4() {
        let word: u32 = frame.read(start + offset_of!(Ipv4Hdr, src_addr) as u32)?;
        Ok(Addr::from_v4(word.to_ne_bytes()))
    } else {
        frame.read(start + offset_of!(Ipv6Hdr, src_addr) as u32).map(Addr)
    }
}

/// Replaces the addresses in the IP header at `start`, which changes the header's sum by `change`.
#[inline(always)]
pub fn set_addresses(
    frame: impl Frame,
    start: u32,
    family: Family,
    [src, dst]: [&Addr; 2],
    change: Sum,
) -> Result {
    if family.is_v4() {
        update_ipv4(frame, start, change)?;
        frame.write(start + offset_of!(Ipv4Hdr, src_addr) as u32, [src.v4(), dst.v4()])
    } else {
        frame.write(start + offset_of!(Ipv6Hdr, src_addr) as u32, [src.0, dst.0])
    }
}
