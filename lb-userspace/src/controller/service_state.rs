//! One Service in the leader's care: what has been worked out for it and told of it, and the writes
//! that bring it up to date.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use futures_util::future::join_all;
use k8s_openapi::api::core::v1::LoadBalancerIngress;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    desired_status::DesiredStatus,
    events::Notice,
    observed::{FINALIZER, Observed},
    options::Classes,
    status_conflicts::StatusConflicts,
};
use crate::{
    ipam::{Outcome, ServiceRequest, Stance},
    model::{Grant, Name, Service},
    plan::Symptom,
    policy::{self, Effect, Finding, Request, Resolution, Rules},
    source::kubernetes::{Failure, Reflector, Resource, Versioned, identify},
};

/// Where a case's writes go.
pub struct Desk {
    pub services: Reflector<Arc<Observed>>,
    pub events: Resource,
}

/// What the allocation and the agents say of a Service.
pub type Prospect = (Outcome, Option<Symptom>);

/// The default is of use after its first [`Self::update`].
#[derive(Default)]
pub struct ServiceState {
    pub observed: Arc<Observed>,
    pub version: String,
    stance: Stance,
    shown: Vec<IpAddr>,
    request: Request,
    /// What it was last found or made to be right for. While that stands, there is nothing to do.
    settled: Option<Prospect>,
    /// The reason in its `Served` condition.
    pub reason: Option<String>,
    /// `None` until its first turn.
    told: Option<BTreeSet<Notice>>,
    rivalry: StatusConflicts<Vec<LoadBalancerIngress>>,
}

impl ServiceState {
    pub fn update(
        &mut self,
        latest: Versioned<Arc<Observed>>,
        classes: Classes,
        rules: &Rules,
        has_new_rules: bool,
    ) {
        if self.version == latest.version && !has_new_rules {
            return;
        }
        (self.observed, self.version, self.settled) = (latest.value, latest.version, None);
        let resolution = self.resolve(&Grant::default(), rules);
        self.stance = match self.observed.is_wanted(classes) {
            true if resolution.policy.is_some() => Stance::Asks,
            true => Stance::Refused,
            false if self.observed.is_in_our_care(classes) => Stance::Leaves,
            false => Stance::Foreign,
        };
        (self.shown, self.request) = (self.observed.shown(), resolution.request);
    }

    fn resolve(&self, grant: &Grant, rules: &Rules) -> Resolution {
        match &self.observed.service {
            Some(Ok(service)) => policy::resolve(service, Some(grant), rules),
            Some(Err(invalid)) => {
                let finding = Finding::new(&invalid.field, Effect::Refused, &invalid.problem);
                // Whatever else is wrong with it, it may ask to be internal.
                let annotations = self.observed.metadata.annotations.clone().unwrap_or_default();
                let service = Service { annotations, ..Service::default() };
                let Resolution { request, .. } = policy::resolve(&service, Some(grant), rules);
                Resolution { request, findings: vec![finding], ..Resolution::default() }
            }
            None => Resolution::default(),
        }
    }

    pub fn claim<'a>(&'a self, name: &'a Name) -> ServiceRequest<'a> {
        ServiceRequest {
            name,
            stance: self.stance,
            request: &self.request,
            shown: &self.shown,
            is_inherited: self.observed.is_inherited(),
        }
    }

    /// It asks for an address, and its status has none yet.
    pub fn shows_nothing(&self) -> bool {
        self.stance == Stance::Asks && self.observed.ingress.is_empty()
    }

