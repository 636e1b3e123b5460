//! Writes the tunnel's headers.

use core::mem::offset_of;

use lb_common::{
    checksum::Sum,
    config::Path,
    counters::Reason,
    net::{Addr, Endpoint, Family, Port, Protocol},
    tunnel::{self, Header, Kind, Step, VERSION},
};
use network_types::udp::UdpHdr;

use super::headers::{self, Ip};
use crate::{
    kernel::{Aligned, Change, Frame, Growth, maps, subprogram::subprogram},
    packet::{Ethernet, IP, Packet, UDP_LEN, ether_type},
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
    pub zero: u8,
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
    let settings = maps::settings().ok_or(Reason::Rewrite)?;
    if packet.wrapping == 0 {
        frame.grow(Growth::Tunnel(outer))?;
    }
    frame.write(
        0,
        Ethernet { dst: path.next_hop, src: path.own_mac, ether_type: ether_type(outer) },
    )?;

    let payload_len = packet.len + tunnel::overhead(outer) - outer.header_len();
    Ip { family: outer, src: &path.src, dst: &path.dst, protocol: Protocol::UDP, payload_len }
        .write(frame)?;

    let at = IP + outer.header_len();
    let udp = UdpHdr {
        src: Port::new(DYNAMIC_PORTS | note.entropy).to_wire(),
        dst: settings.tunnel_port.to_wire(),
        len: (payload_len as u16).to_be_bytes(),
        // The packet inside has checksums of its own (RFC 6935).
        check: [0; 2],
    };
    frame.write(at, Aligned(udp))?;

    let [cookie, _] = settings.cookies;
    let named = Endpoint::new(*addr, note.port);
    frame.write(at + UDP_LEN, Header::new(note.kind, note.step, packet.family, cookie, &named))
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
    frame.update_checksum(at + offset_of!(UdpHdr, check) as u32, change)
}
