//! Requeues a job whose last pass failed, with back-off, and logs the failures.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, timeout_at};
use tracing::warn;

use crate::{backoff::Backoff, source::kubernetes::Failure};

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

pub struct Retry {
    backoff: Backoff,
    logged: BTreeSet<String>,
    next: Option<Instant>,
}

impl Default for Retry {
    fn default() -> Self {
        let backoff = Backoff::new(MIN_BACKOFF, MAX_BACKOFF);
        Self { backoff, logged: BTreeSet::new(), next: None }
    }
}

impl Retry {
    /// Takes in all the failures of one pass.
    pub fn after(&mut self, failures: impl IntoIterator<Item = Failure>) {
        let (stale, problems): (Vec<_>, Vec<_>) =
            failures.into_iter().partition(|failure| matches!(failure, Failure::Stale(_)));
        let problems: BTreeSet<_> = problems.iter().map(ToString::to_string).collect();
        // Whatever fails for one Service tends to fail for all.
        let mut new = problems.difference(&self.logged);
        match (new.next(), new.count()) {
            (Some(problem), 0) => warn!("{problem}"),
            (Some(problem), more) => warn!("{problem}; and {more} more requests failed"),
            (None, _) => {}
        }
        if stale.is_empty() && problems.is_empty() {
            self.backoff.reset();
        } else {
            let delay = self.backoff.next_delay();
            self.by(Instant::now() + delay);
        }
        self.logged = problems;
    }

    /// Asks for another pass, no later than `time`.
    pub fn by(&mut self, time: Instant) {
        self.next = Some(self.next.map_or(time, |next| next.min(time)));
    }

    /// Waits for `changed`, or until a pass is due without any.
    pub async fn or(&mut self, changed: impl Future) {
        match self.next.take() {
            Some(deadline) => drop(timeout_at(deadline, changed).await),
            None => drop(changed.await),
        }
    }
}
