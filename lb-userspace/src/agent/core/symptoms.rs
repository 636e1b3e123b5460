//! Says why Services serve nobody. Every agent knows, from its peers' gossip.

use std::{collections::BTreeMap, net::IpAddr, ops::Bound};

use super::{Core, services::ServiceEntry};
use crate::{
    model::{Name, Problem},
    plan::{Cause, Symptom},
    policy::Effect,
};

impl Core {
    /// The hosts that this node and its peers have heard claim a VIP.
    pub(super) fn address_conflicts(&self) -> BTreeMap<IpAddr, String> {
        let peers = self.inputs.peers.nodes.values().filter(|peer| peer.agent_alive);
        let told = peers.flat_map(|peer| peer.state.address_conflicts.clone());
        told.chain(self.conflicts.hosts()).collect()
    }

    /// The node's problems that can keep a Service from serving.
    pub(super) fn obstacles(&self) -> Vec<&Problem> {
        let is_alone = !self.desired.node.cluster.peers().any(|(_, peer)| peer.alive);
        let matters = |problem: &&Problem| match problem {
            Problem::NoCarrier { .. } => is_alone,
            problem => matches!(problem, Problem::MapGrowth { .. } | Problem::Nftables { .. }),
        };
        self.feedback.problems.iter().chain(&self.input_problems).filter(matters).collect()
    }

    pub(super) fn symptom(
        &self,
        (name, entry): (&Name, &ServiceEntry),
        obstacles: &[&Problem],
        conflicts: &BTreeMap<IpAddr, String>,
    ) -> Option<Symptom> {
        let installed = || self.services.installed_of(name, entry);
        let is_in_its_way = |problem: &&Problem| match problem {
            Problem::MapGrowth { .. } => self.services.is_waiting(name),
            Problem::Nftables { closed, .. } => {
                installed().any(|it| it.needs_local_vip && closed.contains(&it.frontend.address))
            }
            _ => installed().next().is_some(),
        };
        let (rules, cluster) = (&self.services.rules, &self.desired.node.cluster);
        let owner = |vip| self.desired.vips.get(&vip)?.owner.as_deref();
        let conflict = |vip| conflicts.get(&vip).cloned();
        let denial = entry.deny_all_reason.as_deref();
        (entry.shortage.as_ref().map(|it| Cause::TablesFull.because(it.to_string())))
            .or_else(|| entry.error.as_ref().map(Symptom::of))
            .or_else(|| {
                let refusal = entry.findings().find(|it| it.effect == Effect::Refused);
                let refusal = refusal.filter(|_| entry.unserved_at().is_some())?;
                Some(Cause::Refused.because(format!("node {} has {refusal}", cluster.this)))
            })
            .or_else(|| obstacles.iter().copied().find(is_in_its_way).map(Symptom::of))
            .or_else(|| entry.plan.symptom(rules, cluster, denial, conflict, owner))
    }

    /// The first `count` after a name, unless this node cannot speak for the cluster.
    pub fn symptoms(&self, after: &Name, count: usize) -> Option<Vec<(Name, Symptom)>> {
        let is_in_touch =
            !self.inputs.peers.is_isolated && self.inputs.objects.stale_since.is_none();
        let (obstacles, conflicts) = (self.obstacles(), self.address_conflicts());
        let later = self.services.entries.range((Bound::Excluded(after), Bound::Unbounded));
        let found = later.filter_map(|(name, entry)| {
            Some((name.clone(), self.symptom((name, entry), &obstacles, &conflicts)?))
        });
        (self.feedback.is_ready && is_in_touch).then(|| found.take(count).collect())
    }
}
