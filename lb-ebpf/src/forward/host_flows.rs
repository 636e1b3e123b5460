//! Handles packets that come from a frontend's address and port, but match no flow entry.
//!
//! If the VIP is a node's address, that node's kernel may have masqueraded a pod's flow to the very
//! port of a frontend. The replies to such a *host flow* must reach the kernel rather than the
//! Service, so the node tracks it, in the table of detours. If the flow goes to another node, that
//! node must not take the replies for hairpin requests either. Any other packet from a frontend
//! speaks for the Service, and may go only to the clients that the frontend admits.

use crate::{
    conntrack,
    packet::{Form, Packet},
    sys::prelude::*,
};

subprogram!(filter_outgoing(tc, packet: &Packet) -> Outcome);
subprogram!(matches_host_flow(packet: &Packet) -> bool);
subprogram!(is_untracked(request: &Tuple) -> bool);
subprogram!(is_from_a_peers_frontend(incoming: &Tuple) -> bool);
subprogram!(track_peers_flow(incoming: &Tuple) -> bool);
subprogram!(track_host_flow(outgoing: &Tuple, creates: bool) -> bool);

/// Checks a packet that is on its way out of a device.
#[inline(always)]
pub fn admit_outgoing(frame: Tc, packet: &Packet) -> Result {
    if maps::may_be_a_vip(&packet.tuple.src) {
        filter_outgoing::call(frame, packet)?;
    }
    Ok(())
}

/// Whether what looks like a client's request is a reply in a host flow of this node.
#[inline(always)]
pub fn is_reply_to_this_host(packet: &Packet, frontend: &Frontend) -> bool {
    frontend.is_at_this_node.is_set() && matches_host_flow::call(packet)
}

/// Whether what looks like a hairpin request is a reply in a host flow of any node. Should a packet
/// for a peer be a request after all, the peer serves it as any client's.
#[inline(always)]
pub fn is_reply_to_any_host(packet: &Packet, frontend: &Frontend) -> bool {
    frontend.is_node_address.is_set()
        && (matches_host_flow::call(packet)
            || (is_at_a_peer(frontend) && !packet.may_open() && is_untracked::call(&packet.tuple)))
}

/// Tracks a peer's host flow as its packet comes in by an uplink. Only UDP needs that, because only
/// a datagram's reply looks like the first packet of a flow.
#[inline(always)]
pub fn track_incoming(packet: &Packet) {
    let tuple = &packet.tuple;
    // One call follows the other, since the stack would not hold both.
    if packet.is_udp() && maps::may_be_a_vip(&tuple.src) && is_from_a_peers_frontend::call(tuple) {
        track_peers_flow::call(tuple);
    }
}

#[inline(always)]
fn is_at_a_peer(frontend: &Frontend) -> bool {
    frontend.is_node_address.is_set() && !frontend.is_at_this_node.is_set()
}

#[inline(always)]
fn is_from_a_peers_frontend(incoming: &Tuple) -> bool {
    let request = Tuple { side: Side::REQUEST, ..incoming.reversed() };
    maps::frontend(&request).is_some_and(is_at_a_peer) && is_untracked(&request)
}

#[inline(always)]
fn track_peers_flow(incoming: &Tuple) -> bool {
    track_host_flow::call(&Tuple { side: Side::REPLY, ..*incoming }, true)
}

/// Whether a tuple is that of no hairpin request, before its translation or after.
#[inline(always)]
fn is_untracked(request: &Tuple) -> bool {
    !conntrack::is_tracked(&{ *request }) && conntrack::translated_for(request).is_none()
}

#[inline(always)]
fn filter_outgoing(frame: Tc, packet: &Packet) -> Outcome {
    let request = packet.tuple.reversed();
    // A peer has filtered what left from its own address.
    let Some(frontend) = maps::frontend(&request).filter(|it| !is_at_a_peer(it)) else {
        return PASS;
    };
    if frontend.is_at_this_node.is_set() {
        // A backend on the host sends from that socket too, but neither forwards nor connects. Our
        // own rejections count as forwarded.
        let is_a_rejection = packet.form == Form::IcmpError || packet.has(TcpHeader::RST);
        let is_host_flow = (frame.is_forwarded() || packet.is_syn())
            && !is_a_rejection
            && conntrack::find(&request).is_none_or(|entry| entry.has_ended());
        if track_host_flow::call(&packet.tuple, is_host_flow) {
            return PASS;
        }
    }
    if maps::admits(frontend.filter, &request.src) { PASS } else { Err(Reason::SourceRange) }
}

#[inline(always)]
fn matches_host_flow(packet: &Packet) -> bool {
    let outgoing = Tuple { side: Side::REPLY, ..packet.tuple.reversed() };
    if packet.is_syn() {
        Detour::delete(&outgoing);
    }
    track_host_flow::call(&outgoing, false)
}

/// Refreshes a host flow's entry, or `creates` one. Returns whether the flow has an entry.
#[inline(always)]
fn track_host_flow(outgoing: &Tuple, creates: bool) -> bool {
    let (key, seen) = (*outgoing, sys::now());
    if let Some(known) = Detour::lookup(&key) {
        known.seen = seen;
        return true;
    }
    if creates {
        Detour { seen, ..Detour::default() }.insert(&key);
    }
    creates
}
