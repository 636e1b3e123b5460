//! Decides how often to move back ahead of another program on a tc hook. Two agents that
//! both insist would otherwise swap places for ever.

use std::time::{Duration, Instant};

const MOVES: u8 = 3;
/// After this long in front, earlier moves are forgotten: a CNI may jump ahead at each restart.
const FORGET_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct FirstPlace {
    moves: u8,
    last_behind: Option<Instant>,
    /// Who is first, if we have given way.
    pub winner: Option<String>,
}

impl FirstPlace {
    /// Notes that we are first.
    pub fn note_first(&mut self, now: Instant) {
        self.winner = None;
        if self.last_behind.is_some_and(|then| now >= then + FORGET_AFTER) {
            *self = Self::default();
        }
    }

    /// Notes that `other` is first, and returns whether to move ahead of it.
    pub fn note_behind(&mut self, other: &str, now: Instant) -> bool {
        self.last_behind = Some(now);
        if self.moves < MOVES {
            self.moves += 1;
        } else {
            self.winner = Some(other.into());
        }
        self.winner.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_lead_earns_new_moves() {
        let (mut order, start) = (FirstPlace::default(), Instant::now());
        for _ in 0..MOVES {
            assert!(order.note_behind("other", start));
            order.note_first(start);
        }
        assert!(!order.note_behind("other", start));
        assert!(!order.note_behind("other", start + FORGET_AFTER));
        assert_eq!(order.winner.as_deref(), Some("other"));

        order.note_first(start + FORGET_AFTER);
        assert_eq!(order.winner.as_deref(), None);
        assert!(!order.note_behind("other", start + FORGET_AFTER));

        order.note_first(start + 2 * FORGET_AFTER);
        assert!(order.note_behind("other", start + 2 * FORGET_AFTER));
    }
}
