//! Lines up the nodes that could answer for a VIP on its subnet.

use std::{cmp::Reverse, net::IpAddr};

use lb_common::wire::{claim::NodeHash, hash::Hasher};

use super::{Cluster, NodeView, Placement};
use crate::model::NodeName;

/// What makes one node a fitter owner than another, and so is worth a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnerPriority {
    frontends: usize,
    is_staying: bool,
    preferred: usize,
}

pub struct Candidate<'a> {
    pub node: &'a NodeName,
    pub priority: OwnerPriority,
    pub is_ready: bool,
}

pub fn node_hash(node: &str) -> NodeHash {
    NodeHash(hash(Hasher::default(), node) as u32)
}

fn hash(start: Hasher, node: &str) -> u64 {
    node.bytes().fold(start, |hash, byte| hash.word(byte.into())).finish()
}

/// A node's rank for a VIP. Nodes that agree on who is alive agree on the highest, with no message
/// (rendezvous hashing).
pub(super) fn rank(vip: IpAddr, node: &str) -> u64 {
    hash(Hasher::default().addr(&vip.into()), node)
}

/// The nodes on a VIP's subnet or, if it is on nobody's, those with an uplink that has no address.
/// With none of those either, all that have a link.
fn able_to_answer(vip: IpAddr, cluster: &Cluster) -> impl Iterator<Item = (&NodeName, &NodeView)> {
    let tiers: [fn(&NodeView, IpAddr) -> bool; 3] = [
        NodeView::is_connected_to,
        |view, _| view.network.has_bare_uplink,
        |view, _| !view.network.subnets.is_empty(),
    ];
    let first = tiers.into_iter().find(|fits| cluster.nodes.values().any(|view| fits(view, vip)));
    cluster.nodes.iter().filter(move |(_, view)| first.is_some_and(|fits| fits(view, vip)))
}

/// The nodes with a live agent that could own `vip`, the first choice first. It has a
/// placement for each frontend.
pub fn candidates<'a>(
    vip: IpAddr,
    placements: &[&Placement],
    cluster: &'a Cluster,
) -> Vec<Candidate<'a>> {
    let count =
        |holds: &dyn Fn(&Placement) -> bool| placements.iter().filter(|it| holds(it)).count();
    let candidate = |(node, view): (&'a NodeName, &NodeView)| {
        let priority = OwnerPriority {
            frontends: count(&|it| !it.excluded_nodes.contains(node)),
            is_staying: !view.is_draining,
            preferred: count(&|it| it.preferred.contains(node)),
        };
        let candidate = Candidate { node, priority, is_ready: view.alive && view.is_ready };
        (view.agent_alive && priority.frontends > 0).then_some(candidate)
    };
    let mut candidates = Vec::from_iter(able_to_answer(vip, cluster).filter_map(candidate));
    candidates.sort_by_cached_key(|&Candidate { node, priority, .. }| {
        let is_sound = count(&|it| it.failing.contains(node)) == 0;
        Reverse((priority, is_sound, rank(vip, node), node))
    });
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elect<'a>(vip: IpAddr, placement: &Placement, cluster: &'a Cluster) -> Option<&'a str> {
        candidates(vip, &[placement], cluster).first().map(|first| &**first.node)
    }

    fn owners(preferred: &[&str], cluster: &Cluster) -> Vec<String> {
        let preferred = preferred.iter().map(|&node| node.into()).collect();
        let placement = Placement { preferred, ..Placement::default() };
        (100..=250)
            .map(|n| elect([192, 0, 2, n].into(), &placement, cluster).unwrap().into())
            .collect()
    }

    #[test]
    fn addresses_are_spread_and_only_a_dead_agents_move() {
        let mut cluster = Cluster::example(3);
        let before = owners(&[], &cluster);
        for node in cluster.nodes.keys() {
            assert!(before.iter().filter(|owner| **owner == **node).count() > 30);
        }
        cluster.nodes.get_mut("n2").unwrap().agent_alive = false;
        let after = owners(&[], &cluster);
        assert!(
            before.iter().zip(&after).all(|(before, after)| (before == after) != (before == "n2"))
        );
    }

    #[test]
    fn under_the_local_policy_a_node_with_a_backend_owns() {
        let cluster = Cluster::example(3);
        assert!(owners(&["n3"], &cluster).iter().all(|owner| owner == "n3"));
        assert_eq!(owners(&["gone"], &cluster), owners(&[], &cluster));
    }

    #[test]
    fn a_node_that_drains_or_cannot_reach_its_pods_comes_last() {
        let mut cluster = Cluster::example(3);
        cluster.nodes.get_mut("n1").unwrap().is_draining = true;
        let placement = Placement { failing: ["n2".into()].into(), ..Placement::default() };
        for vip in (100..=250).map(|n| [192, 0, 2, n].into()) {
            let candidates = candidates(vip, &[&placement], &cluster);
            assert!(candidates.iter().map(|it| &**it.node).eq(["n3", "n2", "n1"]));
        }
    }

    #[test]
    fn off_the_subnet_any_node_with_a_link_may_own() {
        let mut cluster = Cluster::example(2);
        let owner = |cluster: &Cluster| {
            elect([203, 0, 113, 1].into(), &Placement::default(), cluster).map(str::to_owned)
        };
        for _ in 0..2 {
            let cut_off = owner(&cluster).unwrap();
            cluster.nodes.get_mut(&*cut_off).unwrap().network.subnets.clear();
        }
        assert_eq!(owner(&cluster), None);
    }

    /// A change here gives an address two owners in a cluster of mixed releases.
    #[test]
    fn golden() {
        assert_eq!(node_hash("n1"), NodeHash(3356203910));
        assert_eq!(owners(&[], &Cluster::example(3))[..8].join(" "), "n2 n2 n1 n2 n1 n3 n3 n1");
    }
}
