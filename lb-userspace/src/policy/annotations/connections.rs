//! The keys that say how a flow reaches its backend, how long it may last, and how many there are.

use std::time::Duration;

use super::{Annotation, Draft, Handled, honoured, ignored, table::OS, values};
use crate::model::Protocol;

pub fn preserve_source(draft: &mut Draft, given: Annotation) -> Handled {
    let preserve = values::boolean(given.value)?;
    let whose = if preserve { "the client's address" } else { "a node's address as the source" };
    draft.preserve_source.set(given.key, preserve, format!("the backend sees {whose}"))
}

pub fn preserve_destination(draft: &mut Draft, given: Annotation) -> Handled {
    let preserve = values::boolean(given.value)?;
    let detail = if preserve {
        "a backend on its node's network gets packets with the VIP and port untouched"
    } else {
        "the backend gets packets at its own address and port"
    };
    draft.preserve_destination.set(given.key, preserve, detail)
}

pub fn aws_backend_protocol(_: &mut Draft, given: Annotation) -> Handled {
    let reads_http = [("tcp", false), ("ssl", false), ("https", false), ("http", true)];
    if values::one_of(given.value, &reads_http)? {
        ignored("no header is added; for that, set penstock.dev/protocol: HTTP")
    } else {
        honoured("bytes pass through untouched, as they do on AWS without a certificate")
    }
}

pub fn oci_idle_timeout(draft: &mut Draft, given: Annotation) -> Handled {
    idle(draft, given, values::counted_lifetime(given.value, "seconds", Duration::from_secs)?)
}

/// Octavia has a timer for each side. On an idle connection both run, and the shorter ends it.
pub fn octavia_idle_timeout(draft: &mut Draft, given: Annotation) -> Handled {
    let both = ["timeout-client-data", "timeout-member-data"].into_iter().filter_map(|name| {
        octavia_timeout(given.service.annotations.get(&format!("{OS}{name}"))?).ok()
    });
    idle(draft, given, both.fold(octavia_timeout(given.value)?, Duration::min))
}

pub fn idle(draft: &mut Draft, given: Annotation, time: Duration) -> Handled {
    if !given.has_port(Protocol::Tcp) && !given.has_port(Protocol::Sctp) {
        return ignored("the Service has no TCP or SCTP port");
    }
    let detail = format!("a connection that is idle for {} is reset", values::show(time));
    draft.idle.set(given.key, time, detail)
}

pub fn udp_idle_timeout(draft: &mut Draft, given: Annotation) -> Handled {
    let time = values::lifetime(given.value)?;
    if !given.has_port(Protocol::Udp) {
        return ignored("the Service has no UDP port");
    }
    let detail = format!("a UDP flow that is idle for {} is forgotten", values::show(time));
    draft.udp_idle.set(given.key, time, detail)
}

pub fn connect(draft: &mut Draft, given: Annotation, time: Duration) -> Handled {
    if !given.has_port(Protocol::Tcp) {
        return ignored("the Service has no TCP port");
    }
    let detail = format!("a backend has {} to answer a handshake", values::show(time));
    draft.connect.set(given.key, time, detail)
}

pub fn octavia_timeout(value: &str) -> Result<Duration, String> {
    values::counted_lifetime(value, "milliseconds", Duration::from_millis)
}

pub fn connection_limit(draft: &mut Draft, given: Annotation) -> Handled {
    let most = values::one_of(given.value, &[("-1", None), ("none", None)])
        .or_else(|_| values::number(given.value, 1..=u32::MAX, "connections").map(Some))
        .map_err(|problem| format!("{problem}, or -1 for no limit"))?;
    limit(draft, given, most)
}

/// Octavia accepts 0, and sets no limit of the listener's own for it.
pub fn octavia_connection_limit(draft: &mut Draft, given: Annotation) -> Handled {
    match given.value.trim().parse() {
        Ok(-1..=0) => limit(draft, given, None),
        _ => connection_limit(draft, given),
    }
}

fn limit(draft: &mut Draft, given: Annotation, most: Option<u32>) -> Handled {
    let Some(count) = most else {
        return draft.connection_limit.set(given.key, None, "connections are not limited");
    };
    let detail = format!("each frontend takes {count} connections at once, in the whole cluster");
    draft.connection_limit.set(given.key, most, detail)
}
