//! Per-CPU rate limits on the work that anyone on the network can cause.

use aya_ebpf::{macros::map, maps::PerCpuArray};

use super::{maps::value, now};

#[map(name = "BUDGETS")]
static WINDOWS: PerCpuArray<Window> = PerCpuArray::with_max_entries(5, 0);

/// A window lasts 2²⁶ ns, about a fifteenth of a second.
const WINDOW_BITS: u32 = 26;

#[repr(C)]
struct Window {
    number: u32,
    count: u32,
}

#[derive(Clone, Copy)]
pub enum RateLimit {
    /// A flow look-up's queries to the nodes that the flow most likely is on.
    LikelyQueries,
    /// Its queries to all the other nodes.
    ExhaustiveQueries,
    Punts,
    IcmpErrors,
    /// Reports of hosts outside the cluster that claim a VIP.
    AddressConflicts,
}

impl RateLimit {
    /// Counts one more, and returns whether that is within the limit.
    #[inline(always)]
    pub fn allows(self) -> bool {
        let limit = match self {
            Self::LikelyQueries | Self::ExhaustiveQueries | Self::Punts => 4096,
            Self::IcmpErrors | Self::AddressConflicts => 64,
        };
        let Some(window) = value(WINDOWS.get_ptr_mut(self as u32)) else { return false };
        let number = (now().0 >> WINDOW_BITS) as u32;
        if window.number != number {
            *window = Window { number, count: 0 };
        }
        window.count += 1;
        window.count <= limit
    }
}
