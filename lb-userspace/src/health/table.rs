//! Keeps the health of this node's backends, which it reports to its peers. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lb_common::net::proxy;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::state::{Change, Health};
use crate::{
    model::{Name, Protocol},
    plan::{Failure, HealthCheck, Target},
};

/// One node's failures, by Service and in the order of their targets. A backend that is not listed is healthy.
pub type Reports = BTreeMap<Name, Arc<[Failure]>>;

pub struct CheckResult {
    pub service: Name,
    pub target: Target,
    pub result: Result<(), String>,
}

/// How many checks a backend has passed and failed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CheckCounts {
    pub passed: u64,
    pub failed: u64,
}

struct Checked {
    check: HealthCheck,
    health: Health,
    counts: CheckCounts,
}

pub struct HealthTable {
    services: BTreeMap<Name, BTreeMap<Target, Checked>>,
    reports: Reports,
    /// After a boot, an endpoint may be Ready from before it, or its network not be up yet. The
    /// backends that are set meanwhile must pass a check first.
    pub has_just_booted: bool,
}

impl HealthTable {
    /// `reports` are an earlier agent's: a backend that it found down does not get a fresh start.
    pub fn new(reports: Reports, has_just_booted: bool) -> Self {
        Self { services: BTreeMap::new(), reports, has_just_booted }
    }

    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    /// Each with whether its backend waits for a first success.
    pub fn checks(&self, service: &Name) -> impl Iterator<Item = (Target, &HealthCheck, bool)> {
        let checked = self.services.get(service).into_iter().flatten();
        checked.map(|(&target, it)| (target, &it.check, it.health.is_unproven))
    }

    pub fn counts(&self, service: &Name, target: &Target) -> Option<CheckCounts> {
        Some(self.services.get(service)?.get(target)?.counts)
    }

    /// Unlike the rotation, this takes no backend for healthy before it has passed a check.
    pub fn has_passed(&self, service: &Name, target: &Target) -> Result<(), String> {
        let checked = self.services.get(service).and_then(|checked| checked.get(target));
        match checked.map(|checked| (&checked.health.error, checked.counts.passed)) {
            Some((Some(error), _)) => Err(format!("{} fails its probe: {error}", target.backend)),
            Some((None, 0)) => Err(format!("{} has not been probed yet", target.backend)),
            _ => Ok(()),
        }
    }

    /// Sets what to check for one Service. Returns whether its report changed.
    pub fn set(&mut self, service: &Name, wanted: &BTreeMap<Target, HealthCheck>) -> bool {
        let mut old = self.services.remove(service).unwrap_or_default();
        let checked = |(&target, check): (&Target, &HealthCheck)| {
            let mut check = check.clone();
            // Only a port that takes the Service's TCP traffic expects the header.
            let backend = check.destination(target);
            if !wanted.contains_key(&Target { protocol: Protocol::Tcp, backend }) {
                check.spec.proxy = proxy::Version::NONE;
            }
            let (health, counts) = match old.remove(&target) {
                // What it failed while it was starting says nothing now.
                Some(starting) if check.ready && !starting.check.ready => {
                    (Health::default(), starting.counts)
                }
                Some(known) => (known.health, known.counts),
                None if self.has_just_booted => (Health::unproven(), CheckCounts::default()),
                None => (self.inherited(service, target), CheckCounts::default()),
            };
            (target, Checked { check, health, counts })
        };
        let new = BTreeMap::from_iter(wanted.iter().map(checked));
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

    /// Returns the Services whose reports have changed.
    pub fn observe(&mut self, results: Vec<CheckResult>) -> BTreeSet<Name> {
        let mut services =
            BTreeSet::from_iter(results.into_iter().filter_map(|result| self.judge(result)));
        services.retain(|service| self.report(service));
        services
    }

    /// Returns its Service if the backend's health has changed.
    fn judge(&mut self, CheckResult { service, target, result }: CheckResult) -> Option<Name> {
        let Checked { check, health, counts, .. } =
            self.services.get_mut(&service)?.get_mut(&target)?;
        *(if result.is_ok() { &mut counts.passed } else { &mut counts.failed }) += 1;
        let before = health.error.clone();
        let change = health.observe(result, &check.spec);
        let (backend, error) = (target.backend, health.error.as_deref().unwrap_or_default());
        match change.filter(|_| check.ready) {
            Some(Change::FirstFailure) => {
                warn!("Service {service}: backend {backend} failed a probe: {error}")
            }
            Some(Change::Down) => {
                warn!("Service {service}: backend {backend} is unhealthy: {error}")
            }
            Some(Change::Up) => info!("Service {service}: backend {backend} is healthy again"),
            None if before == health.error => return None,
            None => {}
        }
        Some(service)
    }

    fn report(&mut self, service: &Name) -> bool {
        let checked = self.services.get(service).into_iter().flatten();
        let ready = checked.filter(|(_, checked)| checked.check.ready);
        let failure = |(&target, Checked { health, .. }): (&Target, &Checked)| {
            Some(Failure { target, down: health.is_down, error: health.error.clone()? })
        };
        let failures: Arc<[Failure]> = ready.filter_map(failure).collect();
        if failures.is_empty() {
            self.reports.remove(service).is_some()
        } else {
            self.reports.insert(service.clone(), failures.clone()) != Some(failures)
        }
    }
}
