//! The keys that say which backends and nodes take flows, and what share.

use super::{Annotation, Draft, Handled, honoured, values};
use crate::policy::NodeSelector;

/// Octavia's limits.
const MAX_WEIGHT: u16 = 256;
const MAX_TEXT: usize = 255;

pub fn weights(draft: &mut Draft, given: Annotation) -> Handled {
    for item in values::list(given.value) {
        let weighted = item.split_once('=').and_then(|(members, weight)| {
            Some((members, weight.trim().parse().ok().filter(|&weight| weight <= MAX_WEIGHT)?))
        });
        let (members, weight) = weighted.ok_or_else(|| {
            format!("{item:?} is not valid; write PATTERN=WEIGHT, with a weight from 0 to {MAX_WEIGHT}, such as web-*=2")
        })?;
        draft.backend_pool.weights.push((members.trim().parse()?, weight));
    }
    honoured("a backend has the weight of the first pattern that matches it, or else 1")
}

pub fn backups(draft: &mut Draft, given: Annotation) -> Handled {
    draft.backend_pool.backups =
        values::list(given.value).map(str::parse).collect::<Result<_, _>>()?;
    honoured("these backends get new flows only while no other can")
}

pub fn admin_state(draft: &mut Draft, given: Annotation) -> Handled {
    let up = values::boolean(given.value)
        .or_else(|_| values::one_of(given.value, &[("up", true), ("down", false)]))?;
    draft.backend_pool.disabled = !up;
    honoured(if up { "backends get new flows" } else { "no backend gets a new flow" })
}

pub fn description(draft: &mut Draft, given: Annotation) -> Handled {
    draft.backend_pool.description = Some(text(given.value)?);
    honoured("it is shown in the status")
}

pub fn tags(draft: &mut Draft, given: Annotation) -> Handled {
    draft.backend_pool.tags = values::list(given.value).map(text).collect::<Result<_, _>>()?;
    honoured("they are shown in the status")
}

/// One line that is safe to print.
fn text(value: &str) -> Result<String, String> {
    let words = value.split(|c: char| c.is_whitespace() || c.is_control());
    let line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    match line.chars().count() {
        ..=MAX_TEXT => Ok(line),
        length => Err(format!("has a text of {length} characters; shorten it to {MAX_TEXT}")),
    }
}

pub fn node_selector(draft: &mut Draft, given: Annotation) -> Handled {
    select(draft, given, NodeSelector::kubernetes(given.value)?)
}

pub fn select(draft: &mut Draft, given: Annotation, nodes: NodeSelector) -> Handled {
    let detail = if nodes.selects_all() {
        "every node takes traffic from outside"
    } else {
        "only nodes with these labels take traffic from outside"
    };
    draft.nodes.set(given.key, nodes, detail)
}
