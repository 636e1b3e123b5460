//! Decides how long to vie with another program for the first place on a hook. Two agents that
//! both insist would otherwise swap places for ever.

use std::time::{Duration, Instant};

const MOVES: u8 = 3;
/// After this long in front, earlier moves are forgotten: a CNI may jump ahead at each restart.
const PEACE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct FirstPlace {
    moves: u8,
    last_behind: Option<Instant>,
    winner: Option<String>,
}

impl FirstPlace {
    /// Notes that we are first.
    pub fn lead(&mut self, now: Instant) {
        self.winner = None;
        if self.last_behind.is_some_and(|then| now >= then + PEACE) {
            *self = Self::default();
        }
    }

    /// Notes that `rival` is first, and returns whether to move ahead of it.
    pub fn challenge(&mut self, rival: &str, now: Instant) -> bool {
        self.last_behind = Some(now);
        if self.moves < MOVES {
            self.moves += 1;
        } else {
            self.winner = Some(rival.into());
        }
        self.winner.is_none()
    }

    /// Who is first, if we have given way.
    pub fn winner(&self) -> Option<&str> {
        self.winner.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_lead_earns_new_moves() {
        let (mut contest, start) = (FirstPlace::default(), Instant::now());
        for _ in 0..MOVES {
            assert!(contest.challenge("rival", start));
            contest.lead(start);
        }
        assert!(!contest.challenge("rival", start));
        assert!(!contest.challenge("rival", start + PEACE));
        assert_eq!(contest.winner(), Some("rival"));

        contest.lead(start + PEACE);
        assert_eq!(contest.winner(), None);
        assert!(!contest.challenge("rival", start + PEACE));

        contest.lead(start + 2 * PEACE);
        assert!(contest.challenge("rival", start + 2 * PEACE));
    }
}
