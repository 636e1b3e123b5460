//! Probes this node's backends, and keeps the verdicts that it reports to its peers.

mod fault;
mod http;
mod send;
mod state;
mod tls;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use lb_common::net::proxy;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, mpsc},
    task::AbortHandle,
    time::{MissedTickBehavior, interval},
};
use tracing::{info, warn};

use self::{
    fault::Fault,
    state::{Change, Health},
};
use crate::{
    model::{Name, Protocol},
    plan::{Failure, HealthCheck, Target},
    policy::Probe,
};

/// Keeps the agent well within the usual limit of 1,024 descriptors.
const MAX_OPEN_PROBES: usize = 512;
/// So that one Service with thousands of silent backends holds up no other's probes.
const MAX_OPEN_PROBES_OF_ONE: usize = MAX_OPEN_PROBES / 4;
/// The longest time between the probes of a backend that is starting: a readiness gate may wait.
const STARTING_INTERVAL: Duration = Duration::from_secs(1);

/// One node's failures, by Service and in the order of their targets. A backend that is not listed is healthy.
pub type Reports = BTreeMap<Name, Arc<[Failure]>>;

pub struct Outcome {
    service: Name,
    target: Target,
    result: Result<(), Fault>,
}

/// How many probes a backend has passed and failed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CheckCounts {
    pub passed: u64,
    pub failed: u64,
}

struct Watched {
    watch: HealthCheck,
    health: Health,
    tally: CheckCounts,
    /// Those of its Service.
    permits: Arc<Semaphore>,
    _task: Task,
}

struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct HealthChecker {
    services: BTreeMap<Name, BTreeMap<Target, Watched>>,
    reports: Reports,
    /// After a boot, an endpoint may be Ready from before it, or its network not be up yet. The
    /// backends that are set meanwhile must pass a probe first.
    pub has_just_booted: bool,
    outcomes: mpsc::Sender<Outcome>,
    permits: Arc<Semaphore>,
}

impl HealthChecker {
    /// `reports` are an earlier agent's: a backend that it found down does not get a fresh start.
    pub fn new(reports: Reports) -> (Self, mpsc::Receiver<Outcome>) {
        let (outcomes, receiver) = mpsc::channel(MAX_OPEN_PROBES);
        let permits = Arc::new(Semaphore::new(MAX_OPEN_PROBES));
        (
            Self { services: BTreeMap::new(), reports, has_just_booted: false, outcomes, permits },
            receiver,
        )
    }

    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    pub fn tally(&self, service: &Name, target: &Target) -> Option<CheckCounts> {
        Some(self.services.get(service)?.get(target)?.tally)
    }

    /// Unlike the rotation, this takes no backend for healthy before it has passed a probe.
    pub fn vouch_for(&self, service: &Name, target: &Target) -> Result<(), String> {
        let watched = self.services.get(service).and_then(|watched| watched.get(target));
        match watched.map(|watched| (watched.health.error(), watched.tally.passed)) {
            Some((Some(error), _)) => Err(format!("{} fails its probe: {error}", target.backend)),
            Some((None, 0)) => Err(format!("{} has not been probed yet", target.backend)),
            _ => Ok(()),
        }
    }

    /// Sets what to probe for one Service. Returns whether its report changed.
    pub fn set(&mut self, service: &Name, wanted: &BTreeMap<Target, HealthCheck>) -> bool {
        let mut old = self.services.remove(service).unwrap_or_default();
        let mut new = BTreeMap::new();
        let permits = old.values().next().map(|watched| watched.permits.clone());
        let permits = permits.unwrap_or_else(|| Semaphore::new(MAX_OPEN_PROBES_OF_ONE).into());
        for (&target, watch) in wanted {
            let mut watch = watch.clone();
            // Only a port that takes the Service's TCP traffic expects the header.
            let backend = destination(target, &watch.probe);
            if !wanted.contains_key(&Target { protocol: Protocol::Tcp, backend }) {
                watch.probe.proxy = proxy::Version::NONE;
            }
            let (health, tally) = match old.remove(&target) {
                Some(same) if same.watch == watch => {
                    new.insert(target, same);
                    continue;
                }
                // What it failed while it was starting says nothing now.
                Some(starting) if watch.ready && !starting.watch.ready => {
                    (Health::default(), starting.tally)
                }
                Some(changed) => (changed.health, changed.tally),
                None if self.has_just_booted => (Health::unproven(), CheckCounts::default()),
                None => (self.inherited(service, target), CheckCounts::default()),
            };
            let task = self.spawn((service, permits.clone()), target, &watch, health.is_unproven());
            new.insert(
                target,
                Watched { watch, health, tally, permits: permits.clone(), _task: task },
            );
        }
        if !new.is_empty() {
            self.services.insert(service.clone(), new);
        }
        self.report(service)
    }

