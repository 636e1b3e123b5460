//! NAT of addresses and ports, from VIP to backend or from backend to VIP, and MSS clamping.

use core::mem::offset_of;

use network_types::udp::UdpHdr;

use super::{encap, headers};
use crate::{
    packet::{Form, Packet},
    sys::prelude::*,
};

subprogram!(pub translate(frame, packet: &Packet, to: &Tuple) -> Result);
subprogram!(clamp_mss(frame, packet: &Packet, limit: u32) -> Result);

/// Counts a packet for its backend, decapsulates it, and rewrites its tuple `to` another.
#[inline(always)]
fn translate(frame: impl Frame, packet: &Packet, to: &Tuple) -> Result {
    count(frame, packet, to);
    encap::decapsulate(frame, packet)?;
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
    if let Some(traffic) = maps::backend_state(&key).and_then(|it| maps::backend_traffic(it.id)) {
        let traffic = if packet.is_reply() { &mut traffic.replies } else { &mut traffic.requests };
        packet.count(frame, traffic);
    }
}

#[inline(always)]
pub fn addresses(tuple: &Tuple) -> Sum {
    Sum::addr(&tuple.src) + Sum::addr(&tuple.dst)
}

#[inline(always)]
pub fn ports(tuple: &Tuple) -> Sum {
    Sum::port(tuple.src_port) + Sum::port(tuple.dst_port)
}

#[inline(always)]
fn rewrite(frame: impl Frame, packet: &Packet, to: &Tuple) -> Result {
    let change = ChecksumDelta {
        family: packet.family,
        pseudo_header: addresses(to) - addresses(&packet.tuple),
        body: ports(to) - ports(&packet.tuple),
        optional: packet.is_udp(),
    };
    headers::set_addresses(frame, IP, packet.family, [&to.src, &to.dst], change.pseudo_header)?;
    if packet.form == Form::LaterFragment {
        if let Some(frame) = frame.tc().filter(|_| !packet.family.is_v4()) {
            frame.update_skb_csum(change.pseudo_header);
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

/// Makes a SYN or a SYN-ACK ask for segments that fit in the tunnel.
#[inline(always)]
pub fn clamp_mss_to_tunnel(frame: impl Frame, packet: &Packet) -> Result {
    let [v4, v6] = maps::settings().ok_or(Reason::Rewrite)?.mss;
    let limit = if packet.family.is_v4() { v4 } else { v6 };
    clamp_mss::call(frame, packet, limit.into())
}

/// Lowers the MSS that a segment offers. Without the option, the default is small enough.
#[inline(always)]
fn clamp_mss(frame: impl Frame, packet: &Packet, limit: u32) -> Result {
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
fn lower(frame: impl Frame, packet: &Packet, at: u32, old: [u8; 2], limit: u16) -> Result {
    if u16::from_be_bytes(old) <= limit {
        return Ok(());
    }
    let new = limit.to_be_bytes();
    frame.write(at, new)?;
    // At an odd offset, the two bytes fall into the other halves of the checksum's words.
    let sum = |[a, b]: [u8; 2]| Sum::pair(if at.is_multiple_of(2) { [a, b] } else { [b, a] });
    let body = sum(new) - sum(old);
    let change =
        ChecksumDelta { family: packet.family, pseudo_header: Sum::ZERO, body, optional: false };
    frame.update_checksum(packet.transport() + offset_of!(TcpHeader, check) as u32, change)
}
