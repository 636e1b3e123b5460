//! Reconciles the Services with their reservations. A pass compares the desired state with the
//! observed one, so it may run at any time, and writes nothing while the two agree.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::Event;
use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use super::{
    View, concurrently,
    metrics::Metrics,
    observed::ObservedStatus,
    options::Classes,
    preconditions::Preconditions,
    reservations::Stored,
    retry::Retry,
    service_state::{Clients, ServiceState},
    symptoms::Symptoms,
};
use crate::{
    ipam::{self, Allocation, Phase, ServiceRequest, Usage},
    model::{Kind, Name, PoolStatus, Rejected},
    policy::{AddressRequest, Rules},
    source::kubernetes::{Failure, Reflector, Resource, Versioned},
};

/// A deletion waits this long for its reservations. After that they are deleted when they can be.
const GRACE: Duration = Duration::from_secs(10);

pub struct Reconciler<'a> {
    view: View,
    pools: Reflector<Value>,
    symptoms: watch::Receiver<Symptoms>,
    clients: Clients,
    classes: Classes,
    metrics: &'a Metrics,
    rules: Rules,
    states: BTreeMap<Name, ServiceState>,
    retry: Retry,
}

impl<'a> Reconciler<'a> {
    pub fn new(
        client: &Client,
        view: View,
        symptoms: watch::Receiver<Symptoms>,
        classes: Classes,
        metrics: &'a Metrics,
    ) -> Self {
        let events = Resource::of::<Event>(client);
        Self {
            clients: Clients { services: view.services.clone(), events },
            pools: Reflector::start(Resource::of_kind(client, Kind::AddressPool)),
            view,
            symptoms,
            classes,
            metrics,
            rules: Rules::default(),
            states: BTreeMap::new(),
            retry: Retry::default(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let failures = self.pass().await;
            self.retry.after(failures);
            let changed = async {
                tokio::select! {
                    () = self.view.changed() => {}
                    () = self.pools.changed() => {}
                    Ok(()) = self.symptoms.changed() => {}
                }
            };
            self.retry.or(changed).await;
        }
    }

    async fn pass(&mut self) -> Vec<Failure> {
        if !self.view.is_listed() {
            self.update_states(Rules::default());
            let everyone = self.states.keys().cloned().collect();
            return self.sync(Allocation::default(), &everyone).await;
        }
        let reservations = self.view.reservations.clone();
        let stored = Stored::read(&reservations);
        let (manifests, rejected) = self.view.cluster.read();
        let rules = Rules::new(&manifests.values().collect(), false);
        self.update_states(rules);

        let nothing = AddressRequest::default();
        let gone = |name| ServiceRequest {
            name,
            phase: Phase::Releasing,
            request: &nothing,
            in_status: &[],
            is_inherited: false,
        };
        let mut states: Vec<_> = self.states.values().collect();
        states.sort_by_key(|state| &state.observed.metadata.creation_timestamp);
        let present = states.into_iter().map(ServiceState::service_request);
        let vanished: BTreeSet<_> =
            stored.holders().filter(|name| !self.states.contains_key(name)).collect();
        let requests: Vec<_> = present.chain(vanished.iter().map(gone)).collect();
        let mut allocation = ipam::allocate(&requests, &stored.reservations, &self.rules);

        let preconditions =
            Preconditions { states: &self.states, stored: &stored, clients: &self.clients };
        let mut blocked = preconditions.check(&mut allocation).await;
        stored.update(&allocation.reservations, &mut blocked).await;
        let reservations = std::mem::take(&mut allocation.reservations);
        let mut failures = self.sync(allocation, &blocked.services).await;
        if blocked.failures.is_empty() {
            let usage = (self.rules.pools.iter())
                .map(|pool| (&*pool.name, Usage::of(pool, &reservations, &self.rules)))
                .collect();
            failures.extend(self.sync_pools(&usage, &rejected).await);
            self.metrics.count(self.states.values().filter_map(|it| it.reason.as_deref()), &usage);
        }
        failures.extend(blocked.failures);
        failures
    }

    /// Writes each address pool's status.
    async fn sync_pools(&self, usage: &BTreeMap<&str, Usage>, bad: &[Rejected]) -> Vec<Failure> {
        let mut failures = Vec::new();
        for (name, current) in self.pools.all() {
            let usage = usage.get(&*name.name);
            let problem =
                bad.iter().find(|it| it.id.kind == Kind::AddressPool && it.id.name == name);
            let status = PoolStatus {
                used: usage.map(|usage| usage.used as i64),
                free: usage.and_then(|usage| usage.free).map(|free| free as i64),
                problem: problem.map(|rejected| rejected.invalid.to_string()),
            };
            if PoolStatus::deserialize(&current.value["status"]).unwrap_or_default() != status {
                let changes = json!({"status": status});
                failures.extend(self.pools.patch(&name, &current.version, changes).await.err());
            }
        }
        failures
    }

    fn update_states(&mut self, rules: Rules) {
        let has_new_rules = std::mem::replace(&mut self.rules, rules) != self.rules;
        let mut before = std::mem::take(&mut self.states);
        let update = |(name, latest): (Name, Versioned<Arc<ObservedStatus>>)| {
            let earlier =
                before.remove(&name).filter(|state| state.observed.uid() == latest.value.uid());
            let mut state = earlier.unwrap_or_default();
            if has_new_rules || state.version != latest.version {
                state.update(latest, self.classes, &self.rules);
            }
            (name, state)
        };
        self.states = self.view.services.all().into_iter().map(update).collect();
    }

    /// Brings the Services up to date, except those that are `blocked` by their reservations.
    async fn sync(&mut self, mut allocation: Allocation, blocked: &BTreeSet<Name>) -> Vec<Failure> {
        let (clients, rules, mut jobs) = (&self.clients, &self.rules, Vec::new());
        let symptoms = self.symptoms.borrow_and_update().clone();
        for (name, state) in &mut self.states {
            if blocked.contains(name) {
                let Some(waited) = state.observed.deleted_for() else { continue };
                if waited < GRACE {
                    self.retry.by(Instant::now() + (GRACE - waited));
                    continue;
                }
            }
            let symptom = match &symptoms {
                Some(symptoms) => symptoms.get(name).cloned(),
                None => state.observed.symptom(),
            };
            let assignment = allocation.assignments.remove(name).unwrap_or_default();
            jobs.push(state.sync((assignment, symptom), rules, clients));
        }
        let mut failures = Vec::new();
        for result in concurrently(jobs).await {
            match result {
                Ok(requeue) => requeue.into_iter().for_each(|time| self.retry.by(time)),
                Err(failure) => failures.push(failure),
            }
        }
        failures
    }
}
