//! What membership and the Services make of an election.

use std::{collections::BTreeMap, net::IpAddr};

use lb_common::wire::claim::{NodeHash, Term};

use super::{Hold, OwnedVips, Rank};
use crate::plan::{Candidate, Cluster, node_hash};

/// How this node is placed, whatever the VIP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuorumState {
    pub node_hash: NodeHash,
    /// It reaches most of the nodes that have had an agent.
    pub is_quorate: bool,
    /// It hears the agent of every node that lives.
    pub hears_all: bool,
    /// The least term to give a new claim. Taken from the calendar, it outbids even an owner that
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
pub struct Lead<'a> {
    claim: Rank,
    node: &'a str,
    is_offered: bool,
}

/// Only the word of a `peer` counts whose node and agent both live, or that most others reach.
pub fn leads<'a>(
    cluster: &Cluster,
    peers: impl Iterator<Item = (&'a str, &'a OwnedVips)>,
) -> BTreeMap<IpAddr, Lead<'a>> {
    let mut leads: BTreeMap<IpAddr, Lead> = BTreeMap::new();
    for (node, holdings) in peers.filter(|(_, held)| !held.is_empty()) {
        let Some(view) = cluster.nodes.get(node).filter(|view| view.agent_alive) else { continue };
        let counts =
            |(_, hold): &(_, &Hold)| view.alive || (view.is_unreachable && hold.is_quorate);
        for (&vip, hold) in holdings.iter().filter(counts) {
            let lead =
                Lead { claim: hold.claim(node_hash(node)), node, is_offered: hold.is_offered };
            if leads.get(&vip).is_none_or(|other| other.claim < lead.claim) {
                leads.insert(vip, lead);
            }
        }
    }
    leads
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ElectionInput {
    pub lead: Option<Rank>,
    /// The lead has offered the VIP, and this node is fitter.
    pub may_succeed: bool,
    /// This node's place in the line for it; `None` if it cannot answer for it.
    pub place: Option<u32>,
    /// A fitter node is ready to.
    pub is_outclassed: bool,
}

impl ElectionInput {
    /// A VIP that `is_new` waits a little for a node that is starting. Otherwise, the first of a
    /// cluster's nodes to be ready would take them all, for good.
    pub fn of(this: &str, contenders: &[Candidate], lead: Option<&Lead>, is_new: bool) -> Self {
        let is_in_line = |it: &&Candidate| it.is_ready || is_new;
        let merit = |node: &str| contenders.iter().find(|it| it.node == node).map(|it| it.merit);
        let (own, best) = (merit(this), contenders.iter().find(|it| it.is_ready));
        let place = contenders.iter().filter(is_in_line).position(|it| it.node == this);
        Self {
            lead: lead.map(|lead| lead.claim),
            may_succeed: lead.is_some_and(|lead| lead.is_offered && own > merit(lead.node)),
            place: place.map(|place| place as u32),
            is_outclassed: best.map(|best| best.merit) > own,
        }
    }
}
