//! Reconciles a node's own count of live flows, which is prompt, with the backend nodes', which is true.
//!
//! The node that chooses sees flows begin and most of them end, but not other nodes' choices, nor a
//! backend's reset. The backend nodes count everything, at some moment a little while ago. So the estimate
//! follows the node's own count, and is moved only when no such moment could explain the gap.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::model::Frontend;

/// The flows that one node holds, by backend.
pub type Loads = BTreeMap<Frontend, BTreeMap<SocketAddr, u32>>;

#[derive(Debug)]
pub struct Estimate {
    /// The node's own count as it was lately, oldest first.
    samples: VecDeque<(Instant, u32)>,
    bias: u32,
}

impl Estimate {
    /// For a count that starts at zero.
    pub fn new(now: Instant) -> Self {
        Self { samples: [(now, 0)].into(), bias: 0 }
    }

    /// Takes the node's `own` count, which wraps round, and the backend nodes' of at most `lag` ago.
    /// Returns what to add to the former.
    pub fn update(&mut self, now: Instant, own: u32, reported: u32, lag: Duration) -> u32 {
        self.samples.push_back((now, own));
        while self.samples.get(1).is_some_and(|&(taken, _)| taken + lag <= now) {
            self.samples.pop_front();
        }
        let signed = |count: u32| i64::from(count.cast_signed());
        let since = self.samples.iter().map(|&(_, then)| signed(own.wrapping_sub(then)));
        let (least, most) =
            since.fold((0, 0), |(least, most), change| (change.min(least), change.max(most)));
        let reported = i64::from(reported);
        let estimate = signed(own.wrapping_add(self.bias)).clamp(reported + least, reported + most);
        self.bias = (estimate as u32).wrapping_sub(own);
        self.bias
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after each tick, given both counts. Reports may be two ticks old.
    fn estimates<const N: usize>(ticks: [(i32, u32); N]) -> [u32; N] {
        let (mut now, tick) = (Instant::now(), Duration::from_secs(1));
        let mut estimate = Estimate::new(now);
        ticks.map(|(own, reported)| {
            now += tick;
            let own = own.cast_unsigned();
            own.wrapping_add(estimate.update(now, own, reported, 2 * tick))
        })
    }

    #[test]
    fn a_late_report_does_not_disturb_an_exact_count() {
        assert_eq!(estimates([(5, 0), (9, 0), (9, 5), (2, 9), (2, 9), (2, 2)]), [5, 9, 9, 2, 2, 2]);
    }

    #[test]
    fn what_the_node_cannot_see_is_taken_from_the_reports() {
        // Other nodes' choices; then flows that their backend reset; then an earlier agent's end.
        assert_eq!(estimates([(0, 7), (1, 7)]), [7, 8]);
        assert_eq!(estimates([(3, 0), (3, 0), (3, 0)]), [3, 3, 0]);
        assert_eq!(estimates([(0, 4), (-4, 4), (-4, 0)]), [4, 0, 0]);
    }
}
