//! The agent's side of `penstock drain`.

use std::time::Duration;

use lb_common::{maps::Locality, net::time::Timestamp};
use tracing::info;

use super::reconcile::Agent;
use crate::{
    api::status::DrainProgress,
    dataplane::bpf::{self, gc::GcReport},
};

/// How long peers may take to stop sending new flows here. A count from before then proves nothing.
const NOTICE: Duration = Duration::from_secs(1);

impl Agent {
    pub(super) fn set_draining(&mut self, is_draining: bool) {
        if self.state.draining_since.is_some() != is_draining {
            info!("{}", if is_draining { "draining" } else { "no longer draining" });
            self.state.draining_since = is_draining.then(bpf::now);
            self.state.unsaved = true;
        }
    }

    pub(super) fn progress(&self, swept: &GcReport) -> DrainProgress {
        let (since, (flows, counted)): (Option<Timestamp>, _) =
            (self.state.draining_since, swept.served);
        let backends = self.plans().flat_map(|plan| &plan.backends);
        let backends =
            backends.filter(|it| it.place == Locality::HERE && it.is_in_rotation()).count();
        let routed = self.state.inputs.as_ref().map_or(0, |inputs| inputs.host.ours.exports.len());
        let addresses = self.election.holdings().len() + routed;
        let obstacle = self.state.save_failure.clone();
        DrainProgress {
            node: self.membership.name.clone(),
            draining: since.is_some(),
            drained: since.is_some_and(|since| counted > since + NOTICE)
                && (addresses, backends, flows, &obstacle) == (0, 0, 0, &None),
            addresses,
            backends,
            flows,
            obstacle,
        }
    }
}
