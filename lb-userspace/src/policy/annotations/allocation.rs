//! The keys that say which pool an address comes from, who shares it, and how it is shown.

use std::net::IpAddr;

use super::{Annotation, Draft, Handled, honoured, ignored, values};
use crate::{model::parse_address, policy::request::PoolSelector};

pub fn pool(draft: &mut Draft, given: Annotation) -> Handled {
    pick(draft, given, true)
}

pub fn network(draft: &mut Draft, given: Annotation) -> Handled {
    pick(draft, given, false)
}

fn pick(draft: &mut Draft, given: Annotation, is_required: bool) -> Handled {
    let names: Vec<_> = values::list(given.value).map(str::to_owned).collect();
    if names.is_empty() {
        return ignored("it names nothing");
    }
    draft.pool_selectors.push(PoolSelector { key: given.key.into(), names, is_required });
    honoured("it picks a pool")
}

pub fn sharing(draft: &mut Draft, given: Annotation) -> Handled {
    draft.sharing.insert(given.value.trim().into());
    honoured("Services of this namespace with the same value share an address")
}

/// Whatever its value, the Service can be served meanwhile. So none is refused, here or below.
pub fn keep(draft: &mut Draft, given: Annotation) -> Handled {
    let kept = "its address outlives it, as an AddressReservation";
    match values::boolean(given.value) {
        Ok(true) => draft.keep.set(given.key, true, kept),
        Ok(false) => draft.keep.set(given.key, false, "its address is released with it"),
        Err(problem) => ignored(problem),
    }
}

pub fn hostname(draft: &mut Draft, given: Annotation) -> Handled {
    let name = given.value.trim().trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    if name.len() > 253 || !name.split('.').all(is_label) || name.parse::<IpAddr>().is_ok() {
        return ignored(format!("{given} is not a DNS name; write one such as www.example.com"));
    }
    draft.hostname.set(given.key, name, "the status shows this name in place of the address")
}

pub fn previous_address(draft: &mut Draft, given: Annotation) -> Handled {
    draft.previous = parse_address(given.value).ok();
    honoured("the controller writes the Service's address here")
}

pub fn external_only(_: &mut Draft, _: Annotation) -> Handled {
    honoured("the status never lists a private address beside a public one")
}
