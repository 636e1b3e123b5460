//! Brings the cluster's counts of live flows to the policies that go by them.

use std::time::{Duration, Instant};

use tracing::warn;

use super::reconcile::Agent;
use crate::{
    dataplane::bpf::gc::GcReport,
    plan::{Backend, FrontendPlan, StatefulMethod},
};

/// How long a count may take to get here, on top of the time between two of them.
const GOSSIP_LAG: Duration = Duration::from_secs(1);

impl Agent {
    pub(super) fn take_count(&mut self, swept: &GcReport) {
        if std::mem::replace(&mut self.state.loads, (swept.loads.clone(), swept.period)).0
            != swept.loads
        {
            self.speak();
        }
    }

    /// The flows of a backend or, with none, of a whole frontend, as the live nodes last said.
    pub(super) fn live(&self, plan: &FrontendPlan, backend: Option<&Backend>) -> u32 {
        let peers = self.state.inputs.iter().flat_map(|inputs| &inputs.peers.nodes);
        let peers =
            peers.filter(|(_, peer)| peer.is_alive()).map(|(name, peer)| (name, &peer.state.loads));
        let mut live = 0u32;
        for (node, loads) in peers.chain([(&self.membership.name, &self.state.loads.0)]) {
            let Some(load) = loads.get(&plan.frontend) else { continue };
            // A flow that keeps its destination is counted under the VIP.
            let held = |backend: &Backend| {
                let own = load.get(&plan.frontend.socket()).filter(|_| backend.node == *node);
                own.or(load.get(&backend.address)).copied().unwrap_or(0)
            };
            let all = || load.values().copied().fold(0, u32::saturating_add);
            live = live.saturating_add(backend.map_or_else(all, held));
        }
        live
    }

    pub(super) fn balance(&mut self, now: Instant) {
        let counted =
            self.plans().filter(|plan| plan.memory.as_ref().is_some_and(StatefulMethod::counts));
        let each = counted.flat_map(|plan| {
            plan.targets().iter().map(Some).chain([None]).map(move |backend| (plan, backend))
        });
        let report = |(plan, backend): (&FrontendPlan, Option<&Backend>)| {
            let id = self
                .datapath
                .frontends
                .tally_of(plan.frontend, backend.map(|backend| backend.address))?;
            Some((id, self.live(plan, backend)))
        };
        let (reports, lag) =
            (each.filter_map(report).collect(), GOSSIP_LAG + 2 * self.state.loads.1);
        if let Err(error) = self.datapath.frontends.tallies.correct(reports, now, lag) {
            warn!("cannot correct the counts of connections: {error}");
        }
    }
}