    /// Returns when to come back, if it has put something off.
    pub async fn attend(
        &mut self,
        name: &Name,
        prospect: Prospect,
        rules: &Rules,
        desk: &Desk,
    ) -> Result<Option<Instant>, Failure> {
        if self.settled.as_ref() == Some(&prospect) {
            return Ok(None);
        }
        let mut again = None;
        match self.stance {
            Stance::Foreign => self.reason = None,
            Stance::Leaves => {
                (self.reason, self.told, self.rivalry) = Default::default();
                let dismissal =
                    dismiss(name, &self.observed, &self.version, &desk.services.resource).await;
                desk.services.refresh(name).await.and(dismissal)?;
            }
            Stance::Asks | Stance::Refused => {
                let resolution = self.resolve(&prospect.0.grant, rules);
                let face = DesiredStatus::of(&self.observed, &resolution, &prospect, rules);
                again = self.show(name, &face, desk).await?;
            }
        }
        self.settled = again.is_none().then_some(prospect);
        Ok(again)
    }

    /// The status comes last: whoever waits for it finds all else in place, and a successor that
    /// finds it right knows that all has been told.
    async fn show(
        &mut self,
        name: &Name,
        face: &DesiredStatus,
        desk: &Desk,
    ) -> Result<Option<Instant>, Failure> {
        let observed = self.observed.clone();
        let status = face.status_patch(&observed);
        let (writer, now) = (observed.writer.as_deref(), Instant::now());
        let put_off = self.rivalry.observe(&observed.ingress, &face.ingress, writer, now);
        self.reason = face.summary.as_ref().map(|summary| summary.reason_name());

        let mut notices: BTreeSet<_> = face.summary.iter().flat_map(Notice::all_of).collect();
        notices.extend(self.rivalry.rival().map(Notice::of_rival));
        if self.told.is_none() && status.is_none() {
            self.told = Some(notices.clone());
        }
        let telling = self.tell(name, notices, &desk.events).await;

        let mut version = self.version.clone();
        let mut noting = Ok(());
        if let Some(changes) = face.metadata_patch(&observed) {
            match desk.services.patch(name, &version, changes).await {
                Ok(new) => version = new,
                // A policy that forbids edits of Services must not keep their addresses from them.
                Err(refusal @ Failure::Refused(_)) => noting = Err(refusal),
                Err(failure) => return Err(failure),
            }
        }
        if let Some(changes) = status.filter(|_| put_off.is_none()) {
            desk.services.patch(name, &version, changes).await?;
            self.rivalry.has_written(&face.ingress);
        }
        telling.and(noting).map(|()| put_off)
    }

    async fn tell(
        &mut self,
        name: &Name,
        notices: BTreeSet<Notice>,
        events: &Resource,
    ) -> Result<(), Failure> {
        let told = self.told.get_or_insert_default();
        told.retain(|notice| notices.contains(notice));
        let news: Vec<_> = notices.difference(told).cloned().collect();
        let tell = |notice| Notice::tell(notice, events, name, self.observed.uid(), &self.version);
        let outcomes = join_all(news.iter().map(tell)).await;
        let mut outcome = Ok(());
        for (notice, written) in news.into_iter().zip(outcomes) {
            match written {
                Ok(()) => {}
                Err(Failure::Refused(problem)) => warn!("{problem}"),
                Err(failure) => {
                    outcome = Err(failure);
                    continue;
                }
            }
            if notice.is_warning {
                warn!("Service {name}: {}", notice.message);
            } else {
                info!("Service {name}: {}", notice.message);
            }
            told.insert(notice);
        }
        outcome
    }
}

/// Takes all that is ours off a Service.
pub async fn dismiss(
    name: &Name,
    observed: &Observed,
    version: &str,
    services: &Resource,
) -> Result<(), Failure> {
    let face = DesiredStatus::bare(observed);
    // The condition marks it as ours to tidy, so it goes last. But a Service that only our
    // finalizer holds is gone after the first write.
    let mut version = version.to_owned();
    if let Some(changes) = face.metadata_patch(observed) {
        (_, version) = identify(&services.patch(name, Some(&version), changes).await?);
        info!("Service {name} is released");
    }
    let is_gone = observed.deleted_for().is_some()
        && observed.finalizers().all(|finalizer| finalizer == FINALIZER);
    match face.status_patch(observed).filter(|_| !is_gone) {
        Some(changes) => services.patch(name, Some(&version), changes).await.map(drop),
        None => Ok(()),
    }
}
