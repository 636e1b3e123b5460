//! Decides what becomes of a packet. Nothing here changes the frame: [`act`] does.

pub mod home;
pub mod inside;
pub mod relay;
pub mod tunnel;
pub mod unclaimed;

use lb_common::{
    Flag,
    maps::{Backend, Frontend, Path, Settings, Vip},
    net::{Addr, Endpoint},
    pinned::{
        counters::Reason,
        flow::{Detour, FlowEntry, Origin},
    },
    wire::{
        hash::FlowHash,
        tunnel::{Kind, Step},
    },
};

use crate::{
    act::{self, Message, Outcome, Then},
    backends, flows,
    kernel::{
        Frame,
        maps::{self, Memo},
        subprogram::subprogram,
    },
    packet::{Form, Packet},
};

subprogram!(is_still_admitted(reply: &FlowEntry));

/// The message that hands a packet to the node of `backend`.
#[inline(always)]
pub fn steer_to(
    backend: &'static Endpoint,
    path: &'static Path,
    step: Step,
    hash: FlowHash,
    frontend: &Frontend,
) -> Message<'static> {
    let (addr, port, may_grow) = (&backend.addr, backend.port, Flag(frontend.proxy.0));
    Message { path, addr, hash, port, step, kind: Kind::STEER, may_grow }
}

#[inline(always)]
pub fn admit(packet: &Packet, frontend: &Frontend) -> Result<(), Reason> {
    let admitted = maps::admits(frontend.filter, &packet.tuple.src);
    if admitted { Ok(()) } else { Err(Reason::SourceRange) }
}

/// The way to the node with this tunnel address, if it is a peer and alive.
#[inline(always)]
pub fn path_to(node: &Addr, packet: &Packet) -> Option<&'static Path> {
    maps::path(maps::node(node)?.path(packet.family)).filter(|path| path.alive.is_set())
}

/// Tells most of other people's traffic, without a hashed look-up.
#[inline(always)]
pub fn is_plainly_foreign(packet: &Packet, settings: &Settings) -> bool {
    packet.form == Form::Whole
        && packet.tuple.dst_port != settings.tunnel_port
        && !maps::may_be_a_vip(&packet.tuple.dst)
}

/// Whether this node takes a request from outside.
#[inline(always)]
pub fn admit_from_outside(packet: &Packet, frontend: &Frontend) -> Result<(), Reason> {
    if frontend.excluded.is_set() { Err(Reason::Excluded) } else { admit(packet, frontend) }
}

/// Where an entry node sends a request, unless that stays here. It reads no flow table, no clock
/// and no route.
#[inline(always)]
pub fn steer(packet: &Packet, frontend: &Frontend, hash: FlowHash) -> Option<&'static Backend> {
    let stays = frontend.prefers_local.is_set()
        && (!frontend.local.is_empty()
            || flows::find(&packet.tuple).is_some()
            || Detour::recall(&packet.tuple).is_some());
    if stays {
        None
    } else {
        backends::by_hash(&frontend.table, hash).filter(|backend| backend.place.is_on_a_peer())
    }
}

/// The record that claims a packet as a backend's reply.
#[inline(always)]
pub fn claim_reply(packet: &Packet) -> Option<&'static mut FlowEntry> {
    if packet.has_ports() && packet.defect.is_none() { flows::claim_reply(packet) } else { None }
}

/// Whether no edit has barred the client since its flow began.
#[inline(always)]
fn is_still_admitted(reply: &FlowEntry) -> bool {
    let request = reply.to.reversed();
    // Only a frontend with no filter has a lane, and that is the quicker to find.
    maps::lane(&request).is_some()
        || maps::frontend(&request).is_none_or(|it| maps::admits(it.filter, &request.src))
}

#[inline(always)]
pub fn reply(frame: impl Frame, packet: &Packet, record: &mut FlowEntry) -> Outcome {
    if !is_still_admitted::call(record) {
        return Err(Reason::SourceRange);
    }
    // Also for a flow that did not come through the tunnel: its entry node may change.
    if packet.is_syn_ack() && packet.is_tcp() && record.origin == Origin::OUTSIDE {
        act::clamp_mss(frame, packet)?;
    }
    let then = if record.origin.keeps_source() { Then::Onward } else { Then::Back };
    act::translate(frame, packet, record, then)
}

/// Whether a packet is ours to serve or to refuse, though it may match no frontend.
///
/// At a node's address, that is the host's business. But the kernel reads more than we do, and may
/// find a filtered port in a packet that shows us none. A later fragment is of no use without its
/// first, which is judged as it comes.
#[inline(always)]
pub fn is_ours_anyway(packet: &Packet, vip: &Vip) -> bool {
    let hides_its_ports = packet.defect.is_some_and(|defect| defect != Reason::Fragment);
    !vip.is_node_address.is_set() || (hides_its_ports && vip.is_filtered.is_set())
}

/// A packet for a VIP that matches no frontend.
#[inline(always)]
pub fn stray(frame: impl Frame, packet: &Packet) -> Outcome {
    if let Some(defect) = packet.defect {
        act::give_up(frame, packet, defect)
    } else if act::is_ping(packet) {
        act::pong(frame, packet)
    } else if packet.is_icmp() || packet.form == Form::Error {
        Err(Reason::Icmp)
    } else {
        let reason = if packet.has_ports() { Reason::ClosedPort } else { Reason::UnknownProtocol };
        act::refuse(frame, packet, reason)
    }
}
