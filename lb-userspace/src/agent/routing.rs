//! Keeps the table of routes that BIRD or FRR exports.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{membership::Members, reconcile::Agent};
use crate::{
    cluster::{Peer, Peers},
    dataplane::netlink::exports,
    model::{Export, Host},
    plan::{self, Acceptance, Level, Reach, RouteConstraints, RoutePreference},
};

/// Echoes do not count here. An agent that is still heard would match each bid against it.
fn is_at_work(peer: &Peer) -> bool {
    peer.agent_alive && peer.state.forwarding
}

/// What is held is read from the kernel, since an earlier agent may have put it there.
pub fn bid(host: &Host, peers: &Peers, members: &Members) -> RoutePreference {
    let held = host.ours.exports.iter().map(|export| Level::of_metric(export.metric)).max();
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
    let mut bid = RoutePreference::new(held.unwrap_or_default(), idle.map(|(name, _)| last(name)));
    // Or it may be the last one left, and must not fall behind the dead.
    if is_cut_off {
        bid.needed = bid.needed.max(bid.held);
    }
    bid
}

impl Agent {
    /// Returns what went wrong.
    pub(super) fn export_routes(&self, host: &Host, peers: &Peers) -> Vec<String> {
        let live = peers.nodes.values().filter(|peer| is_at_work(peer));
        let metric = self.state.bid.level(live.map(|peer| peer.state.route_preference)).metric();
        let export = |vip| {
            let device = self.state.links.toward(host, vip)?.index;
            let is_attached = self.datapath.hooks.mode(device).is_some();
            is_attached.then_some(Export { vip, device, table: self.route_table, metric })
        };
        let mut attracted = self.attracted();
        match self.state.key_census.acceptance() {
            Acceptance::Accepted => {}
            Acceptance::Tied => {
                let held = BTreeSet::from_iter(host.ours.exports.iter().map(|export| export.vip));
                attracted.retain(|vip| held.contains(vip));
            }
            Acceptance::Rejected => attracted.clear(),
        }
        let wanted: BTreeSet<_> = attracted.into_iter().filter_map(export).collect();
        exports::reconcile(&host.ours.exports, &wanted)
    }

    fn attracted(&self) -> Vec<IpAddr> {
        let this = BTreeSet::from([self.membership.name.clone()]);
        let mut demands: BTreeMap<IpAddr, Vec<RouteConstraints>> = BTreeMap::new();
        for footprint in self.services.footprints().filter(|it| it.reach == Reach::Routed) {
            demands
                .entry(footprint.frontend.address)
                .or_default()
                .push(RouteConstraints::of(footprint));
        }
        // It would refuse the ports of a Service that shares the address, and that it cannot serve.
        for vip in self.services.lacking().flat_map(|(_, addresses)| addresses) {
            demands.entry(vip).and_modify(|demands| demands.push(RouteConstraints::barring(&this)));
        }
        demands.retain(|_, demands| plan::attracts(demands, &self.state.cluster));
        demands.into_keys().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{NodeState, Presence};

    /// That of a node whose peers are up, or dead.
    fn metric(up: &[bool]) -> u32 {
        let peer = |(number, &alive): (usize, &bool)| {
            let presence = if alive { Presence::Alive } else { Presence::default() };
            let word = NodeState { forwarding: true, ..NodeState::default() }.into();
            (
                number.to_string(),
                Peer { presence, agent_alive: alive, state: word, ..Peer::default() },
            )
        };
        let peers = Peers { nodes: up.iter().enumerate().map(peer).collect(), ..Peers::default() };
        bid(
            &Host::default(),
            &peers,
            &peers.nodes.keys().map(|name| (name.clone(), Level::default())).collect(),
        )
        .needed
        .metric()
    }

    #[test]
    fn only_the_larger_side_of_a_partition_outbids_the_other() {
        assert_eq!(metric(&[true, true]), 100);
        assert_eq!(metric(&[true, false]), 99);
        assert_eq!(metric(&[false, false]), 100);
        assert_eq!(metric(&[false]), 99, "one of two must take over");
    }
}
