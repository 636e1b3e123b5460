//! Serves `/metrics`, `/healthz` and `/readyz`. Nothing here changes any state.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use anyhow::Result;
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{
    allocate::{Ledger, Usage},
    listen,
    resolve::Rules,
};

type Gauges = Family<Vec<(&'static str, String)>, Gauge>;

#[derive(Default)]
pub struct Meters {
    leader: Gauge,
    services: Gauges,
    addresses: Gauges,
}

impl Meters {
    /// Only the leader counts, so that a sum over the replicas is right.
    pub fn lead(&self, leads: bool) {
        self.leader.set(leads.into());
        self.services.clear();
        self.addresses.clear();
    }

    /// `reasons` are those of the Services' conditions.
    pub fn count<'a>(
        &self,
        reasons: impl Iterator<Item = &'a str>,
        ledger: &Ledger,
        rules: &Rules,
    ) {
        let mut services: BTreeMap<_, i64> = BTreeMap::new();
        reasons.for_each(|reason| *services.entry(reason).or_default() += 1);
        let pools: Vec<_> =
            rules.pools.iter().map(|pool| (&pool.name, Usage::of(pool, ledger, rules))).collect();
        self.lead(true);
        for (reason, count) in services {
            self.services.get_or_create(&vec![("reason", reason.into())]).set(count);
        }
        for (pool, Usage { used, free }) in pools {
            for (state, count) in
                [("used", used)].into_iter().chain(free.map(|free| ("free", free)))
            {
                self.addresses
                    .get_or_create(&vec![("pool", pool.clone()), ("state", state.into())])
                    .set(count as i64);
            }
        }
    }

    fn render(&self) -> String {
        let mut registry = Registry::with_prefix("penstock_controller");
        registry.register("leader", "Whether this replica holds the Lease", self.leader.clone());
        registry.register(
            "services",
            "Services, by the reason of their condition",
            self.services.clone(),
        );
        registry.register("pool_addresses", "Addresses of each pool", self.addresses.clone());
        let mut text = String::new();
        let _ = encode(&mut text, &registry);
        text
    }
}

pub async fn serve(
    address: SocketAddr,
    meters: Arc<Meters>,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> Result<()> {
    let listener = listen::at(address, "--metrics-addr").await?;
    let metrics = async move || {
        (
            [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            meters.render(),
        )
    };
    let ready = async move || {
        if is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "starting\n")
        }
    };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}
