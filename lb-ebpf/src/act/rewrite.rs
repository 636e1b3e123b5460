//! Rewrites a packet as its flow's record says: VIP to backend, or backend to VIP.

use core::mem::offset_of;

use lb_common::{
    maps::{BackendKey, FrontendKey},
    net::checksum::Sum,
    pinned::{counters::Reason, flow::Tuple},
};
use network_types::udp::UdpHdr;

use super::headers;
use crate::{
    kernel::{Change, Frame, maps, subprogram::subprogram},
    packet::{Form, IP, Packet, TcpHeader},
};

subprogram!(pub apply(frame, packet: &Packet, to: &Tuple));
subprogram!(pub clamp_mss(frame, packet: &Packet, limit: u32));

#[inline(always)]
fn apply(frame: impl Frame, packet: &Packet, to: &Tuple) -> Result<(), Reason> {
    count(frame, packet, to);
    headers::unwrap(frame, packet)?;
    rewrite(frame, packet, to)
}

#[inline(always)]
fn count(frame: impl Frame, packet: &Packet, to: &Tuple) {
    let (vip, backend) = if packet.is_reply() {
        (to.source(), packet.tuple.source())
    } else {
        (packet.tuple.destination(), to.destination())
    };
    let key = BackendKey { frontend: FrontendKey::new(to.protocol, &vip), backend };
    if let Some(traffic) = maps::member(&key).and_then(|member| maps::backend_traffic(member.id)) {
        packet.count(
            frame,
            if packet.is_reply() { &mut traffic.replies } else { &mut traffic.requests },
        );
    }
}

#[inline(always)]
fn rewrite(frame: impl Frame, packet: &Packet, to: &Tuple) -> Result<(), Reason> {
    let addresses = |tuple: &Tuple| Sum::addr(&tuple.src) + Sum::addr(&tuple.dst);
    let ports = |tuple: &Tuple| Sum::port(tuple.src_port) + Sum::port(tuple.dst_port);
    let change = Change {
        family: packet.family,
        pseudo_header: addresses(to) - addresses(&packet.tuple),
        body: ports(to) - ports(&packet.tuple),
        optional: packet.is_udp(),
    };
    headers::readdress(frame, IP, packet.family, [&to.src, &to.dst], change.pseudo_header)?;
    if packet.form == Form::LaterFragment {
        if let Some(frame) = frame.tc().filter(|_| !packet.family.is_v4()) {
            frame.note_change(change.pseudo_header);
        }
        return Ok(());
    }
    frame.write(packet.transport(), [to.src_port.to_wire(), to.dst_port.to_wire()])?;
    if packet.is_sctp() {
        return Ok(());
    }
    let check =
        if packet.is_udp() { offset_of!(UdpHdr, check) } else { offset_of!(TcpHeader, check) };
    frame.update_checksum(packet.transport() + check as u32, change)
}

/// Lowers the MSS that a segment offers. Without the option, the default is small enough.
#[inline(always)]
fn clamp_mss(frame: impl Frame, packet: &Packet, limit: u32) -> Result<(), Reason> {
    const END: u8 = 0;
    const NOP: u8 = 1;
    const MSS: u8 = 2;
    /// Stacks put the MSS first, or behind a signature.
    const OPTIONS_READ: u32 = 6;

    let end = IP + u32::from(packet.headers_len);
    let mut at = packet.transport() + TcpHeader::LEN;
    for _ in 0..OPTIONS_READ {
        if at + 4 > end {
            break;
        }
        match frame.read::<[u8; 4]>(at)? {
            [END, ..] => break,
            [NOP, ..] => at += 1,
            [MSS, 4, high, low] => return lower(frame, packet, at + 2, [high, low], limit as u16),
            [_, len, ..] => at += u32::from(len.max(2)),
        }
    }
    Ok(())
}

#[inline(always)]
fn lower(
    frame: impl Frame,
    packet: &Packet,
    at: u32,
    old: [u8; 2],
    limit: u16,
) -> Result<(), Reason> {
    if u16::from_be_bytes(old) <= limit {
        return Ok(());
    }
    let new = limit.to_be_bytes();
    frame.write(at, new)?;
    // At an odd offset, the two bytes fall into the other halves of the checksum's words.
    let sum = |[a, b]: [u8; 2]| Sum::pair(if at.is_multiple_of(2) { [a, b] } else { [b, a] });
    let body = sum(new) - sum(old);
    let change = Change { family: packet.family, pseudo_header: Sum::ZERO, body, optional: false };
    frame.update_checksum(packet.transport() + offset_of!(TcpHeader, check) as u32, change)
}
