//! Keeps the programs' counts of their own choices in line with the cluster's live flows.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use lb_common::maps::{BackendId, SchedulerCounts};

use super::{load, sys::Raw};
use crate::plan::Estimate;

pub struct ConnectionCounts {
    connection_counts: Array<MapData, Raw<SchedulerCounts>>,
    biases: Array<MapData, u32>,
    estimates: BTreeMap<u32, Estimate>,
}

impl ConnectionCounts {
    pub(super) fn new(ebpf: &Ebpf) -> Result<Self> {
        let (connection_counts, biases) = (load::map(ebpf, "TALLIES")?, load::map(ebpf, "BIASES")?);
        Ok(Self { connection_counts, biases, estimates: BTreeMap::new() })
    }

    /// Goes on with the maps of `larger`, which have been filled from this one's.
    pub(super) fn move_to(&mut self, larger: Self) {
        (self.connection_counts, self.biases) = (larger.connection_counts, larger.biases);
    }

    pub(super) fn clear(&mut self, BackendId(id): BackendId) -> Result<()> {
        self.estimates.remove(&id);
        self.connection_counts.set(id, Raw(SchedulerCounts::default()), 0)?;
        Ok(self.biases.set(id, 0, 0)?)
    }

    /// `reports` are at most `lag` old.
    pub fn correct(
        &mut self,
        reports: Vec<(BackendId, u32)>,
        now: Instant,
        lag: Duration,
    ) -> Result<()> {
        let mut old = std::mem::take(&mut self.estimates);
        for (BackendId(id), reported) in reports {
            let mut estimate = old.remove(&id).unwrap_or_else(|| Estimate::new(now));
            let Raw(SchedulerCounts { net, .. }) = self.connection_counts.get(&id, 0)?;
            self.biases.set(id, estimate.update(now, net, reported, lag), 0)?;
            self.estimates.insert(id, estimate);
        }
        Ok(())
    }
}
