//! How much of the machine's CPU time goes unused.

use std::{fs, time::Instant};

/// The kernel's counts of time on all CPUs, at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub taken: Instant,
    idle: u64,
    total: u64,
}

impl Sample {
    pub fn now() -> Self {
        let table = fs::read_to_string("/proc/stat").unwrap_or_default();
        // user, nice, system, idle, iowait, irq, softirq and steal.
        let columns = table.split_whitespace().skip(1).take(8);
        let ticks = Vec::from_iter(columns.map(|column| column.parse().unwrap_or(0)));
        let idle = ticks.iter().skip(3).take(2).sum();
        Self { taken: Instant::now(), idle, total: ticks.iter().sum() }
    }

    pub fn idle_percent_since(self, earlier: Self) -> u64 {
        let total = self.total.saturating_sub(earlier.total);
        (100 * self.idle.saturating_sub(earlier.idle)).checked_div(total).unwrap_or(0)
    }
}
