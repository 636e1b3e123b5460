//! The controller's metrics.

use std::collections::BTreeMap;

use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::ipam::Usage;

type Gauges = Family<Vec<(&'static str, String)>, Gauge>;

#[derive(Default)]
pub struct Metrics {
    leader: Gauge,
    services: Gauges,
    addresses: Gauges,
}

impl Metrics {
    /// Only the leader counts, so that a sum over the replicas is right.
    pub fn lead(&self, leads: bool) {
        self.leader.set(leads.into());
        self.services.clear();
        self.addresses.clear();
    }

    /// `reasons` are those of the Services' conditions.
    pub fn count<'a>(&self, reasons: impl Iterator<Item = &'a str>, pools: &BTreeMap<&str, Usage>) {
        let mut services: BTreeMap<_, i64> = BTreeMap::new();
        reasons.for_each(|reason| *services.entry(reason).or_default() += 1);
        self.lead(true);
        for (reason, count) in services {
            self.services.get_or_create(&vec![("reason", reason.into())]).set(count);
        }
        for (&pool, &Usage { used, free }) in pools {
            for (state, count) in [("used", Some(used)), ("free", free)] {
                let Some(count) = count else { continue };
                let labels = vec![("pool", pool.into()), ("state", state.into())];
                self.addresses.get_or_create(&labels).set(count as i64);
            }
        }
    }

    pub fn render(&self) -> String {
        let mut registry = Registry::with_prefix("penstock_controller");
        registry.register("leader", "Whether this replica holds the Lease", self.leader.clone());
        let help = "Services, by the reason of their condition";
        registry.register("services", help, self.services.clone());
        registry.register("pool_addresses", "Addresses of each pool", self.addresses.clone());
        let mut text = String::new();
        let _ = encode(&mut text, &registry);
        text
    }
}
