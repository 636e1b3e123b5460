//! The controller: the only writer to the API. It needs no privileges, and no agent.
//!
//! Every replica watches the cluster, so a successor has nothing to load. The one that holds the
//! Lease also writes, in jobs of which none waits for another:
//!
//! | Job | Writes |
//! |---|---|
//! | [`reconciler`] | reservations, and the finalizers, status and events of Services |
//! | [`symptoms`] | nothing: it tells the reconciler what the agents find wrong |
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
use futures_util::{StreamExt, future::OptionFuture, stream};
use k8s_openapi::api::core::v1::Service;
use kube::Client;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

pub use self::options::Options;
use self::{
    certificate::Certificate, key::Keychain, lease::Lease, metrics::Metrics,
    observed::ObservedStatus, reconciler::Reconciler,
};
use crate::{
    model::Kind,
    monitoring::{self, Watchdog},
    shutdown,
    source::kubernetes::{self, Informer, ReadResult, Reflector, Resource},
};

/// How many objects are written at once.
const CONCURRENCY: usize = 16;

/// The objects that all replicas watch.
#[derive(Clone)]
struct View {
    services: Reflector<Arc<ObservedStatus>>,
    reservations: Reflector<ReadResult>,
    /// Nodes, AddressPools and SecurityGroups.
    cluster: Informer,
}

impl View {
    fn start(client: &Client) -> Self {
        let kinds = [Kind::Node, Kind::AddressPool, Kind::SecurityGroup];
        Self {
            services: Reflector::start(Resource::of::<Service>(client)),
            reservations: Reflector::start(Resource::of_kind(client, Kind::AddressReservation)),
            cluster: Informer::start(client, &kinds, Vec::new()),
        }
    }

    fn is_listed(&self) -> bool {
        self.services.is_listed() && self.reservations.is_listed() && self.cluster.is_listed()
    }

    async fn changed(&mut self) {
        tokio::select! {
            () = self.services.changed() => {}
            () = self.reservations.changed() => {}
            () = self.cluster.changed() => {}
        }
    }

    /// Logs each problem as it appears.
    async fn report(mut self) {
        let mut known = BTreeSet::new();
        loop {
            let own = [self.services.problem(), self.reservations.problem()];
            let problems: BTreeSet<_> =
                own.into_iter().flatten().chain(self.cluster.problems()).collect();
            problems.difference(&known).for_each(|problem| warn!("{problem}"));
            known = problems;
            self.changed().await;
        }
    }
}

/// Returns the jobs' results in the order in which they end.
async fn concurrently<T>(jobs: impl IntoIterator<Item: Future<Output = T>>) -> Vec<T> {
    stream::iter(jobs).buffer_unordered(CONCURRENCY).collect().await
}

/// Runs until it is told to stop, and then gives up the Lease.
pub async fn run(options: Options) -> Result<()> {
    let stop = pin!(shutdown::requested()?);
    let client = kubernetes::connect(options.access.kubeconfig.as_deref()).await?;
    let namespace = options.access.namespace(&client);
    let view = View::start(&client);
    shutdown::spawn_critical("the report of problems", view.clone().report());

    let keys = Keychain::start(&client, namespace, &options)?;
    let mut certificate = None;
    if let Some(address) = options.webhook_addr {
        let started = Certificate::start(&client, namespace, options.certificate_lifetime);
        webhook::serve(address, certificate.insert(started).clone()).await?;
    }
    let (metrics, watchdog) = (Arc::new(Metrics::default()), Watchdog::default());
    if let Some(address) = options.metrics_addr {
        let (view, certificate) = (view.clone(), certificate.clone());
        let is_ready =
            move || view.is_listed() && certificate.as_ref().is_none_or(|it| it.server().is_some());
        let metrics = metrics.clone();
        monitoring::serve(address, watchdog.clone(), is_ready, move || ready(Ok(metrics.render())))
            .await?;
    }

    let mut lease = Lease::start(&client, namespace);
    let leadership = async {
        loop {
            lease.acquire().await;
            info!("leading");
            metrics.lead(true);
            let (publisher, found) = watch::channel(None);
            let jobs = async {
                tokio::join!(
                    Reconciler::new(&client, view.clone(), found, options.classes, &metrics).run(),
                    symptoms::follow(view.clone(), keys.current(), publisher),
                    gates::run(&client, view.clone(), keys.current(), &options),
                    keys.clone().keep_secret_filled(),
                    OptionFuture::from(certificate.clone().map(Certificate::maintain)),
                )
            };
            tokio::select! {
                _ = jobs => {}
                () = lease.hold() => warn!("the Lease is lost; writing nothing until it is regained"),
            }
            metrics.lead(false);
        }
    };
    // It shares its task with the jobs, so one that never yields starves it.
    let feed_watchdog = async {
        loop {
            watchdog.feed();
            sleep(Duration::from_secs(1)).await;
        }
    };
    let result = tokio::select! {
        ((), ()) = async { tokio::join!(leadership, feed_watchdog) } => Ok(()),
        error = shutdown::failure() => Err(error),
        () = stop => Ok(()),
    };
    lease.release().await;
    result
}
