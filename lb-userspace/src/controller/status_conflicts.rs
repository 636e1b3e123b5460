//! Notices that another controller undoes what we write in a Service's status, and backs off, as a
//! state machine that is handed the time.
//!
//! Agents go by the reservations, so the Service is served whoever has the last word.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;

const MIN_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
/// After this long, an overwrite starts a new conflict.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Default)]
pub struct StatusConflicts<T> {
    /// What we last wrote or found right, until it is overwritten.
    written: Option<T>,
    conflict: Option<Conflict>,
}

struct Conflict {
    /// The other field manager.
    manager: String,
    overwritten_at: Instant,
    retry_at: Instant,
    backoff: Backoff,
}

impl<T: Clone + PartialEq> StatusConflicts<T> {
    /// Returns until when to leave the `current` status as it is, if it is not yet time to write.
    pub fn observe(
        &mut self,
        current: &T,
        desired: &T,
        manager: Option<&str>,
        now: Instant,
    ) -> Option<Instant> {
        self.conflict.take_if(|conflict| now >= conflict.overwritten_at + CONFLICT_TIMEOUT);
        if current == desired {
            self.has_written(desired);
            return None;
        }
        if self.written.take().is_some_and(|written| written != *current) {
            // The first time, it may have been a person: we put it right at once.
            let delay = self.conflict.as_mut().map(|conflict| conflict.backoff.next_delay());
            let conflict = self.conflict.get_or_insert_with(|| Conflict {
                manager: "another controller".into(),
                overwritten_at: now,
                retry_at: now,
                backoff: Backoff::new(MIN_BACKOFF, MAX_BACKOFF),
            });
            (conflict.overwritten_at, conflict.retry_at) = (now, now + delay.unwrap_or_default());
            // The API server does not note who removed a field.
            if let Some(manager) = manager {
                conflict.manager = manager.into();
            }
        }
        self.conflict.as_ref().map(|conflict| conflict.retry_at).filter(|&until| now < until)
    }

    pub fn has_written(&mut self, written: &T) {
        self.written = Some(written.clone());
    }

    pub fn other_manager(&self) -> Option<&str> {
        self.conflict.as_ref().map(|conflict| conflict.manager.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_overwrite_doubles_the_delay_and_our_own_changes_are_none() {
        let (mut conflicts, mut now) = (StatusConflicts::default(), Instant::now());
        assert_eq!(conflicts.observe(&"inherited", &"ours", Some("metallb"), now), None);
        conflicts.has_written(&"ours");
        assert_eq!(conflicts.observe(&"ours", &"moved", None, now), None);
        assert_eq!(conflicts.other_manager(), None);

        let mut overwrite = |now: &mut Instant| {
            conflicts.has_written(&"moved");
            let until =
                conflicts.observe(&"theirs", &"moved", Some("metallb"), *now).unwrap_or(*now);
            assert_eq!(conflicts.other_manager(), Some("metallb"));
            assert_eq!(conflicts.observe(&"theirs", &"moved", Some("metallb"), until), None);
            (until - std::mem::replace(now, until)).as_secs()
        };
        assert_eq!(
            [(); 11].map(|()| overwrite(&mut now)),
            [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
        );
        now += CONFLICT_TIMEOUT;
        assert_eq!(overwrite(&mut now), 0);
    }
}
