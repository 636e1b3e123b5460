//! One pass from the Services to their reservations and back. It compares what should be with what
//! is, so it may run at any time, and writes nothing while all is well.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Event;
use kube::Client;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};

use super::{
    View,
    metrics::Meters,
    observed::Observed,
    options::Classes,
    pools,
    preconditions::Preconditions,
    reservations::Recorded,
    retry::Retry,
    service_state::{Desk, ServiceState},
    symptoms::Symptoms,
};
use crate::{
    ipam::{self, Allocation, ServiceRequest, Stance, Usage},
    model::{Kind, Name},
    policy::{Request, Rules},
    source::kubernetes::{Failure, Reflector, Resource, Versioned},
};

/// How many objects are written at once.
pub const CONCURRENCY: usize = 16;
/// A deletion waits this long for its reservations. After that they are tidied when they can be.
const GRACE: Duration = Duration::from_secs(10);

pub struct Reconciler<'a> {
    view: View,
    pools: Reflector<Value>,
    symptoms: watch::Receiver<Symptoms>,
    desk: Desk,
    classes: Classes,
    meters: &'a Meters,
    rules: Rules,
    cases: BTreeMap<Name, ServiceState>,
    retry: Retry,
}

impl<'a> Reconciler<'a> {
    pub fn new(
        client: &Client,
        view: View,
        symptoms: watch::Receiver<Symptoms>,
        classes: Classes,
        meters: &'a Meters,
    ) -> Self {
        Self {
            desk: Desk { services: view.services.clone(), events: Resource::of::<Event>(client) },
            pools: Reflector::start(Resource::of_kind(client, Kind::AddressPool)),
            view,
            symptoms,
            classes,
            meters,
            rules: Rules::default(),
            cases: BTreeMap::new(),
            retry: Retry::default(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let failures = self.pass().await;
            self.retry.after(failures);
            let news = async {
                tokio::select! {
                    () = self.view.changed() => {}
                    () = self.pools.changed() => {}
                    Ok(()) = self.symptoms.changed() => {}
                }
            };
            self.retry.or(news).await;
        }
    }

    async fn pass(&mut self) -> Vec<Failure> {
        if !self.view.is_listed() {
            self.open_cases(Rules::default());
            let everyone = self.cases.keys().cloned().collect();
            return self.attend(Allocation::default(), &everyone).await;
        }
        let reservations = self.view.reservations.clone();
        let recorded = Recorded::read(&reservations);
        let (manifests, rejected) = self.view.surroundings.read();
        let rules = Rules::new(&manifests.values().collect(), false);
        self.open_cases(rules);

        let nothing = Request::default();
        let gone = |name| ServiceRequest {
            name,
            stance: Stance::Leaves,
            request: &nothing,
            shown: &[],
            is_inherited: false,
        };
        let mut cases: Vec<_> = self.cases.iter().collect();
        cases.sort_by_key(|(_, case)| &case.observed.metadata.creation_timestamp);
        let present = cases.into_iter().map(|(name, case)| case.claim(name));
        let vanished: BTreeSet<_> =
            recorded.holders().filter(|name| !self.cases.contains_key(name)).collect();
        let claims: Vec<_> = present.chain(vanished.iter().map(gone)).collect();
        let mut allocation = ipam::allocate(&claims, &recorded.ledger, &self.rules);

        let doubts = Preconditions { cases: &self.cases, recorded: &recorded, desk: &self.desk };
        let mut shortfall = doubts.settle(&mut allocation).await;
        recorded.update(&allocation.ledger, &mut shortfall).await;
        let ledger = std::mem::take(&mut allocation.ledger);
        let mut failures = self.attend(allocation, &shortfall.services).await;
        if shortfall.failures.is_empty() {
            let usage = (self.rules.pools.iter())
                .map(|pool| (&*pool.name, Usage::of(pool, &ledger, &self.rules)))
                .collect();
            failures.extend(pools::update(&self.pools, &usage, &rejected).await);
            self.meters.count(self.cases.values().filter_map(|it| it.reason.as_deref()), &usage);
        }
        failures.extend(shortfall.failures);
        failures
    }

    fn open_cases(&mut self, rules: Rules) {
        let has_new_rules = std::mem::replace(&mut self.rules, rules) != self.rules;
        let mut before = std::mem::take(&mut self.cases);
        let open = |(name, latest): (Name, Versioned<Arc<Observed>>)| {
            let earlier =
                before.remove(&name).filter(|case| case.observed.uid() == latest.value.uid());
            let mut case = earlier.unwrap_or_default();
            case.update(latest, self.classes, &self.rules, has_new_rules);
            (name, case)
        };
        self.cases = self.view.services.all().into_iter().map(open).collect();
    }

    /// Brings the Services themselves up to date, but for the `unsettled`, whose reservations are not.
    async fn attend(
        &mut self,
        mut allocation: Allocation,
        unsettled: &BTreeSet<Name>,
    ) -> Vec<Failure> {
        let (desk, rules, mut jobs) = (&self.desk, &self.rules, Vec::new());
        let symptoms = self.symptoms.borrow_and_update().clone();
        for (name, case) in &mut self.cases {
            if unsettled.contains(name) {
                let Some(waited) = case.observed.deleted_for() else { continue };
                if waited < GRACE {
                    self.retry.by(Instant::now() + (GRACE - waited));
                    continue;
                }
            }
            let symptom = match &symptoms {
                Some(symptoms) => symptoms.get(name).cloned(),
                None => case.observed.symptom(),
            };
            let outcome = allocation.outcomes.remove(name).unwrap_or_default();
            jobs.push(case.attend(name, (outcome, symptom), rules, desk));
        }
        let mut failures = Vec::new();
        for outcome in stream::iter(jobs).buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await {
            match outcome {
                Ok(again) => again.into_iter().for_each(|time| self.retry.by(time)),
                Err(failure) => failures.push(failure),
            }
        }
        failures
    }
}
