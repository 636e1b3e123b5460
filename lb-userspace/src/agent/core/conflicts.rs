//! Follows the ARP and NDP that others send about VIPs: nodes' claims, and other hosts' conflicts.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::Range,
    time::{Duration, Instant},
};

use lb_common::{
    net::Mac,
    wire::claim::{NeighbourEvent, Purpose},
};

use super::Core;
use crate::{
    cluster::Ports,
    election::Actions,
    model::{NodeName, Problem},
    plan::{self, Cluster},
};

/// The shortest time between two defences of an address (RFC 5227, 2.4).
const DEFEND_INTERVAL: Duration = Duration::from_secs(10);
/// How long after its last frame a host is still reported, and a node still counts as on the wire.
const HOST_MEMORY: Duration = Duration::from_secs(90);
const NODE_MEMORY: Duration = Duration::from_secs(10);
/// A node that has just started may claim an address before its first gossip has come round.
const GOSSIP_GRACE: Duration = Duration::from_secs(2);

/// Who has been heard on the wire, and should not have been.
#[derive(Default)]
pub struct Conflicts {
    /// The other host that claims a VIP, with when that was last defended.
    hosts: BTreeMap<IpAddr, (Mac, Instant)>,
    /// The nodes that were not heard otherwise, from their first frame to their last.
    nodes: BTreeMap<NodeName, Range<Instant>>,
    reported: Option<Instant>,
}

impl Conflicts {
    /// Whether the time that has passed since the last report changes it.
    pub fn has_news(&self, now: Instant) -> bool {
        let nodes =
            self.nodes.values().flat_map(|it| [it.start + GOSSIP_GRACE, it.end + NODE_MEMORY]);
        let hosts = self.hosts.values().map(|&(_, last)| last + HOST_MEMORY);
        nodes.chain(hosts).any(|then| self.reported < Some(then) && then <= now)
    }

    /// Each VIP that another host claims, with its MAC address.
    pub fn hosts(&self) -> impl Iterator<Item = (IpAddr, String)> {
        self.hosts.iter().map(|(&vip, (mac, _))| (vip, format!("{mac:?}")))
    }

    /// Returns whether it is time to defend the VIP.
    fn hear_host(&mut self, vip: IpAddr, mac: Mac, now: Instant) -> bool {
        let is_due = self.hosts.get(&vip).is_none_or(|&(_, last)| now >= last + DEFEND_INTERVAL);
        self.hosts.extend(is_due.then_some((vip, (mac, now))));
        is_due
    }

    pub fn problems(&mut self, cluster: &Cluster, ports: Ports, now: Instant) -> Vec<Problem> {
        self.reported = Some(now);
        self.hosts.retain(|_, &mut (_, last)| now < last + HOST_MEMORY);
        self.nodes.retain(|name, heard| {
            let is_apart = cluster.nodes.get(name).is_some_and(|it| !(it.alive && it.agent_alive));
            is_apart && now < heard.end + NODE_MEMORY
        });
        let blocked = |(name, heard): (&NodeName, &Range<Instant>)| {
            let view =
                cluster.nodes.get(name).filter(|it| !it.agent_alive && !it.has_another_key)?;
            let ports = match view.alive {
                true => format!("port {}", ports.membership),
                false => format!("ports {} and {}", ports.tunnel, ports.membership),
            };
            let (node, this) = (name.clone(), cluster.this.clone());
            let is_overdue = now >= heard.start + GOSSIP_GRACE;
            is_overdue.then_some(Problem::GossipBlocked { node, this, ports })
        };
        let hosts = self.hosts().map(|(vip, mac)| Problem::AddressConflict { vip, mac });
        hosts.chain(self.nodes.iter().filter_map(blocked)).collect()
    }
}

impl Core {
    pub(super) fn hear(&mut self, frames: Vec<NeighbourEvent>, now: Instant) {
        let (mut actions, mut claimants) = (Actions::default(), BTreeSet::new());
        for NeighbourEvent { vip, claim, sender, .. } in frames {
            let vip = vip.into();
            if claim.purpose != Purpose::NONE {
                self.vips.election.hear(vip, &claim, &mut actions);
                claimants.insert(claim.node_hash());
                continue;
            }
            if self.vips.election.owns(vip) && self.conflicts.hear_host(vip, sender, now) {
                self.pending.changes.frames.defences.insert(vip);
                self.pending.review_node = true;
            }
            self.hear_the_other_side(vip, &mut actions);
        }
        let apart =
            self.desired.node.cluster.peers().filter(|(_, it)| !(it.alive && it.agent_alive));
        for (name, _) in apart.filter(|(name, _)| claimants.contains(&plan::node_hash(name))) {
            self.conflicts.nodes.entry(name.clone()).or_insert(now..now).end = now;
        }
        self.act(actions);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_overdue_from_its_first_claim_and_forgotten_after_its_last() {
        let (mut conflicts, start) = (Conflicts::default(), Instant::now());
        let (mut cluster, ports) = (Cluster::example(2), Ports { tunnel: 1, membership: 2 });
        cluster.nodes.get_mut("n2").unwrap().agent_alive = false;
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        conflicts.nodes.insert("n2".into(), at(0)..at(1_500));
        let look =
            |it| (conflicts.has_news(at(it)), conflicts.problems(&cluster, ports, at(it)).len());
        let seen = [1_999, 2_000, 11_499, 11_500].map(look);
        assert_eq!(seen, [(false, 0), (true, 1), (false, 1), (true, 0)]);
        assert!(conflicts.nodes.is_empty());
    }
}
