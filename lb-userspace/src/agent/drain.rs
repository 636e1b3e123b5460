//! The agent's side of `penstock drain`.

use std::time::Duration;

use lb_common::{maps::Locality, net::time::Timestamp};
use serde::{Deserialize, Serialize};
use tracing::info;

use super::reconcile::Agent;
use crate::dataplane::bpf::{self, gc::GcReport};

/// How long peers may take to stop sending new flows here. A count from before then proves nothing.
const NOTICE: Duration = Duration::from_secs(1);

/// What `penstock drain --output json` prints. Scripts read this: a field may be added, but none
/// renamed or removed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub node: String,
    pub draining: bool,
    /// Nothing is left, and nothing new arrives.
    pub drained: bool,
    /// The VIPs that it still answers for, or attracts by a route.
    pub addresses: usize,
    /// Its backends that still get new flows, for want of others.
    pub backends: usize,
    pub flows: u64,
    /// Why a restart would undo the last order to drain, or to stop draining.
    pub obstacle: Option<String>,
}

impl Progress {
    pub fn is_under_way(&self) -> bool {
        self.draining && !self.drained && self.obstacle.is_none()
    }
}

impl Agent {
    pub(super) fn set_draining(&mut self, is_draining: bool) {
        if self.state.draining_since.is_some() != is_draining {
            info!("{}", if is_draining { "draining" } else { "no longer draining" });
            self.state.draining_since = is_draining.then(bpf::now);
            self.state.unsaved = true;
        }
    }

    pub(super) fn progress(&self, swept: &GcReport) -> Progress {
        let (since, (flows, counted)): (Option<Timestamp>, _) =
            (self.state.draining_since, swept.served);
        let backends = self.plans().flat_map(|plan| &plan.backends);
        let backends =
            backends.filter(|it| it.place == Locality::HERE && it.is_in_rotation()).count();
        let routed = self.state.inputs.as_ref().map_or(0, |inputs| inputs.host.ours.exports.len());
        let addresses = self.election.holdings().len() + routed;
        let obstacle = self.state.save_failure.clone();
        Progress {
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
