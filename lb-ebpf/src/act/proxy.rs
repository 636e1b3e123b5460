//! The PROXY protocol without a proxy.
//!
//! The backend is told that the connection starts a header's length earlier than it does. The
//! header fills that gap, so the client's data keeps its numbers, and once the backend has
//! acknowledged the header nothing is left to do.
//!
//! Until then, the header goes ahead of every segment at the client's first sequence number, the
//! handshake's bare ACK included: whichever arrives first opens the connection, even under SYN
//! cookies. It goes as a segment of its own, since tc cannot move a merged packet's payload.

use core::mem::offset_of;

use lb_common::{
    Flag,
    net::{
        Addr,
        checksum::Sum,
        proxy::{Header, Version},
    },
    pinned::{counters::Reason, flow::FlowEntry},
};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::{Outcome, Verdict, headers};
use crate::{
    flows,
    kernel::{Change, Frame, Tc, maps, subprogram::subprogram},
    packet::{Form, IP, Packet, TcpHeader},
};

subprogram!(pub prepare(tc, packet: &Packet, record: &mut FlowEntry) -> Outcome);
subprogram!(pub adjust(tc, packet: &Packet, record: &mut FlowEntry));
subprogram!(write_address(header: &mut Header, addr: &Addr));

const SEQ: u32 = offset_of!(TcpHeader, seq) as u32;
const ACK: u32 = offset_of!(TcpHeader, ack) as u32;
const FLAGS: u32 = offset_of!(TcpHeader, flags) as u32;
const CHECK: u32 = offset_of!(TcpHeader, check) as u32;

/// Whether a client's segment is to become the header's. One that is merged and in the tunnel, as
/// happens behind a veth, cannot: the kernel will not cut it.
#[inline(always)]
fn is_first(frame: Tc, packet: &Packet, record: &FlowEntry) -> bool {
    !packet.is_reply()
        && packet.form == Form::Whole
        && packet.seq == record.syn.wrapping_add(1)
        && !packet.has(TcpHeader::SYN | TcpHeader::RST)
        && !packet.replayed
        && (packet.wrapping == 0 || frame.segment_size() == 0)
}

/// Whether a segment would take the header's place, or get to the backend ahead of it.
#[inline(always)]
fn is_too_early(packet: &Packet, record: &FlowEntry) -> bool {
    if packet.is_reply() || packet.form == Form::Error {
        return false;
    }
    if packet.is_syn() {
        return packet.is_fragment();
    }
    let is_in_the_gap = packet.seq.wrapping_sub(record.syn).wrapping_sub(1).cast_signed() < 0;
    // A backend that uses SYN cookies would answer it with a reset.
    let overtakes =
        !record.header_sent.is_set() && packet.form == Form::Whole && !packet.has(TcpHeader::RST);
    is_in_the_gap || overtakes
}

/// Before translation: composes the header, and saves what the segment carries.
#[inline(always)]
fn prepare(frame: Tc, packet: &Packet, record: &mut FlowEntry) -> Outcome {
    let is_first = is_first(frame, packet, record);
    if is_first {
        record.header_sent = Flag::YES;
    } else if is_too_early(packet, record) {
        return Err(Reason::BeforeHeader);
    } else if !packet.is_syn() {
        return Ok(Verdict::Pass);
    }
    if is_first && (packet.payload_len() > 0 || packet.has(TcpHeader::FIN)) {
        frame.replay_copy(packet.leaving)?;
    }
    let header = maps::proxy_header().ok_or(Reason::Rewrite)?;
    // A host that dials its own address has that as source too.
    let vip = packet.tuple.dst;
    let stands_in = maps::vip(&vip).is_some_and(|vip| vip.is_stand_in.is_set());
    let dialled = if stands_in { &packet.tuple.src } else { &packet.tuple.dst };
    header.compose(record.header, &packet.tuple, dialled, |header, addr| {
        write_address::call(header, addr);
    });
    record.header_len = header.bytes().len() as u8;
    if let Some(twin) = flows::twin(record) {
        twin.header_len = record.header_len;
    }
    Ok(Verdict::Pass)
}

