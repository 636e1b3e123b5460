//! The leader's state for one Service, and the writes that bring the Service up to date.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::LoadBalancerIngress;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    desired_status::DesiredStatus,
    events::ServiceEvent,
    observed::{FINALIZER, ObservedStatus},
    options::Classes,
    status_conflicts::StatusConflicts,
};
use crate::{
    ipam::{Assignment, Phase, ServiceRequest},
    model::{Grant, Service},
    plan::Symptom,
    policy::{self, AddressRequest, Effect, Evaluation, Finding, Rules},
    source::kubernetes::{Failure, Reflector, Resource, Result, Versioned, identify},
};

/// The API clients through which a Service's status and events are written.
pub struct Clients {
    pub services: Reflector<Arc<ObservedStatus>>,
    pub events: Resource,
}

/// What the allocation and the agents say of a Service.
pub type SyncInput = (Assignment, Option<Symptom>);
/// When to sync a Service again, if a write was deferred.
type Requeue = Option<Instant>;

/// The default is of use after its first [`Self::update`].
#[derive(Default)]
pub struct ServiceState {
    pub observed: Arc<ObservedStatus>,
    pub version: String,
    phase: Phase,
    in_status: Vec<IpAddr>,
    request: AddressRequest,
    /// The inputs that the Service is up to date with. While they stand, there is nothing to do.
    synced: Option<SyncInput>,
    /// The reason in its `Served` condition.
    pub reason: Option<String>,
    /// The events that are published already. `None` until the first sync.
    published: Option<BTreeSet<ServiceEvent>>,
    conflicts: StatusConflicts<Vec<LoadBalancerIngress>>,
}

impl ServiceState {
    pub fn update(
        &mut self,
        latest: Versioned<Arc<ObservedStatus>>,
        classes: Classes,
        rules: &Rules,
    ) {
        (self.observed, self.version, self.synced) = (latest.value, latest.version, None);
        let evaluation = self.evaluate(&Grant::default(), rules);
        self.phase = match self.observed.is_wanted(classes) {
            true if evaluation.policy.is_some() => Phase::Active,
            true => Phase::Refused,
            false if self.observed.is_managed(classes) => Phase::Releasing,
            false => Phase::Unmanaged,
        };
        (self.in_status, self.request) = (self.observed.status_addresses(), evaluation.request);
    }

    fn evaluate(&self, grant: &Grant, rules: &Rules) -> Evaluation {
        match &self.observed.service {
            Some(Ok(service)) => policy::evaluate(service, Some(grant), rules),
            Some(Err(invalid)) => {
                let finding = Finding::new(&invalid.field, Effect::Refused, &invalid.problem);
                // Whatever else is wrong with it, it may ask to be internal.
                let annotations = self.observed.metadata.annotations.clone().unwrap_or_default();
                let service = Service { annotations, ..Service::default() };
                let Evaluation { request, .. } = policy::evaluate(&service, Some(grant), rules);
                Evaluation { request, findings: vec![finding], ..Evaluation::default() }
            }
            None => Evaluation::default(),
        }
    }

