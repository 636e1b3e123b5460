//! What membership and the Services make of an election.

use std::net::IpAddr;

use lb_common::wire::claim::{NodeHash, Term};

use super::{OwnedVips, Rank};
use crate::{
    model::NodeName,
    plan::{Candidate, Cluster, node_hash},
};

/// This node's part in the cluster, whatever the VIP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuorumState {
    pub node_hash: NodeHash,
    /// It reaches most of the nodes that have had an agent.
    pub is_quorate: bool,
    /// It hears the agent of every node that lives.
    pub hears_all: bool,
    /// The least term to give a new claim. Taken from the calendar, it beats even an owner that
    /// this node has never heard of.
    pub floor: Term,
}

impl QuorumState {
    /// A node that `is_isolated` gets no answer at all, and has only begun to find that out.
    pub fn of(this: &str, cluster: &Cluster, is_isolated: bool, floor: Term) -> Self {
        let members = cluster.nodes.values().filter(|node| node.alive || node.is_member).count();
        let live = || cluster.nodes.values().filter(|node| node.alive);
        Self {
            node_hash: node_hash(this),
            is_quorate: !is_isolated && 2 * live().count() > members,
            hears_all: live().all(|node| node.agent_alive),
            floor,
        }
    }
}

/// The greatest claim that gossip brings for a VIP.
#[derive(Clone, Copy)]
pub struct Leader<'a> {
    rank: Rank,
    node: &'a NodeName,
    is_offered: bool,
}

/// A peer's claim counts only if its node and its agent both live, or if most others reach it.
pub fn leader<'a>(
    vip: IpAddr,
    cluster: &Cluster,
    peers: impl Iterator<Item = (&'a NodeName, &'a OwnedVips)>,
) -> Option<Leader<'a>> {
    let claim = |(node, owned): (&'a NodeName, &OwnedVips)| {
        let (hold, view) = (owned.get(&vip)?, cluster.nodes.get(node)?);
        let counts = view.agent_alive && (view.alive || (view.is_unreachable && hold.is_quorate));
        let is_offered = hold.is_offered;
        counts.then(|| Leader { rank: hold.rank(node_hash(node)), node, is_offered })
    };
    peers.filter_map(claim).max_by_key(|leader| leader.rank)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ElectionInput {
    pub leader: Option<Rank>,
    /// The leader has offered the VIP, and this node is fitter.
    pub may_take_over: bool,
    /// This node's place among the candidates, if it is one.
    pub position: Option<u32>,
    /// A fitter node is ready to.
    pub is_outranked: bool,
}

impl ElectionInput {
    /// A VIP that `is_new` waits a little for a node that is starting. Otherwise, the first of a
    /// cluster's nodes to be ready would take them all, for good.
    pub fn of(
        this: &NodeName,
        candidates: &[Candidate],
        leader: Option<Leader>,
        is_new: bool,
    ) -> Self {
        let is_candidate = |it: &&Candidate| it.is_ready || (is_new && leader.is_none());
        let priority =
            |node: &NodeName| candidates.iter().find(|it| it.node == node).map(|it| it.priority);
        let (own, best) = (priority(this), candidates.iter().find(|it| it.is_ready));
        let position = candidates.iter().filter(is_candidate).position(|it| it.node == this);
        Self {
            leader: leader.map(|leader| leader.rank),
            may_take_over: leader
                .is_some_and(|leader| leader.is_offered && own > priority(leader.node)),
            position: position.map(|position| position as u32),
            is_outranked: best.map(|best| best.priority) > own,
        }
    }
}
