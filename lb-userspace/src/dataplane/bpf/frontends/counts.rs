//! Reads and corrects what the programs count for frontends and backends.

use std::{net::SocketAddr, time::Instant};

use anyhow::Result;

use lb_common::{
    maps::BackendId,
    pinned::counters::{BackendTraffic, Traffic},
};

use super::Frontends;
use crate::{dataplane::bpf::sys::Raw, model::Frontend, plan::LiveFlows};

impl Frontends {
    /// Corrects the programs' counts of connections by the cluster's.
    pub fn correct(&mut self, flows: &LiveFlows, now: Instant) -> Result<()> {
        let with_id = |&(frontend, backend, count): &(Frontend, Option<SocketAddr>, u32)| {
            let installed = self.installed.get(&frontend)?;
            let id = match backend {
                Some(backend) => installed.backends.get(&backend)?.entry.id,
                None => BackendId(installed.total.as_ref()?.start()),
            };
            Some((id, count))
        };
        let counts = flows.counts.iter().filter_map(with_id).collect();
        self.connection_counts.correct(counts, now, flows.max_age)
    }

    /// The requests that entered the balancer at this node.
    pub fn traffic(&self, frontend: Frontend) -> Traffic {
        let mut total = Traffic::default();
        let per_cpu = self
            .installed
            .get(&frontend)
            .and_then(|installed| self.maps.frontend_stats.get(&installed.id.start(), 0).ok());
        per_cpu
            .iter()
            .flat_map(|values| values.iter())
            .for_each(|Raw(part)| total.add(part.packets, part.bytes));
        total
    }

    /// What this node has translated for a backend.
    pub fn backend_traffic(&self, frontend: Frontend, backend: SocketAddr) -> BackendTraffic {
        let mut total = BackendTraffic::default();
        let backend =
            self.installed.get(&frontend).and_then(|installed| installed.backends.get(&backend));
        let per_cpu =
            backend.and_then(|backend| self.maps.backend_stats.get(&backend.id.start(), 0).ok());
        for Raw(BackendTraffic { requests, replies }) in
            per_cpu.iter().flat_map(|values| values.iter())
        {
            total.requests.add(requests.packets, requests.bytes);
            total.replies.add(replies.packets, replies.bytes);
        }
        total
    }
}
