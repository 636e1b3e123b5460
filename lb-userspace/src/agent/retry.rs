//! Paces the passes that try again what has failed.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A failure that stands must not cost a whole pass every second.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// When the next is due, and how long after the last that is.
#[derive(Default)]
pub struct Retry(Option<(Instant, Duration)>);

impl Retry {
    pub fn is_due(&mut self, has_failures: bool, now: Instant) -> bool {
        let (next, is_due) = match self.0 {
            _ if !has_failures => (None, false),
            None => (Some((now + FIRST_PAUSE, FIRST_PAUSE)), false),
            Some((due, _)) if now < due => (self.0, false),
            Some((_, pause)) => {
                let pause = LONGEST_PAUSE.min(2 * pause);
                (Some((now + pause, pause)), true)
            }
        };
        self.0 = next;
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_that_stands_is_tried_ever_less_often_and_a_new_one_soon() {
        let (mut retry, start) = (Retry::default(), Instant::now());
        let is_due =
            |&second: &u64| retry.is_due(second != 50, start + Duration::from_secs(second));
        assert_eq!(Vec::from_iter((0..53).filter(is_due)), [1, 3, 7, 15, 31, 47, 52]);
    }
}
