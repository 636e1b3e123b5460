//! Reads and corrects what the programs count for frontends and backends.

use std::{net::SocketAddr, time::Instant};

use anyhow::Result;
use lb_common::{
    maps::{BackendId, SchedulerCounts},
    pinned::counters::{BackendTraffic, Traffic},
};

use super::Frontends;
use crate::{
    dataplane::bpf::sys::Raw,
    model::Frontend,
    plan::{Estimate, LiveFlows},
};

impl Frontends {
    /// Keeps the programs' counts of their own choices in line with the cluster's live flows.
    pub fn correct(&mut self, flows: &LiveFlows, now: Instant) -> Result<()> {
        let mut old = std::mem::take(&mut self.estimates);
        for &(frontend, backend, reported) in &flows.counts {
            let Some(BackendId(id)) = self.counted_as(frontend, backend) else { continue };
            let mut estimate = old.remove(&id).unwrap_or_else(|| Estimate::new(now));
            let Raw(SchedulerCounts { net, .. }) = self.maps.scheduler_counts.get(&id, 0)?;
            let correction = estimate.update(now, net, reported, flows.max_age);
            self.maps.corrections.set(id, Raw(correction), 0)?;
            self.estimates.insert(id, estimate);
        }
        Ok(())
    }

    /// The id of a backend's counts or, with no `backend`, of those of all together.
    fn counted_as(&self, frontend: Frontend, backend: Option<SocketAddr>) -> Option<BackendId> {
        let installed = self.installed.get(&frontend)?;
        match backend {
            Some(backend) => Some(installed.backends.get(&backend)?.entry.id),
            None => Some(BackendId(installed.total.as_ref()?.start())),
        }
    }

    /// The requests that entered the balancer at this node.
    pub fn traffic(&self, frontend: Frontend) -> Traffic {
        let mut total = Traffic::default();
        if let Some(installed) = self.installed.get(&frontend)
            && let Ok(per_cpu) = self.maps.frontend_stats.get(&installed.id.start(), 0)
        {
            per_cpu.iter().for_each(|Raw(part)| total.add(part.packets, part.bytes));
        }
        total
    }

    /// What this node has translated for a backend.
    pub fn backend_traffic(&self, frontend: Frontend, backend: SocketAddr) -> BackendTraffic {
        let mut total = BackendTraffic::default();
        if let Some(BackendId(id)) = self.counted_as(frontend, Some(backend))
            && let Ok(per_cpu) = self.maps.backend_stats.get(&id, 0)
        {
            for Raw(BackendTraffic { requests, replies }) in per_cpu.iter() {
                total.requests.add(requests.packets, requests.bytes);
                total.replies.add(replies.packets, replies.bytes);
            }
        }
        total
    }
}
