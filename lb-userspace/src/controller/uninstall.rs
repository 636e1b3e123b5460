//! `penstock uninstall`: takes what the controller wrote off Services and pods, so that none of
//! them waits for it again. The reservations stay, and give a later install the same addresses.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use backon::{ConstantBuilder, Retryable};
use clap::Args;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Service};
use kube::Client;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{
    concurrently,
    gates::{Waiting, gated_pods},
    lease::Lease,
    observed::ObservedStatus,
    options::{Access, Classes},
    service_state::release,
};
use crate::{
    model::Name,
    source::kubernetes::{self, Failure, Resource},
};

/// It runs `penstock cleanup` on each node, and is ready where that is done.
const CLEANUP_DAEMON_SET: &str = "penstock-cleanup";
/// Long enough for a killed controller's Lease to expire.
const LEASE_WAIT: Duration = Duration::from_secs(60);
const RETRIES: usize = 9;
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Args)]
pub struct Options {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    classes: Classes,
    /// Then wait this long for the DaemonSet penstock-cleanup to be ready on every node
    #[arg(long, env = "PENSTOCK_AWAIT_CLEANUP", value_name = "TIME", value_parser = humantime::parse_duration)]
    await_cleanup: Option<Duration>,
}

pub async fn run(options: Options) -> Result<()> {
    let client = kubernetes::connect(options.access.kubeconfig.as_deref()).await?;
    let namespace = options.access.namespace(&client);
    let mut lease = Lease::start(&client, namespace);
    timeout(LEASE_WAIT, lease.acquire()).await.ok().with_context(|| {
        format!("cannot take the Lease in namespace {namespace}; if a controller is still running, stop it first")
    })?;
    // Others may be changing the same objects.
    let schedule = ConstantBuilder::new().with_delay(PAUSE).with_max_times(RETRIES);
    let retries = (|| release_all(&client, options.classes)).retry(schedule).sleep(sleep);
    tokio::select! {
        result = retries => result?,
        () = lease.hold() => anyhow::bail!("the Lease is lost; try again"),
    }
    lease.delete().await?;
    info!("no Service or pod waits for Penstock any more");

    if let Some(wait) = options.await_cleanup {
        let daemon_set = Name::new(namespace, CLEANUP_DAEMON_SET);
        match timeout(wait, all_ready(&client, &daemon_set)).await {
            Ok(()) => info!("every node is clean"),
            // A node that is down must not hold up the rest for good. It is clean after a reboot.
            Err(_) => warn!(
                "DaemonSet {daemon_set} is not ready on every node; run `penstock cleanup` on the others, or reboot them"
            ),
        }
    }
    Ok(())
}

async fn release_all(client: &Client, classes: Classes) -> Result<(), Failure> {
    let (services, pods) = (Resource::of::<Service>(client), gated_pods(client));
    let mut ours = services.list::<Arc<ObservedStatus>>().await?;
    ours.retain(|(_, service)| service.value.is_managed(classes));
    let releases = ours.iter().map(|(_, it)| release(&it.value, &it.version, &services));
    let mut results = concurrently(releases).await;

    for (name, pod) in pods.list::<Waiting>().await? {
        results.push(pod.value.record(&name, &Ok(()), &pods).await);
    }
    results.into_iter().collect()
}

async fn all_ready(client: &Client, name: &Name) {
    let sets = Resource::of::<DaemonSet>(client);
    loop {
        if let Ok(Some(set)) = sets.get(name).await
            && set["status"]["observedGeneration"] == set["metadata"]["generation"]
            && set["status"]["numberReady"] == set["status"]["desiredNumberScheduled"]
        {
            return;
        }
        sleep(PAUSE).await;
    }
}
