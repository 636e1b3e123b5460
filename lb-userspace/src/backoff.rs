//! Exponential back-off, for everything that is tried again. It reads no clock and never sleeps.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

#[derive(Debug)]
pub struct Backoff {
    schedule: ExponentialBuilder,
    delays: ExponentialBackoff,
    retry_at: Option<Instant>,
}

impl Backoff {
    /// The delays double from `min` to `max`, and then stay there.
    pub fn new(min: Duration, max: Duration) -> Self {
        let schedule = ExponentialBuilder::new().with_min_delay(min).with_max_delay(max);
        Self::of(schedule.without_max_times())
    }

    /// Each delay is cut by up to half, so that clients that failed together do not retry together.
    pub fn jittered(min: Duration, max: Duration) -> Self {
        // The crate's jitter adds up to a whole delay.
        Self::of(Self::new(min / 2, max / 2).schedule.with_jitter())
    }

    fn of(schedule: ExponentialBuilder) -> Self {
        Self { schedule, delays: schedule.build(), retry_at: None }
    }

    pub fn next_delay(&mut self) -> Duration {
        // Without a limit on their number, the delays never run out.
        self.delays.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        *self = Self::of(self.schedule);
    }

    /// Whether to retry now, for a caller that polls rather than sleeps.
    pub fn is_due(&mut self, has_failures: bool, now: Instant) -> bool {
        if !has_failures {
            self.reset();
            return false;
        }
        if self.retry_at.is_some_and(|retry_at| now < retry_at) {
            return false;
        }
        let delay = self.next_delay();
        self.retry_at.replace(now + delay).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_failure_is_retried_ever_less_often_and_a_new_one_soon() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(16));
        let start = Instant::now();
        let is_due =
            |&second: &u64| backoff.is_due(second != 50, start + Duration::from_secs(second));
        assert_eq!(Vec::from_iter((0..53).filter(is_due)), [1, 3, 7, 15, 31, 47, 52]);
    }

    #[test]
    fn jitter_cuts_a_delay_by_up_to_half() {
        let mut backoff = Backoff::jittered(Duration::from_millis(200), Duration::from_secs(5));
        let mut at_max = Vec::new();
        for whole in [200, 400, 800, 1600, 3200].into_iter().chain([5000; 100]) {
            let delay = backoff.next_delay().as_millis();
            assert!((whole / 2..=whole).contains(&delay), "{delay} ms of {whole}");
            at_max.extend((whole == 5000).then_some(delay));
        }
        assert!(at_max.iter().min() < Some(&3750) && at_max.iter().max() > Some(&3750));
    }
}
