//! The controller: the only writer to the API. It needs no privileges, and no agent.
//!
//! Every replica follows the cluster, so a successor has nothing to load. The one that holds the
//! Lease also writes, in jobs of which none waits for another:
//!
//! | Job | Writes |
//! |---|---|
//! | [`steward`] | reservations, and the finalizers, status and events of Services |
//! | [`symptoms`] | nothing: it tells the steward what the agents find wrong |
//! | [`gates`] | pods' readiness gates |
//! | [`key`] | the cluster key |
//! | [`certificate`] | the webhook's certificate |

mod certificate;
mod desired_status;
mod events;
mod gates;
mod key;
mod lease;
mod metrics;
mod observed;
mod options;
mod pools;
mod preconditions;
mod reconciler;
mod reservations;
mod retry;
mod secret;
mod service_state;
#[cfg(test)]
mod simulation;
mod status_conflicts;
mod symptoms;
pub mod uninstall;
mod webhook;

use std::{collections::BTreeSet, future::ready, pin::pin, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::OptionFuture;
use k8s_openapi::api::core::v1::Service;
use kube::Client;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

pub use self::options::Options;
use self::{
    certificate::Certificate,
    key::{ClusterKey, Keychain},
    lease::Lease,
    metrics::Meters,
    observed::Observed,
    reconciler::Reconciler,
};
use crate::{
    model::Kind,
    monitoring::{self, Watchdog},
    shutdown,
    source::kubernetes::{self, Reader, Reading, Reflector, Resource},
};

/// What all replicas follow.
#[derive(Clone)]
struct View {
    services: Reflector<Arc<Observed>>,
    reservations: Reflector<Reading>,
    /// Nodes, pools and groups.
    surroundings: Reader,
}

impl View {
    fn start(client: &Client) -> Self {
        let kinds = [Kind::Node, Kind::AddressPool, Kind::SecurityGroup];
        Self {
            services: Reflector::start(Resource::of::<Service>(client)),
            reservations: Reflector::start(Resource::of_kind(client, Kind::AddressReservation)),
            surroundings: Reader::start(client, &kinds, Vec::new()),
        }
    }

    fn is_listed(&self) -> bool {
        self.services.is_listed() && self.reservations.is_listed() && self.surroundings.is_listed()
    }

    async fn changed(&mut self) {
        tokio::select! {
            () = self.services.changed() => {}
            () = self.reservations.changed() => {}
            () = self.surroundings.changed() => {}
        }
    }

    /// Logs each problem as it appears.
    async fn report(mut self) {
        let mut known = BTreeSet::new();
        loop {
            let own = [self.services.problem(), self.reservations.problem()];
            let problems: BTreeSet<_> =
                own.into_iter().flatten().chain(self.surroundings.problems()).collect();
            problems.difference(&known).for_each(|problem| warn!("{problem}"));
            known = problems;
            self.changed().await;
        }
    }
}

/// Runs until it is told to stop, and then gives up the Lease.
pub async fn run(options: Options) -> Result<()> {
    let stop = pin!(shutdown::requested()?);
    let client = kubernetes::connect(options.access.kubeconfig.as_deref()).await?;
    let namespace = options.access.namespace(&client);
    let view = View::start(&client);
    shutdown::spawn_vital("the report of problems", view.clone().report());

    let key = ClusterKey::start(&client, namespace, options.key_file.as_deref())?;
    let certificate = options
        .webhook_addr
        .map(|_| Certificate::start(&client, namespace, options.certificate_lifetime));
    if let Some((address, certificate)) = options.webhook_addr.zip(certificate.clone()) {
        webhook::serve(address, certificate).await?;
    }
    let (meters, watchdog) = (Arc::new(Meters::default()), Watchdog::default());
    if let Some(address) = options.metrics_addr {
        let (view, certificate) = (view.clone(), certificate.clone());
        let is_ready =
            move || view.is_listed() && certificate.as_ref().is_none_or(Certificate::is_made);
        let meters = meters.clone();
        monitoring::serve(address, watchdog.clone(), is_ready, move || ready(Ok(meters.render())))
            .await?;
    }

    let mut lease = Lease::start(&client, namespace);
    let terms = async {
        loop {
            lease.acquire().await;
            info!("leading");
            meters.lead(true);
            let keys = || Keychain::new(key.clone(), options.membership_port);
            let (publisher, found) = watch::channel(None);
            let jobs = async {
                tokio::join!(
                    Reconciler::new(&client, view.clone(), found, options.classes, &meters).run(),
                    symptoms::follow(view.clone(), keys(), publisher),
                    gates::run(&client, view.clone(), keys(), &options),
                    key.clone().provide(),
                    OptionFuture::from(certificate.clone().map(Certificate::maintain)),
                )
            };
            tokio::select! {
                _ = jobs => {}
                () = lease.hold() => warn!("the Lease is lost; writing nothing until it is regained"),
            }
            meters.lead(false);
        }
    };
    // It shares its task with the jobs, so one that never yields starves it.
    let rounds = async {
        loop {
            watchdog.feed();
            sleep(Duration::from_secs(1)).await;
        }
    };
    let outcome = tokio::select! {
        ((), ()) = async { tokio::join!(terms, rounds) } => Ok(()),
        error = shutdown::failure() => Err(error),
        () = stop => Ok(()),
    };
    lease.release().await;
    outcome
}
