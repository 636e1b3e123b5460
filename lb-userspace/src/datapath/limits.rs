//! How large the kernel's maps are. They cannot grow while they are in use.

use std::ops::RangeInclusive;

use clap::value_parser;
use lb_common::{layout::Kind, table::Line};

use super::sweep::Census;
use crate::plan::Needs;

/// For all frontends together. The trie takes memory only for what it holds.
const MAX_SOURCE_RANGES: u32 = 1 << 20;
/// How far the sizes follow the Services. Beyond that, one Service could keep every agent from
/// starting, for want of memory.
const FRONTENDS: RangeInclusive<u32> = 1 << 14..=1 << 17;
const BACKENDS: RangeInclusive<u32> = 1 << 16..=1 << 19;
const TABLE_MEMORY: RangeInclusive<u32> = 8..=256;
const LANES: RangeInclusive<u32> = 1 << 13..=1 << 19;

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// Established flows that this node can hold
    #[arg(long, env = "PENSTOCK_MAX_FLOWS", default_value_t = 1 << 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 25))]
    pub max_flows: u32,
    /// Half-open flows, and as many detours, before the least recently used go
    #[arg(long, env = "PENSTOCK_MAX_HALF_OPEN", default_value_t = 1 << 16)]
    #[arg(value_parser = value_parser!(u32).range(1024..=1 << 24))]
    pub max_half_open: u32,
    /// Choices of round robin and its kin, and as many clients with affinity or on side networks
    #[arg(long, env = "PENSTOCK_MAX_CLIENTS", default_value_t = 1 << 15)]
    #[arg(value_parser = value_parser!(u32).range(1024..=1 << 24))]
    pub max_clients: u32,
    /// Frontends: a Service has one for each port in each address family [default: 16384, or twice
    /// what is needed at the start]
    #[arg(long, env = "PENSTOCK_MAX_FRONTENDS")]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 20))]
    max_frontends: Option<u32>,
    /// Backends of all frontends together [default: 65536, or twice what is needed at the start]
    #[arg(long, env = "PENSTOCK_MAX_BACKENDS")]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 22))]
    max_backends: Option<u32>,
    /// Memory for bucket tables; a frontend with up to 16 backends takes about 3 KiB [default: 8, or
    /// twice what is needed at the start]
    #[arg(long, env = "PENSTOCK_TABLE_MEMORY", value_name = "MiB")]
    #[arg(value_parser = value_parser!(u32).range(1..=4000))]
    table_memory: Option<u32>,
    #[arg(skip)]
    needs: Needs,
}

/// Twice, since a node's death replaces every table while the old ones are still in use.
fn room_for(needed: usize, bounds: RangeInclusive<u32>) -> u32 {
    u32::try_from(2 * needed).unwrap_or(u32::MAX).clamp(*bounds.start(), *bounds.end())
}

impl Limits {
    /// With room for these `needs`, wherever no flag says otherwise.
    pub fn meeting(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    pub(super) fn frontends(&self) -> u32 {
        self.max_frontends.unwrap_or(room_for(self.needs.frontends, FRONTENDS))
    }

    pub(super) fn backends(&self) -> u32 {
        self.max_backends.unwrap_or(room_for(self.needs.backends, BACKENDS))
    }

    /// In MiB.
    pub(super) fn table_memory(&self) -> u32 {
        self.table_memory
            .unwrap_or(room_for(self.needs.table_bytes.div_ceil(1 << 20), TABLE_MEMORY))
    }

    pub(super) fn lines(&self) -> u32 {
        self.table_memory() * ((1 << 20) / size_of::<Line>() as u32)
    }

    /// So many that few frontends want the same.
    pub(super) fn lanes(&self) -> u32 {
        room_for(4 * self.needs.frontends, LANES)
    }

    /// A flow has two records.
    pub(super) fn capacity(&self, kind: Kind) -> u32 {
        match kind {
            Kind::Flows => 2 * self.max_flows,
            Kind::HalfOpen => 2 * self.max_half_open,
            Kind::Detours => self.max_half_open,
            Kind::Choices | Kind::Affinities | Kind::WaysBack => self.max_clients,
        }
    }

    pub(super) fn flows(&self) -> Census {
        let half_open = self.max_half_open.into();
        Census { established: self.max_flows.into(), half_open, detours: half_open }
    }

    pub(super) fn map_sizes(&self) -> [(&'static str, u32); 12] {
        let (frontends, backends) = (self.frontends(), self.backends());
        [
            ("TALLIES", backends),
            ("BIASES", backends),
            ("VIPS", frontends),
            ("FRONTENDS", frontends),
            ("LANES", self.lanes()),
            ("FRONTEND_STATS", frontends),
            ("BACKENDS", backends),
            ("BACKEND_HOSTS", backends),
            ("MEMBERS", backends),
            ("BACKEND_STATS", backends),
            ("BUCKETS", self.lines()),
            ("SOURCES", MAX_SOURCE_RANGES),
        ]
    }
}
