//! Values that several flags take.

use std::time::Duration;

use crate::policy::Timeouts;

pub fn duration(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(10)..=Timeouts::LONGEST;
    let duration =
        humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or_else(|| "write a time from 10ms to 40days, such as 90s or 2h".into())
}
