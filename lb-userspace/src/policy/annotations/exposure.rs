//! The keys that say where a Service is, and who may reach it.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{Annotation, Draft, Handled, honoured, ignored, table::PENSTOCK, values};
use crate::{
    model::{parse_address, parse_range},
    policy::IpMode,
};

pub fn addresses(draft: &mut Draft, given: Annotation) -> Handled {
    let (ocids, addresses): (Vec<_>, Vec<_>) =
        values::list(given.value).partition(|item| item.starts_with("ocid1."));
    for address in &addresses {
        draft.requests.push((given.key.into(), parse_address(address)?));
    }
    let asked = format!("the Service asks for {}", addresses.join(", "));
    match (ocids.is_empty(), addresses.is_empty()) {
        (true, _) => honoured(asked),
        (false, true) => ignored("it names a cloud resource; write the address itself"),
        (false, false) => {
            honoured(format!("{asked}; a cloud resource is passed over: {}", ocids.join(", ")))
        }
    }
}

pub fn ip_mode(draft: &mut Draft, given: Annotation) -> Handled {
    let mode = values::one_of(given.value, &[("VIP", IpMode::Vip), ("proxy", IpMode::Proxy)])?;
    draft.ip_mode.set(given.key, mode, "pods and nodes reach the address in either mode")
}

pub fn internal(draft: &mut Draft, given: Annotation) -> Handled {
    // The range is how AWS's key was first written.
    let internal = given.value.trim() == "0.0.0.0/0" || values::boolean(given.value)?;
    set_internal(draft, given, internal)
}

/// The same, said with a word.
pub fn scheme(draft: &mut Draft, given: Annotation) -> Handled {
    let internal = ["internal", "private", "intranet"].map(|word| (word, true));
    let public = ["external", "public", "internet", "internet-facing"].map(|word| (word, false));
    set_internal(draft, given, values::one_of(given.value, &[&internal[..], &public].concat())?)
}

fn set_internal(draft: &mut Draft, given: Annotation, internal: bool) -> Handled {
    if internal {
        draft.internal.set(given.key, true, "the Service may have internal addresses only")
    } else if given.key.starts_with(PENSTOCK) {
        draft.internal.set(given.key, false, "the Service may have any address")
    } else {
        // One cloud's key does not lift another's limit.
        honoured("it does not ask for an internal address")
    }
}

pub fn source_ranges(draft: &mut Draft, given: Annotation) -> Handled {
    // A deny list in the field does not stand in for this allow list.
    if !given.service.source_ranges.is_empty() && draft.not_denied.is_none() {
        return ignored("spec.loadBalancerSourceRanges is set, and takes precedence");
    }
    own_source_ranges(draft, given)
}

pub fn own_source_ranges(draft: &mut Draft, given: Annotation) -> Handled {
    let ranges: BTreeSet<_> =
        values::list(given.value).map(parse_range).collect::<Result<_, _>>()?;
    if ranges.is_empty() {
        return Err(format!(
            "{given} names no range; list the clients' CIDRs, or remove the annotation to admit everyone"
        ));
    }
    let detail = if given.service.source_ranges.is_empty() {
        "only these clients may connect"
    } else if draft.not_denied.is_some() {
        "only clients that are in these and not in spec.loadBalancerSourceRanges may connect"
    } else {
        "only clients that are both in these and in spec.loadBalancerSourceRanges may connect"
    };
    draft.source_ranges.set(given.key, ranges, detail)
}

pub fn security_groups(draft: &mut Draft, given: Annotation) -> Handled {
    let names: Vec<_> = values::list(given.value).sorted().dedup().map(str::to_owned).collect();
    if names.is_empty() {
        // More likely a template that failed than a wish to be open.
        return Err(format!("{given} names no group; list some, or remove the annotation"));
    }
    draft.groups.set(given.key, names, "only clients that one of these groups admits may connect")
}
