//! Finds the node that holds a flow, after a change of backends has steered it to another.
//!
//! The query is the packet itself, with the look-up's [`LookupStep`] in its tunnel header. The queried
//! node sends it back with the answer (see [`super::tunnel`]), so no node keeps state for it.

use lb_common::maps::{MAX_NODES, PathId};

use super::backend_node::{Arrival, Forwarder};
use crate::{conntrack::backends, packet::Packet, sys::prelude::*};

subprogram!(take_step(packet: &Packet, frontend: &Frontend, hash: FlowHash, steered: bool, step: &mut LookupStep) -> PathId);

/// The path to the next node that may hold the flow. Moves `step` past that node.
#[inline(always)]
pub fn next_node(
    packet: &Packet,
    frontend: &Frontend,
    arrival: &Arrival,
    step: &mut LookupStep,
) -> Option<&'static Path> {
    maps::path(take_step::call(packet, frontend, arrival.hash, arrival.is_steered(), step))
}

/// Returns an id, since a subprogram cannot return a pointer.
#[inline(always)]
fn take_step(
    packet: &Packet,
    frontend: &Frontend,
    hash: FlowHash,
    steered: bool,
    step: &mut LookupStep,
) -> PathId {
    let alive = |path: &PathId| maps::path(*path).is_some_and(|path| path.alive.is_set());
    if *step == LookupStep::FIRST {
        *step = LookupStep::PREVIOUS_NODE;
        // Nodes change their tables at different moments, so ours may not name us at all.
        let current = backends::by_hash(&frontend.steering, hash)
            .filter(|backend| backend.locality.is_on_a_peer())
            .map(|backend| backend.path)
            .filter(alive);
        let misdirected = steered && current.is_some();
        // Any datagram may be a flow's first, so only a recent change justifies a query.
        if packet.is_udp() && !misdirected && sys::now() >= frontend.udp_lookup_until {
            return PathId::NONE;
        }
        if let Some(current) = current {
            return current;
        }
    }
    if *step == LookupStep::PREVIOUS_NODE {
        *step = LookupStep::FORMER_METHOD;
        if let Some(previous) = maps::path_in(frontend.nodes_before_change, hash).filter(alive) {
            return previous;
        }
    }
    if *step == LookupStep::FORMER_METHOD {
        *step = LookupStep::after(NodeId::THIS);
        let hash = FlowHash::new(frontend.former_method, &packet.tuple);
        if let Some(former) = maps::path_in(frontend.nodes_by_former_method, hash).filter(alive) {
            return former;
        }
    }
    // The tables tell every node that a hashed UDP flow can have been on.
    if packet.is_udp() && !frontend.scheduler.is_on() && !frontend.udp_may_be_anywhere.is_set() {
        return PathId::NONE;
    }
    let Some(peer) = maps::peer_after(step.last_queried()) else { return PathId::NONE };
    *step = LookupStep::after(peer);
    peer.path(packet.family)
}

/// There are two limits, so that a flood of unknown segments, which are taken to every node, cannot
/// use up the queries that find most flows.
#[inline(always)]
pub fn rate_limit(next: LookupStep) -> RateLimit {
    let is_exhaustive = (1..MAX_NODES).contains(&next.last_queried().0);
    if is_exhaustive { RateLimit::ExhaustiveQueries } else { RateLimit::LikelyQueries }
}

/// Resets a connection that no live node holds. If a node that could not be queried may hold it,
/// the segment is only dropped, and the client sends it again.
#[inline(always)]
pub fn not_found(actions: impl Forwarder, packet: &Packet) -> Outcome {
    let (settings, now) = (maps::settings().ok_or(Reason::Rewrite)?, sys::now());
    if now < settings.grace_until || (settings.has_dead_peer.is_set() && now > settings.lease) {
        return Err(Reason::NodeMissing);
    }
    actions.reject(packet, Reason::UnknownFlow)
}