    pub fn service_request(&self) -> ServiceRequest<'_> {
        ServiceRequest {
            name: &self.observed.name,
            phase: self.phase,
            request: &self.request,
            in_status: &self.in_status,
            is_inherited: self.observed.is_inherited(),
        }
    }

    /// It asks for an address, and its status has none yet.
    pub fn awaits_address(&self) -> bool {
        self.phase == Phase::Active && self.observed.ingress.is_empty()
    }

    pub async fn sync(
        &mut self,
        input: SyncInput,
        rules: &Rules,
        clients: &Clients,
    ) -> Result<Requeue> {
        if self.synced.as_ref() == Some(&input) {
            return Ok(None);
        }
        let mut requeue = None;
        match self.phase {
            Phase::Unmanaged => self.reason = None,
            Phase::Releasing => {
                (self.reason, self.published, self.conflicts) = Default::default();
                let released =
                    release(&self.observed, &self.version, &clients.services.resource).await;
                clients.services.refresh(&self.observed.name).await.and(released)?;
            }
            Phase::Active | Phase::Refused => {
                let evaluation = self.evaluate(&input.0.grant, rules);
                let desired = DesiredStatus::of(&self.observed, &evaluation, &input, rules);
                requeue = self.write(&desired, clients).await?;
            }
        }
        self.synced = requeue.is_none().then_some(input);
        Ok(requeue)
    }

    /// The status comes last: whoever waits for it finds all else in place, and a successor that
    /// finds it right knows that all events are published.
    async fn write(&mut self, desired: &DesiredStatus, clients: &Clients) -> Result<Requeue> {
        let observed = self.observed.clone();
        let status = desired.status_patch(&observed);
        let (manager, now) = (observed.manager.as_deref(), Instant::now());
        let deferred = self.conflicts.observe(&observed.ingress, &desired.ingress, manager, now);
        self.reason = desired.summary.as_ref().map(|summary| summary.reason_name());

        let mut events: BTreeSet<_> =
            desired.summary.iter().flat_map(ServiceEvent::all_of).collect();
        events.extend(self.conflicts.other_manager().map(ServiceEvent::of_conflict));
        if self.published.is_none() && status.is_none() {
            self.published = Some(events.clone());
        }
        let publishing = self.publish(events, &clients.events).await;

        let mut version = self.version.clone();
        let mut annotating = Ok(());
        if let Some(changes) = desired.metadata_patch(&observed) {
            match clients.services.patch(&observed.name, &version, changes).await {
                Ok(new) => version = new,
                // A policy that forbids edits of Services must not keep their addresses from them.
                Err(refusal @ Failure::Refused(_)) => annotating = Err(refusal),
                Err(failure) => return Err(failure),
            }
        }
        if let Some(changes) = status.filter(|_| deferred.is_none()) {
            clients.services.patch(&observed.name, &version, changes).await?;
            self.conflicts.has_written(&desired.ingress);
        }
        publishing.and(annotating).map(|()| deferred)
    }

    async fn publish(&mut self, events: BTreeSet<ServiceEvent>, client: &Resource) -> Result<()> {
        let published = self.published.get_or_insert_default();
        published.retain(|event| events.contains(event));
        let unpublished: Vec<_> = events.difference(published).cloned().collect();
        let (name, uid) = (&self.observed.name, self.observed.uid());
        let manifests = unpublished.iter().map(|event| event.manifest(name, uid, &self.version));
        let writes =
            manifests.map(|(name, event)| async move { client.create(&name, event).await });
        let results = join_all(writes).await;
        let mut result = Ok(());
        for (event, written) in unpublished.into_iter().zip(results) {
            match written {
                Ok(_) | Err(Failure::Stale(_)) => {}
                Err(Failure::Refused(problem)) => warn!("{problem}"),
                Err(failure) => {
                    result = Err(failure);
                    continue;
                }
            }
            match event.is_warning {
                true => warn!("Service {name}: {}", event.message),
                false => info!("Service {name}: {}", event.message),
            }
            published.insert(event);
        }
        result
    }
}

/// Takes all that is ours off a Service.
pub async fn release(observed: &ObservedStatus, version: &str, services: &Resource) -> Result<()> {
    let name = &observed.name;
    let desired = DesiredStatus::released(observed);
    // The condition marks it as ours to clean up, so it goes last. But a Service that only our
    // finalizer holds is gone after the first write.
    let mut version = version.to_owned();
    if let Some(changes) = desired.metadata_patch(observed) {
        (_, version) = identify(&services.patch(name, &version, changes).await?);
        info!("Service {name} is released");
    }
    let is_gone = observed.deleted_for().is_some()
        && observed.finalizers().all(|finalizer| finalizer == FINALIZER);
    match desired.status_patch(observed).filter(|_| !is_gone) {
        Some(changes) => services.patch(name, &version, changes).await.map(drop),
        None => Ok(()),
    }
}
