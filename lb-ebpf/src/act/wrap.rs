//! Writes the tunnel's headers.

use core::mem::offset_of;

use lb_common::{
    Flag,
    maps::Path,
    net::{Addr, Family, Port, Protocol, checksum::Sum},
    pinned::counters::Reason,
    wire::tunnel::{self, EncapTemplate, Header, IngressHop, Kind, Step, VERSION},
};
use network_types::{
    ip::{Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};

use super::headers::{self, Ip};
use crate::{
    kernel::{Change, Frame, Growth, Stamp, maps, subprogram::subprogram},
    packet::{Ethernet, IP, Packet, UDP_LEN},
};

subprogram!(pub send(frame, packet: &Packet, path: &Path, addr: &Addr, note: &Note));
subprogram!(pub echo(frame, packet: &Packet));

/// The plain numbers of a [`super::Message`].
#[repr(C)]
pub struct Note {
    pub entropy: u16,
    pub port: Port,
    pub step: Step,
    pub kind: Kind,
    /// Its home may have to change its length.
    pub may_grow: Flag,
}

macro_rules! at {
    ($header:ty, $field:ident) => {
        offset_of!($header, $field) as u32
    };
}

/// The dynamic ports, as RFC 8085 (5.1.1) asks of a source port that carries entropy.
const DYNAMIC_PORTS: u16 = 0xc000;

#[inline(always)]
pub fn send(
    frame: impl Frame,
    packet: &Packet,
    path: &Path,
    addr: &Addr,
    note: &Note,
) -> Result<(), Reason> {
    // Once for each family, so that every offset is a constant.
    if path.family.is_v4() {
        send_over(Family::V4, frame, packet, path, addr, note)
    } else {
        send_over(Family::V6, frame, packet, path, addr, note)
    }
}

#[inline(always)]
fn send_over(
    outer: Family,
    frame: impl Frame,
    packet: &Packet,
    path: &Path,
    addr: &Addr,
    note: &Note,
) -> Result<(), Reason> {
    if packet.wrapping == 0 {
        make_room(outer, frame, packet, path, note)?;
    }
    let len = packet.len + overhead(outer, packet);
    frame.stamp(&path.template, outer, |stamp| {
        // The network treats the tunnel as it would the packet (RFC 2983, RFC 6040).
        fill_ip(stamp, &path.template, outer, len, packet.class);

        let udp = IP + outer.header_len();
        stamp.fill(udp + at!(UdpHdr, src), Port::new(DYNAMIC_PORTS | note.entropy));
        stamp.fill(udp + at!(UdpHdr, len), ((len - outer.header_len()) as u16).to_be_bytes());

        let header = udp + UDP_LEN;
        stamp.fill(header + at!(Header, kind), note.kind.0);
        stamp.fill(header + at!(Header, step), note.step);
        stamp.fill(header + at!(Header, port), note.port);
        stamp.fill(header + at!(Header, has_ingress_hop), u8::from(packet.way_len != 0));
        stamp.fill(header + at!(Header, addr), *addr);
    })
}

#[inline(always)]
fn fill_ip(stamp: &Stamp, template: &EncapTemplate, family: Family, len: u32, class: u8) {
    // The kernel writes a length of zero on packets merged to over 64 KiB, and so do we.
    let length = |len: u32| u16::try_from(len).unwrap_or(0).to_be_bytes();
    if family.is_v4() {
        // The header's second eight bytes hold the checksum.
        let [_, _, high, low, ..] = template.packet[1].to_ne_bytes();
        let change = Sum::pair([0, class]) + Sum::pair(length(len));
        stamp.fill(IP + at!(Ipv4Hdr, tos), class);
        stamp.fill(IP + at!(Ipv4Hdr, tot_len), length(len));
        stamp.fill(IP + at!(Ipv4Hdr, check), change.applied_to([high, low]));
    } else {
        stamp.fill(IP + at!(Ipv6Hdr, vcf), [0x60 | class >> 4, class << 4]);
        stamp.fill(IP + at!(Ipv6Hdr, payload_len), length(len - family.header_len()));
    }
}

#[inline(always)]
fn overhead(outer: Family, packet: &Packet) -> u32 {
    tunnel::overhead(outer) + u32::from(packet.way_len)
}

#[inline(always)]
fn make_room<F: Frame>(
    outer: Family,
    frame: F,
    packet: &Packet,
    path: &Path,
    note: &Note,
) -> Result<(), Reason> {
    if F::XDP {
        return frame.grow(tunnel::overhead(outer), Growth::Tunnel(outer));
    }
    let sender = frame.read::<Ethernet>(0)?.src;
    // Behind a veth, the kernel would still know the packet as tunnelled. It need not be told: a
    // veth finishes no checksum, and there is nothing to segment.
    let untold = note.may_grow.is_set() && path.is_veth.is_set() && frame.segment_size() == 0;
    frame.grow(
        overhead(outer, packet),
        if untold { Growth::Opaque } else { Growth::Tunnel(outer) },
    )?;
    if packet.way_len == 0 {
        return Ok(());
    }
    let network = maps::uplink(frame.device()).ok_or(Reason::Rewrite)?.network;
    frame.write(IP + tunnel::overhead(outer), IngressHop { network, sender })
}

/// Turns a peer's echo into its reply.
#[inline(always)]
fn echo(frame: impl Frame, packet: &Packet) -> Result<(), Reason> {
    let (family, at) = (packet.family, packet.transport());
    headers::turn_round(frame, family)?;
    Ip::answering(packet, Protocol::UDP, packet.len - family.header_len()).write(frame)?;
    frame.write(at, [packet.tuple.dst_port.to_wire(), packet.tuple.src_port.to_wire()])?;
    let (old, new) = ([VERSION, Kind::ECHO.0], [VERSION, Kind::ECHO_REPLY.0]);
    frame.write(at + UDP_LEN, new)?;
    let body = Sum::pair(new) - Sum::pair(old);
    let change = Change { family, pseudo_header: Sum::ZERO, body, optional: true };
    frame.update_checksum(at + at!(UdpHdr, check), change)
}