    fn inherited(&self, service: &Name, target: Target) -> Health {
        let failures = self.reports.get(service).map_or(&[][..], |failures| failures);
        let found = failures.binary_search_by_key(&target, |failure| failure.target).ok();
        let down = found.map(|index| &failures[index]).filter(|failure| failure.down);
        down.map(|failure| Health::down(failure.error.clone())).unwrap_or_default()
    }

    fn spawn(
        &self,
        (service, own_permits): (&Name, Arc<Semaphore>),
        target: Target,
        watch: &HealthCheck,
        mut is_unproven: bool,
    ) -> Task {
        let probe = watch.probe.clone();
        let pace = if watch.ready { probe.interval } else { probe.interval.min(STARTING_INTERVAL) };
        let (service, outcomes, permits) =
            (service.clone(), self.outcomes.clone(), self.permits.clone());
        let task = tokio::spawn(async move {
            let mut ticks = interval(pace);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let permit = (own_permits.acquire().await, permits.acquire().await);
                let result = send::probe(destination(target, &probe), &probe).await;
                drop(permit);
                is_unproven &= !matches!(result, Ok(Ok(())));
                if is_unproven {
                    ticks.reset_after(pace.min(STARTING_INTERVAL));
                }
                match result {
                    Ok(result) => drop(
                        outcomes.send(Outcome { service: service.clone(), target, result }).await,
                    ),
                    Err(error) => warn!("cannot probe {}: {error}", target.backend),
                }
            }
        });
        Task(task.abort_handle())
    }

    /// Takes in the outcomes of probes, and returns the Services whose reports have changed.
    pub fn observe(&mut self, outcomes: impl Iterator<Item = Outcome>) -> BTreeSet<Name> {
        let mut services = BTreeSet::from_iter(outcomes.filter_map(|outcome| self.judge(outcome)));
        services.retain(|service| self.report(service));
        services
    }

    /// Returns its Service if the backend's health has changed.
    fn judge(&mut self, Outcome { service, target, result }: Outcome) -> Option<Name> {
        let Watched { watch, health, tally, .. } =
            self.services.get_mut(&service)?.get_mut(&target)?;
        *(if result.is_ok() { &mut tally.passed } else { &mut tally.failed }) += 1;
        let before = health.error().map(str::to_owned);
        let change = health.observe(result.map_err(|fault| fault.to_string()), &watch.probe);
        let (backend, error) = (target.backend, health.error().unwrap_or_default());
        match change.filter(|_| watch.ready) {
            Some(Change::FirstFailure) => {
                warn!("Service {service}: backend {backend} failed a probe: {error}")
            }
            Some(Change::Down) => {
                warn!("Service {service}: backend {backend} is unhealthy: {error}")
            }
            Some(Change::Up) => info!("Service {service}: backend {backend} is healthy again"),
            None if before.as_deref() == health.error() => return None,
            None => {}
        }
        Some(service)
    }

    fn report(&mut self, service: &Name) -> bool {
        let watched = self
            .services
            .get(service)
            .into_iter()
            .flatten()
            .filter(|(_, watched)| watched.watch.ready);
        let failure = |(&target, Watched { health, .. }): (&Target, &Watched)| {
            Some(Failure { target, down: health.is_down(), error: health.error()?.into() })
        };
        let failures: Arc<[Failure]> = watched.filter_map(failure).collect();
        if failures.is_empty() {
            self.reports.remove(service).is_some()
        } else {
            self.reports.insert(service.clone(), failures.clone()) != Some(failures)
        }
    }
}

fn destination(Target { backend, .. }: Target, probe: &Probe) -> SocketAddr {
    SocketAddr::new(backend.ip(), probe.port.unwrap_or(backend.port()))
}
