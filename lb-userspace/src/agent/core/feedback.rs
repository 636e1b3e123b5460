//! Takes in what the dataplane has observed, and has it retry what has failed.

use std::{collections::BTreeSet, mem::replace, time::Instant};

use tracing::info;

use super::{Core, report};
use crate::{
    cluster::Rotation,
    model::Problem,
    plan::{Observed, ObservedNode},
};

/// All that the core knows of the kernel, but for the Services' frontends.
#[derive(Default)]
pub struct Feedback {
    /// The programs are attached, with a complete state.
    pub is_ready: bool,
    /// The dataplane could not finish the last changes.
    pub is_interrupted: bool,
    pub node: ObservedNode,
    /// The keys that the attached programs have.
    pub keys: Option<Rotation>,
    pub problems: BTreeSet<Problem>,
}

impl Core {
    pub(super) fn observe(&mut self, mut observed: Observed) -> Result<(), Problem> {
        if let Some(problem) = observed.interruption.take_if(|_| !self.feedback.is_ready) {
            return Err(problem);
        }
        self.services.observe(observed.services, &mut self.desired);
        if observed.has_grown || observed.has_freed_room {
            self.services.resume(observed.has_grown);
        }

        self.feedback.is_interrupted = observed.interruption.is_some();
        observed.problems.extend(observed.interruption);
        report(&mut self.feedback.problems, observed.problems);
        if !observed.is_forwarding {
            return Ok(());
        }
        if !replace(&mut self.feedback.is_ready, true) {
            info!("node {} is ready", self.membership.name);
            self.pending.review_node = true;
        }
        self.pending.review_node |=
            replace(&mut self.feedback.node, observed.node) != self.feedback.node;
        // Peers rotate on this node's say, so the programs must have the keys first.
        let keys = self.membership.keys.rotation();
        self.pending.effects.publish |=
            replace(&mut self.feedback.keys, keys) != self.feedback.keys;
        Ok(())
    }

    pub(super) fn retry_if_due(&mut self, now: Instant) {
        let has_failures =
            self.services.has_failures() || self.problems().any(Problem::is_retryable);
        if self.backoff.is_due(has_failures, now) {
            self.services.retry();
            self.pending.retry_listener |= matches!(self.this.listener, Some(Err(_)));
            (self.pending.changes.retry, self.pending.plan) = (true, true);
        }
    }
}
