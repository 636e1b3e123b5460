//! Health checks of this node's backends. The [`HealthChecker`] sends them, and the [`HealthTable`]
//! judges their results.

mod http;
mod send;
mod state;
mod table;
mod tls;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, mpsc},
    task::AbortHandle,
    time::{MissedTickBehavior, interval},
};
use tracing::warn;

pub use self::table::{CheckCounts, CheckResult, HealthTable, Reports};
use crate::{
    model::Name,
    plan::{HealthCheck, Target},
};

/// Keeps the agent well within the usual limit of 1,024 descriptors.
const MAX_OPEN_CHECKS: usize = 512;
/// So that one Service with thousands of silent backends holds up no other's checks.
const MAX_OPEN_CHECKS_OF_ONE: usize = MAX_OPEN_CHECKS / 4;
/// The longest time between the checks of a backend that is starting: a readiness gate may wait.
const STARTING_INTERVAL: Duration = Duration::from_secs(1);

/// Runs a task for each backend.
pub struct HealthChecker {
    services: BTreeMap<Name, BTreeMap<Target, Task>>,
    results: mpsc::Sender<CheckResult>,
    permits: Arc<Semaphore>,
}

struct Task {
    check: HealthCheck,
    /// Those of its Service.
    permits: Arc<Semaphore>,
    handle: AbortHandle,
}

impl Drop for Task {
    fn drop(&mut self) {
        self.handle.abort();
    }
}

impl HealthChecker {
    pub fn new() -> (Self, mpsc::Receiver<CheckResult>) {
        let (results, receiver) = mpsc::channel(MAX_OPEN_CHECKS);
        let permits = Arc::new(Semaphore::new(MAX_OPEN_CHECKS));
        (Self { services: BTreeMap::new(), results, permits }, receiver)
    }

    /// Starts and stops a Service's tasks, so that they are those of the `table`.
    pub fn follow(&mut self, service: &Name, table: &HealthTable) {
        let mut old = self.services.remove(service).unwrap_or_default();
        let permits = old.values().next().map(|task| task.permits.clone());
        let permits = permits.unwrap_or_else(|| Semaphore::new(MAX_OPEN_CHECKS_OF_ONE).into());
        let task = |(target, check, is_unproven): (Target, &HealthCheck, bool)| {
            let same = old.remove(&target).filter(|task| task.check == *check);
            let new = || self.spawn((service, permits.clone()), target, check, is_unproven);
            (target, same.unwrap_or_else(new))
        };
        let tasks = BTreeMap::from_iter(table.checks(service).map(task));
        if !tasks.is_empty() {
            self.services.insert(service.clone(), tasks);
        }
    }

    fn spawn(
        &self,
        (service, permits): (&Name, Arc<Semaphore>),
        target: Target,
        check: &HealthCheck,
        mut is_unproven: bool,
    ) -> Task {
        let (spec, destination) = (check.spec.clone(), check.destination(target));
        let period = if check.ready { spec.interval } else { spec.interval.min(STARTING_INTERVAL) };
        let (service, results) = (service.clone(), self.results.clone());
        let (own_permits, all_permits) = (permits.clone(), self.permits.clone());
        let task = tokio::spawn(async move {
            let mut ticks = interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let permit = (own_permits.acquire().await, all_permits.acquire().await);
                let result = send::check(destination, &spec).await;
                drop(permit);
                is_unproven &= !matches!(result, Ok(Ok(())));
                if is_unproven {
                    ticks.reset_after(period.min(STARTING_INTERVAL));
                }
                match result.map(|result| result.map_err(|fault| fault.to_string())) {
                    Ok(result) => {
                        let service = service.clone();
                        let _ = results.send(CheckResult { service, target, result }).await;
                    }
                    Err(error) => warn!("cannot probe {}: {error}", target.backend),
                }
            }
        });
        Task { check: check.clone(), permits, handle: task.abort_handle() }
    }
}