#[inline(always)]
fn write_address(header: &mut Header, addr: &Addr) {
    header.address(addr);
}

/// After translation.
#[inline(always)]
fn adjust(frame: Tc, packet: &Packet, record: &mut FlowEntry) -> Result<(), Reason> {
    let (gap, first) = (u32::from(record.header_len), record.syn.wrapping_add(1));
    if !packet.has_transport_header() {
        return Ok(());
    }
    if packet.is_reply() {
        if packet.has(TcpHeader::ACK) && (1..=gap).contains(&first.wrapping_sub(packet.ack)) {
            return renumber(frame, packet, ACK, packet.ack, first);
        }
        if packet.has(TcpHeader::ACK) && !packet.has(TcpHeader::SYN) {
            record.header = Version::NONE;
            flows::twin(record).into_iter().for_each(|twin| twin.header = Version::NONE);
        }
        return Ok(());
    }

    let is_first = is_first(frame, packet, record);
    if is_first || packet.is_syn() || (packet.has(TcpHeader::RST) && packet.seq == first) {
        renumber(frame, packet, SEQ, packet.seq, packet.seq.wrapping_sub(gap))?;
    }
    // Fast Open's data would land where the header belongs. The client sends it again.
    let has_early_data = packet.is_syn() && packet.payload_len() > 0;
    if is_first || has_early_data {
        replace_payload(frame, packet, record, is_first)
    } else {
        Ok(())
    }
}

#[inline(always)]
fn renumber(frame: Tc, packet: &Packet, field: u32, old: u32, new: u32) -> Result<(), Reason> {
    frame.write(packet.transport() + field, new.to_be())?;
    let body = Sum::number(new) - Sum::number(old);
    let change = Change { family: packet.family, pseudo_header: Sum::ZERO, body, optional: false };
    frame.update_checksum(packet.transport() + CHECK, change)
}

/// By the header, or by nothing.
#[inline(always)]
fn replace_payload(
    frame: Tc,
    packet: &Packet,
    record: &FlowEntry,
    by_header: bool,
) -> Result<(), Reason> {
    let (family, tcp, end) =
        (packet.family, packet.transport(), IP + u32::from(packet.headers_len));
    let header = maps::proxy_header().ok_or(Reason::Rewrite)?;
    let (bytes, mut sum) =
        if by_header { (header.bytes(), header.sum()) } else { (&[][..], Sum::ZERO) };
    let len = u32::from(packet.headers_len) + bytes.len() as u32;
    frame.set_len(IP + len);
    // Counted from one, the verifier can see that it is not empty.
    if let Some(bytes) =
        bytes.get(..=core::hint::black_box(bytes.len().wrapping_sub(1)) % 128).filter(|_| by_header)
    {
        frame.write_bytes(end, bytes)?;
        frame.write(tcp + FLAGS, packet.flags & !TcpHeader::FIN | TcpHeader::PSH)?;
    }

    let (field, new) = if family.is_v4() {
        (offset_of!(Ipv4Hdr, tot_len), len)
    } else {
        (offset_of!(Ipv6Hdr, payload_len), len - Ipv6Hdr::LEN as u32)
    };
    let (at, new) = (IP + field as u32, (new as u16).to_be_bytes());
    if family.is_v4() {
        headers::update_ipv4(frame, IP, Sum::pair(new) - Sum::pair(frame.read(at)?))?;
    }
    frame.write(at, new)?;

    // A right checksum makes the old segment's sum zero, so the change is the new segment's sum
    // under the old pseudo-header. The old payload need not be read.
    for at in (tcp..).step_by(4).take(15) {
        if at >= end {
            break;
        }
        sum = sum + Sum::word(frame.read(at)?);
    }
    let old_len = packet.len.wrapping_sub(packet.ip_len.into());
    let addresses = Sum::addr(&record.to.src) + Sum::addr(&record.to.dst);
    let body = sum + addresses + Sum::number(old_len + u32::from(record.to.protocol.0));
    let pseudo_header = Sum::number(len) - Sum::number(packet.len);
    frame.update_checksum(tcp + CHECK, Change { family, pseudo_header, body, optional: false })
}
