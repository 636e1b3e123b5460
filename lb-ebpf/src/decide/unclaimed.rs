//! Packets that leave from a frontend's address and port, though no flow's record claims them.
//!
//! At a node's address, that node's kernel may have masqueraded a pod's flow to that very port. Its
//! answers must reach the kernel rather than the Service, so that node remembers the flow. If it goes
//! to another node, that one must not catch the answers as its own requests either. Any other packet
//! speaks for the Service, and only to the clients that it admits.

use lb_common::{
    maps::Frontend,
    pinned::{
        counters::Reason,
        flow::{Detour, Side, Tuple},
    },
};

use crate::{
    act::{Outcome, Verdict},
    flows,
    kernel::{
        self, Tc,
        maps::{self, Memo},
        subprogram::subprogram,
    },
    packet::{Form, Packet, TcpHeader},
};

subprogram!(judge(tc, packet: &Packet) -> Outcome);
subprogram!(answers_the_host(packet: &Packet));
subprogram!(answers_a_peer(packet: &Packet));
subprogram!(is_a_peers_flow(incoming: &Tuple));
subprogram!(note_a_peers(incoming: &Tuple));
subprogram!(note(outgoing: &Tuple, is_the_kernels: bool));

/// For a packet that is on its way out of a device.
#[inline(always)]
pub fn admit(frame: Tc, packet: &Packet) -> Result<(), Reason> {
    if maps::may_be_a_vip(&packet.tuple.src) {
        judge::call(frame, packet)?;
    }
    Ok(())
}

/// Whether what looks like a request is the answer to a flow of this host's kernel.
#[inline(always)]
pub fn is_for_the_host(packet: &Packet, frontend: &Frontend) -> bool {
    frontend.is_at_this_node.is_set() && answers_the_host::call(packet)
}

/// Whether what looks like a request of this node's is the answer to a flow of any node's kernel.
#[inline(always)]
pub fn is_an_answer(packet: &Packet, frontend: &Frontend) -> bool {
    frontend.is_node_address.is_set()
        && (answers_the_host::call(packet)
            || (is_a_peers(frontend) && answers_a_peer::call(packet)))
}

/// For a packet that has come in by an uplink. Only the answer to a datagram looks like a flow's
/// first packet, and so only UDP needs remembering.
#[inline(always)]
pub fn notice(packet: &Packet) {
    let tuple = &packet.tuple;
    if packet.is_udp() && maps::may_be_a_vip(&tuple.src) && is_a_peers_flow::call(tuple) {
        note_a_peers::call(tuple);
    }
}

#[inline(always)]
fn is_a_peers(frontend: &Frontend) -> bool {
    frontend.is_node_address.is_set() && !frontend.is_at_this_node.is_set()
}

#[inline(always)]
fn is_a_peers_flow(incoming: &Tuple) -> bool {
    let request = Tuple { side: Side::REQUEST, ..incoming.reversed() };
    maps::frontend(&request).is_some_and(is_a_peers) && is_unknown(&request)
}

/// One call follows the other, since the stack would not hold both.
#[inline(always)]
fn note_a_peers(incoming: &Tuple) -> bool {
    note::call(&Tuple { side: Side::REPLY, ..*incoming }, true)
}

/// Should it be a request after all, the peer serves it as any client's.
#[inline(always)]
fn answers_a_peer(packet: &Packet) -> bool {
    let request = packet.tuple;
    !packet.may_open() && is_unknown(&request)
}

/// This node keeps state for every request of its own. One that it has translated for a backend at a
/// frontend's socket is known by its replies.
#[inline(always)]
fn is_unknown(request: &Tuple) -> bool {
    flows::find(request).is_none()
        && Detour::recall(request).is_none()
        && flows::find(&request.reversed()).is_none()
}

#[inline(always)]
fn judge(frame: Tc, packet: &Packet) -> Outcome {
    const PASS: Outcome = Ok(Verdict::Pass);

    let request = packet.tuple.reversed();
    // A peer has judged what left from its own address.
    let Some(frontend) = maps::frontend(&request).filter(|it| !is_a_peers(it)) else { return PASS };
    if frontend.is_at_this_node.is_set() {
        // A backend on the host sends from that socket too, but neither forwards nor connects. Our
        // own refusals count as forwarded.
        let is_a_refusal = packet.form == Form::Error || packet.has(TcpHeader::RST);
        let is_the_kernels = (frame.is_forwarded() || packet.is_syn())
            && !is_a_refusal
            && flows::find(&request).is_none_or(|record| record.has_ended());
        if note::call(&packet.tuple, is_the_kernels) {
            return PASS;
        }
    }
    if maps::admits(frontend.filter, &request.src) { PASS } else { Err(Reason::SourceRange) }
}

#[inline(always)]
fn answers_the_host(packet: &Packet) -> bool {
    let outgoing = Tuple { side: Side::REPLY, ..packet.tuple.reversed() };
    if packet.is_syn() {
        Detour::forget(&outgoing);
    }
    note::call(&outgoing, false)
}

/// Returns whether it is a flow of the kernel's, and keeps that in mind.
#[inline(always)]
fn note(outgoing: &Tuple, is_the_kernels: bool) -> bool {
    let (key, seen) = (*outgoing, kernel::now());
    if let Some(known) = Detour::recall(&key) {
        known.seen = seen;
        return true;
    }
    if is_the_kernels {
        Detour { seen, ..Detour::default() }.remember(&key);
    }
    is_the_kernels
}
