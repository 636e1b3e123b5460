//! Chooses the metric of this node's exported routes, so that they beat those of dead agents.

use super::Members;
use crate::{
    cluster::{Peer, Peers},
    plan::{Level, RoutePreference},
};

/// Heartbeats do not count here. An agent that is still heard would match each better metric.
fn is_at_work(peer: &Peer) -> bool {
    peer.agent_alive && peer.state.forwarding
}

/// What this node gossips. `exported` is the best metric among its routes in the kernel.
pub fn own(exported: Option<u32>, peers: &Peers, members: &Members) -> RoutePreference {
    let held = exported.map(Level::of_metric);
    // A router without BFD keeps a dead node's routes for minutes, and any router those of a node
    // that is only cut off from the others. But a node that misses most is itself the one cut off.
    let missing = members.keys().filter(|&name| !peers.nodes.get(name).is_some_and(Peer::is_alive));
    let is_cut_off = 2 * missing.count() > members.len() + 1;
    let is_idle = |peer: &Peer| !is_at_work(peer) && (peer.is_alive() || !is_cut_off);
    let idle = peers.nodes.iter().filter(|(_, peer)| is_idle(peer));
    let last = |name| RoutePreference {
        held: members.get(name).copied().unwrap_or_default(),
        ..RoutePreference::default()
    };
    let mut preference =
        RoutePreference::new(held.unwrap_or_default(), idle.map(|(name, _)| last(name)));
    // Or it may be the last one left, and must not fall behind the dead.
    if is_cut_off {
        preference.needed = preference.needed.max(preference.held);
    }
    preference
}

/// The metric that this node's routes should have.
pub fn metric(own: RoutePreference, peers: &Peers) -> u32 {
    let live = peers.nodes.values().filter(|peer| is_at_work(peer));
    own.level(live.map(|peer| peer.state.route_preference)).metric()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{NodeState, Presence};

    /// That of a node whose peers are up, or dead.
    fn metric(up: &[bool]) -> u32 {
        let peer = |(number, &alive): (usize, &bool)| {
            let presence = if alive { Presence::Alive } else { Presence::default() };
            let state = NodeState { forwarding: true, ..NodeState::default() }.into();
            (
                number.to_string().into(),
                Peer { presence, agent_alive: alive, state, ..Peer::default() },
            )
        };
        let peers = Peers { nodes: up.iter().enumerate().map(peer).collect(), ..Peers::default() };
        own(
            None,
            &peers,
            &peers.nodes.keys().map(|name| (name.clone(), Level::default())).collect(),
        )
        .needed
        .metric()
    }

    #[test]
    fn only_the_larger_side_of_a_partition_gets_the_better_metric() {
        assert_eq!(metric(&[true, true]), 100);
        assert_eq!(metric(&[true, false]), 99);
        assert_eq!(metric(&[false, false]), 100);
        assert_eq!(metric(&[false]), 99, "one of two must take over");
    }
}
