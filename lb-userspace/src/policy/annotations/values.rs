//! Reads annotations' values. Where the clouds differ, either's spelling is accepted.

use std::{ops::RangeInclusive, time::Duration};

use humantime::format_duration;
use itertools::Itertools;

use crate::policy::Timeouts;

/// The times that a flow or a client is remembered for.
const LIFETIMES: RangeInclusive<Duration> = Duration::from_millis(100)..=Timeouts::LONGEST;

/// Go's spellings, which include OpenStack's.
pub fn boolean(value: &str) -> Result<bool, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err(format!("{value:?} is not a boolean; write \"true\" or \"false\"")),
    }
}

pub fn number(value: &str, range: RangeInclusive<u32>, unit: &str) -> Result<u32, String> {
    value.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        let (min, max) = (range.start(), range.end());
        format!("{value:?} is not valid; write a whole number of {unit} from {min} to {max}")
    })
}

pub fn milliseconds(value: &str, range: RangeInclusive<u32>) -> Result<Duration, String> {
    number(value, range, "milliseconds").map(|number| Duration::from_millis(number.into()))
}

pub fn seconds(value: &str, range: RangeInclusive<u32>) -> Result<Duration, String> {
    number(value, range, "seconds").map(|number| Duration::from_secs(number.into()))
}

/// A time with its unit, such as `90s` or `1h 30m`.
pub fn time(value: &str, range: RangeInclusive<Duration>) -> Result<Duration, String> {
    let time = humantime::parse_duration(value.trim()).ok().filter(|time| range.contains(time));
    time.ok_or_else(|| invalid_time(value, &range))
}

/// As [`time`], but one that is too long is cut.
pub fn lifetime(value: &str) -> Result<Duration, String> {
    let time = time(value, *LIFETIMES.start()..=Duration::MAX);
    time.map(|time| time.min(*LIFETIMES.end())).map_err(|_| invalid_time(value, &LIFETIMES))
}

/// A cloud's count of `unit`s, where 0 means never. It is brought within [`LIFETIMES`].
pub fn counted_lifetime(
    value: &str,
    unit: &str,
    of: fn(u64) -> Duration,
) -> Result<Duration, String> {
    match value.trim().parse() {
        Ok(0) => Ok(*LIFETIMES.end()),
        Ok(count) => Ok(of(count).clamp(*LIFETIMES.start(), *LIFETIMES.end())),
        Err(_) => Err(format!(
            "{value:?} is not valid; write a whole number of {unit}, or 0 for the longest"
        )),
    }
}

fn invalid_time(value: &str, range: &RangeInclusive<Duration>) -> String {
    let (min, max) = (show(*range.start()), show(*range.end()));
    format!("{value:?} is not valid; write a time with its unit, such as 30s, from {min} to {max}")
}

/// `humantime` would count long times in months of 30.44 days.
pub fn show(time: Duration) -> String {
    const DAY: u64 = 24 * 60 * 60;
    let days = time.as_secs() / DAY;
    match (days, time - Duration::from_secs(days * DAY)) {
        (0, rest) => format_duration(rest).to_string(),
        (days, Duration::ZERO) => format!("{days}d"),
        (days, rest) => format!("{days}d {}", format_duration(rest)),
    }
}

/// In any case, and with `_` for `-`.
pub fn is(value: &str, word: &str) -> bool {
    let plain = |text: &str| text.trim().to_ascii_lowercase().replace('_', "-");
    plain(value) == plain(word)
}

pub fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let names = choices.iter().map(|&(name, _)| name).format(", ");
    let found = choices.iter().find(|(name, _)| is(value, name)).map(|&(_, choice)| choice);
    found.ok_or_else(|| format!("{value:?} is not valid; write one of {names}"))
}

pub fn is_blank(value: &str) -> bool {
    value.trim().is_empty()
}

pub fn list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|item| !item.is_empty())
}
