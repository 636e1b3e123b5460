//! A Service as the controller sees it: what its author wrote, and what others have added.

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1 as api,
    apimachinery::pkg::apis::meta::v1::{Condition, ManagedFieldsEntry, ObjectMeta},
    jiff::Timestamp,
};
use serde_json::{Value, json};

use super::options::Classes;
use crate::{
    model::{Invalid, Manifest, Name, Object, Service, parse_address},
    plan::Symptom,
    source::kubernetes::{MANAGER, Reflected, identify},
};

/// The clouds' own, so that a Service which one of them has left behind can be deleted too.
pub const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
pub const CONDITION: &str = "penstock.dev/Served";
/// A Service has this condition only while it is true.
pub const DEGRADED: &str = "penstock.dev/Degraded";
pub const ADDRESS_ANNOTATION: &str = "loadbalancer.openstack.org/load-balancer-address";

#[derive(Debug, Default, PartialEq)]
pub struct ObservedStatus {
    pub name: Name,
    pub metadata: ObjectMeta,
    pub spec: api::ServiceSpec,
    pub ingress: Vec<api::LoadBalancerIngress>,
    pub conditions: Vec<Condition>,
    /// The field manager of `ingress`.
    pub manager: Option<String>,
    /// Penstock added the finalizer, and not another balancer.
    has_our_finalizer: bool,
    /// `None` unless it is a load balancer that could be ours.
    pub service: Option<Result<Arc<Service>, Invalid>>,
}

/// A Service that is no load balancer matters only for what it may still carry from being one.
impl Reflected for Arc<ObservedStatus> {
    fn read(document: Value) -> Option<Self> {
        let (name, _) = identify(&document);
        let mut whole: api::Service = serde_json::from_value(document).ok()?;
        let managers = whole.metadata.managed_fields.take().unwrap_or_default();
        let manager_of = |field: &str| {
            let has_written = |entry: &&ManagedFieldsEntry| {
                entry.fields_v1.as_ref().is_some_and(|fields| fields.0.pointer(field).is_some())
            };
            managers.iter().find(has_written)?.manager.clone()
        };
        let finalizer = format!("/f:metadata/f:finalizers/v:{:?}", FINALIZER.replace('/', "~1"));
        whole.metadata.resource_version = None;
        let service = Manifest::read(json!(whole)).and_then(|reading| match reading {
            Ok(Manifest { object: Object::Service(service), .. }) => Some(Ok(service)),
            Ok(_) => None,
            Err(rejected) => Some(Err(rejected.invalid)),
        });
        let status = whole.status.unwrap_or_default();
        let observed = ObservedStatus {
            name,
            metadata: whole.metadata,
            spec: whole.spec.unwrap_or_default(),
            ingress: status.load_balancer.and_then(|status| status.ingress).unwrap_or_default(),
            conditions: status.conditions.unwrap_or_default(),
            manager: manager_of("/f:status/f:loadBalancer/f:ingress"),
            has_our_finalizer: manager_of(&finalizer).as_deref() == Some(MANAGER),
            service,
        };
        let is_marked = observed.has_finalizer() || observed.condition(CONDITION).is_some();
        (observed.is_balancer() || is_marked).then(|| observed.into())
    }
}

impl ObservedStatus {
    fn is_balancer(&self) -> bool {
        self.spec.type_.as_deref() == Some("LoadBalancer")
    }

    fn is_of(&self, classes: Classes) -> bool {
        classes.include(self.spec.load_balancer_class.as_deref())
    }

    /// Whether it is to have an address of ours.
    pub fn is_wanted(&self, classes: Classes) -> bool {
        self.is_balancer() && self.is_of(classes) && self.metadata.deletion_timestamp.is_none()
    }

    /// Whether Penstock has to clean the Service up, once it is not wanted. A Service loses its
    /// class with its type, so only what we wrote tells that it was ours.
    pub fn is_managed(&self, classes: Classes) -> bool {
        let is_active = self.is_balancer() || self.metadata.deletion_timestamp.is_some();
        self.has_our_finalizer
            || self.condition(CONDITION).is_some()
            || (self.is_of(classes) && is_active)
    }

    /// How long ago its deletion was asked for.
    pub fn deleted_for(&self) -> Option<Duration> {
        let since = Timestamp::now().duration_since(self.metadata.deletion_timestamp.as_ref()?.0);
        Some(since.try_into().unwrap_or_default())
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        self.metadata.finalizers.iter().flatten().map(String::as_str)
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers().any(|finalizer| finalizer == FINALIZER)
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    pub fn symptom(&self) -> Option<Symptom> {
        let Condition { reason, message, .. } = self.condition(DEGRADED)?.clone();
        Some(Symptom { reason, message })
    }

    pub fn address_annotation(&self) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(ADDRESS_ANNOTATION).map(String::as_str)
    }

    pub fn status_addresses(&self) -> Vec<IpAddr> {
        self.ingress.iter().filter_map(|entry| parse_address(entry.ip.as_ref()?).ok()).collect()
    }

    /// Whether another balancer wrote `ingress`.
    pub fn is_inherited(&self) -> bool {
        !self.ingress.is_empty() && self.manager.as_deref() != Some(MANAGER)
    }
}
