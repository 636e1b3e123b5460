//! Reads annotations' values. Where the clouds differ, either's spelling is accepted.

use std::{ops::RangeInclusive, time::Duration};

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
        format!(
            "{value:?} is not valid; write a whole number of {unit} from {} to {}",
            range.start(),
            range.end()
        )
    })
}

pub fn milliseconds(value: &str, range: RangeInclusive<u32>) -> Result<Duration, String> {
    number(value, range, "milliseconds").map(|number| Duration::from_millis(number.into()))
}

pub fn seconds(value: &str, range: RangeInclusive<u32>) -> Result<Duration, String> {
    number(value, range, "seconds").map(|number| Duration::from_secs(number.into()))
}

pub fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim()));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{value:?} is not valid; write one of {}", names.join(", "))
    })
}

pub fn list(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').map(str::trim).filter(|item| !item.is_empty())
}
