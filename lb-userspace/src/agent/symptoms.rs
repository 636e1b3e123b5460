//! Says why Services serve nobody. Every agent knows, by its peers' words.

use std::{collections::BTreeMap, net::IpAddr, ops::Bound};

use super::{reconcile::Agent, services::Entry};
use crate::{
    model::Name,
    plan::{Cause, FrontendSummary, Symptom},
    policy::Effect,
};

impl Agent {
    /// What this node and its peers have heard.
    pub(super) fn strangers(&self) -> BTreeMap<IpAddr, String> {
        let peers = self.state.inputs.iter().flat_map(|inputs| inputs.peers.nodes.values());
        let told =
            peers.filter(|peer| peer.agent_alive).flat_map(|it| it.state.address_conflicts.clone());
        told.chain(self.rivals.strangers()).collect()
    }

    pub(super) fn symptom(
        &self,
        (name, entry): (&Name, &Entry),
        strangers: &BTreeMap<IpAddr, String>,
    ) -> Option<Symptom> {
        let stranger = |vip| strangers.get(&vip).cloned();
        let refusal = entry.findings().find(|it| it.effect == Effect::Refused);
        let no_room = (entry.shortage.as_ref().map(ToString::to_string))
            .or_else(|| entry.error.clone())
            .or_else(|| {
                self.datapath.growth_failure.clone().filter(|_| self.services.is_waiting(name))
            });
        let (rules, cluster) = (self.services.rules(), &self.state.cluster);
        (no_room.map(|why| Cause::TablesFull.because(why)))
            .or_else(|| {
                let refusal = refusal.filter(|_| entry.lacks().is_some())?;
                Some(Cause::Refused.because(format!("node {} has {refusal}", cluster.this)))
            })
            .or_else(|| {
                let (vips, failure) = self.state.unguarded.as_ref()?;
                let is_closed = |it: &FrontendSummary| {
                    it.needs_local_vip && vips.contains(&it.frontend.address)
                };
                entry.footprints.iter().any(is_closed).then(|| Cause::ClosedToAll.because(failure))
            })
            .or_else(|| {
                let outage = self.state.links.outage(&self.state.inputs.as_ref()?.host)?;
                let is_alone = !cluster.peers().any(|(_, peer)| peer.alive);
                (is_alone && !entry.footprints.is_empty())
                    .then(|| Cause::NoEligibleNode.because(outage))
            })
            .or_else(|| entry.plan.symptom(rules, cluster, entry.closure.as_deref(), stranger))
    }

    /// The first `count` after a name, unless this node cannot speak for the cluster.
    pub(super) fn symptoms(&self, after: &Name, count: usize) -> Option<Vec<(Name, Symptom)>> {
        let inputs = self.state.inputs.as_ref().filter(|_| self.state.ready)?;
        let is_in_touch = !inputs.peers.is_isolated && inputs.objects.stale_since.is_none();
        let strangers = self.strangers();
        let later = self.services.entries.range((Bound::Excluded(after), Bound::Unbounded));
        let found = later
            .filter_map(|(name, it)| Some((name.clone(), self.symptom((name, it), &strangers)?)));
        is_in_touch.then(|| found.take(count).collect())
    }
}
