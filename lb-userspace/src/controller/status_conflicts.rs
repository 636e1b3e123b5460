//! Notices that another controller undoes what we write in a Service's status, and backs off, as a
//! state machine that is handed the time.
//!
//! Agents go by the reservations, so the Service is served whoever has the last word.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// After this long, a change is a new rival's.
const PEACE: Duration = Duration::from_secs(900);

#[derive(Default)]
pub struct StatusConflicts<T> {
    /// What we last wrote or found right, until it is undone.
    standing: Option<T>,
    fight: Option<Fight>,
}

struct Fight {
    rival: String,
    last_blow: Instant,
    /// The first time, it may have been a person: we put it right at once.
    pause: Duration,
}

impl<T: Clone + PartialEq> StatusConflicts<T> {
    /// Returns how long to leave what is `shown` as it is, if it is not yet time to write.
    pub fn observe(
        &mut self,
        shown: &T,
        wanted: &T,
        writer: Option<&str>,
        now: Instant,
    ) -> Option<Instant> {
        self.fight.take_if(|fight| now >= fight.last_blow + PEACE);
        if shown == wanted {
            self.has_written(wanted);
            return None;
        }
        if self.standing.take().is_some_and(|standing| standing != *shown) {
            let earlier = self.fight.take();
            let pause =
                earlier.as_ref().map(|fight| (2 * fight.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE));
            // The API server does not note who removed a field.
            let rival = writer.map(str::to_owned).or(earlier.map(|fight| fight.rival));
            let rival = rival.unwrap_or("another controller".into());
            self.fight = Some(Fight { rival, last_blow: now, pause: pause.unwrap_or_default() });
        }
        self.fight.as_ref().map(|fight| fight.last_blow + fight.pause).filter(|&until| now < until)
    }

    pub fn has_written(&mut self, written: &T) {
        self.standing = Some(written.clone());
    }

    pub fn rival(&self) -> Option<&str> {
        self.fight.as_ref().map(|fight| fight.rival.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_blow_doubles_the_pause_and_our_own_changes_are_none() {
        let (mut rivalry, mut now) = (StatusConflicts::default(), Instant::now());
        assert_eq!(rivalry.observe(&"inherited", &"ours", Some("metallb"), now), None);
        rivalry.has_written(&"ours");
        assert_eq!(rivalry.observe(&"ours", &"moved", None, now), None);
        assert_eq!(rivalry.rival(), None);

        let mut blow = |now: &mut Instant| {
            rivalry.has_written(&"moved");
            let until = rivalry.observe(&"theirs", &"moved", Some("metallb"), *now).unwrap_or(*now);
            assert_eq!(rivalry.rival(), Some("metallb"));
            assert_eq!(rivalry.observe(&"theirs", &"moved", Some("metallb"), until), None);
            (until - std::mem::replace(now, until)).as_secs()
        };
        assert_eq!([(); 11].map(|()| blow(&mut now)), [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        now += PEACE;
        assert_eq!(blow(&mut now), 0);
    }
}
