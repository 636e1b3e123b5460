//! Adds up the nodes' counts of live flows, for the methods that go by them.

use std::time::Duration;

use super::Core;
use crate::plan::{Backend, FrontendPlan, LiveFlows, StatefulMethod};

/// How long a count may take to get here, on top of the time between two of them.
const GOSSIP_LAG: Duration = Duration::from_secs(1);

impl Core {
    pub(super) fn live_flows(&self) -> LiveFlows {
        let plans = self.desired.services.values().flat_map(|plan| &plan.frontends);
        let counted =
            plans.filter(|plan| plan.stateful.as_ref().is_some_and(StatefulMethod::counts));
        let counts = counted.flat_map(|plan| {
            let backends = plan.targets().iter().map(Some).chain([None]);
            backends.map(|it| (plan.frontend, it.map(|it| it.address), self.flows_of(plan, it)))
        });
        LiveFlows { counts: counts.collect(), max_age: GOSSIP_LAG + 2 * self.this.loads.1 }
    }

    /// The flows of a backend or, with none, of a whole frontend, as the live nodes last said.
    pub(super) fn flows_of(&self, plan: &FrontendPlan, backend: Option<&Backend>) -> u32 {
        let peers = self.inputs.peers.nodes.iter().filter(|(_, peer)| peer.is_alive());
        let peers = peers.map(|(name, peer)| (name, &peer.state.loads));
        let mut live = 0u32;
        for (node, loads) in peers.chain([(&self.membership.name, &self.this.loads.0)]) {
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
}
