//! Elects the one replica that writes.
//!
//! No replica reads another's clock: a Lease has expired when it has not changed for its duration.
//! Should two lead for a moment even so, each write names the version that it was decided on, and
//! the later one fails.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1 as api, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::Client;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::warn;

use super::retry::Retry;
use crate::{
    model::Name,
    source::kubernetes::{Failure, Reflected, Reflector, Resource, Versioned},
};

const NAME: &str = "penstock";
const DURATION: Duration = Duration::from_secs(15);
/// A leader that has not renewed for this long stops, well before another may start.
const DEADLINE: Duration = Duration::from_secs(12);
const RENEWAL: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(500);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

impl Reflected for api::LeaseSpec {
    fn read(mut document: serde_json::Value) -> Option<Self> {
        Some(serde_json::from_value(document["spec"].take()).unwrap_or_default())
    }
}

pub struct Lease {
    reflector: Reflector<api::LeaseSpec>,
    name: Name,
    identity: String,
    /// When the last renewal that succeeded was sent.
    renewed: Instant,
}

impl Lease {
    pub fn start(client: &Client, namespace: &str) -> Self {
        let name = Name::new(namespace, NAME);
        let host = nix::unistd::gethostname().unwrap_or_default();
        let suffix = getrandom::u32().unwrap_or(std::process::id());
        let identity = format!("{}_{suffix:08x}", host.display());
        let reflector = Reflector::start(Resource::of::<api::Lease>(client).named(&name));
        Self { reflector, name, identity, renewed: Instant::now() }
    }

    pub async fn acquire(&mut self) {
        let (mut retry, mut seen) = (Retry::default(), (None, Instant::now()));
        loop {
            let current = self.reflector.get(&self.name);
            let version = current.as_ref().map(|current| current.version.clone());
            if seen.0 != version {
                seen = (version, Instant::now());
            }
            let expires = match current.as_ref().map(|current| &current.value) {
                Some(lease) if self.is_held_by_other(lease) => {
                    let seconds = lease.lease_duration_seconds.and_then(|it| it.try_into().ok());
                    seen.1 + seconds.map_or(DURATION, Duration::from_secs)
                }
                _ => seen.1,
            };
            if !self.reflector.is_listed() {
                retry.after(self.reflector.check().err());
            } else if Instant::now() < expires {
                retry.by(expires);
            } else {
                match self.write(current).await {
                    Ok(()) => return,
                    Err(failure) => retry.after([failure]),
                }
            }
            retry.or(self.reflector.changed()).await;
        }
    }

    /// Returns when the Lease is lost.
    pub async fn hold(&mut self) {
        while timeout_at(self.renewed + DEADLINE, self.renew()).await == Ok(true) {}
    }

    /// Returns whether the Lease is still ours.
    async fn renew(&mut self) -> bool {
        sleep_until(self.renewed + RENEWAL).await;
        loop {
            let current = self.reflector.get(&self.name);
            if current.as_ref().is_some_and(|current| self.is_held_by_other(&current.value)) {
                return false;
            }
            if self.write(current).await.is_ok() {
                return true;
            }
            sleep(PAUSE).await;
        }
    }

    /// Lets a successor start at once.
    pub async fn release(&self) {
        let release = async {
            // A renewal may have been under way.
            self.reflector.refresh(&self.name).await?;
            let Some(own) = self.own() else { return Ok(()) };
            let changes = json!({"spec": {"holderIdentity": null}});
            self.reflector.patch(&self.name, &own.version, changes).await.map(drop)
        };
        let result: Result<Result<(), Failure>, _> = timeout(RELEASE_TIMEOUT, release).await;
        if result != Ok(Ok(())) && self.own().is_some() {
            warn!("cannot give up the Lease; a successor waits up to {DURATION:?}");
        }
    }

    pub async fn delete(&self) -> Result<(), Failure> {
        self.reflector.refresh(&self.name).await?;
        let Some(own) = self.own() else { return Ok(()) };
        self.reflector.delete(&self.name, &own.version).await
    }

    fn own(&self) -> Option<Versioned<api::LeaseSpec>> {
        let lease = self.reflector.get(&self.name);
        lease.filter(|lease| lease.value.holder_identity.as_ref() == Some(&self.identity))
    }

    fn is_held_by_other(&self, lease: &api::LeaseSpec) -> bool {
        let holder = lease.holder_identity.as_deref().unwrap_or_default();
        !holder.is_empty() && holder != self.identity
    }

    async fn write(&mut self, current: Option<Versioned<api::LeaseSpec>>) -> Result<(), Failure> {
        let (sent, now) = (Instant::now(), MicroTime(Timestamp::now()));
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": now});
        if self.own().is_none() {
            let before = current.as_ref().and_then(|current| current.value.lease_transitions);
            spec["leaseTransitions"] = before.map_or(0, |count| count.saturating_add(1)).into();
            spec["acquireTime"] = json!(now);
        }
        let version = current.as_ref().map(|current| &*current.version);
        self.reflector.upsert(&self.name, version, json!({"spec": spec})).await?;
        self.renewed = sent;
        Ok(())
    }
}
