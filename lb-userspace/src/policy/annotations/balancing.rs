//! The keys that say how a new flow finds its backend.

use std::time::Duration;

use lb_common::wire::hash::Method;

use super::{Annotation, Draft, Handled, finding, honoured, table::OCI, values};
use crate::{
    model::Service,
    policy::{
        Balancing::{self, Hash, LeastConnections, RoundRobin},
        Finding,
    },
};

/// Kubernetes' default.
const AFFINITY: Duration = Duration::from_hours(3);

type Methods = [(&'static str, Balancing)];

pub const NLB_METHODS: &Methods = &[
    ("TWO_TUPLE", Hash(Method::TWO_TUPLE)),
    ("THREE_TUPLE", Hash(Method::THREE_TUPLE)),
    ("FIVE_TUPLE", Hash(Method::FIVE_TUPLE)),
];
pub const LB_METHODS: &Methods = &[
    ("ROUND_ROBIN", RoundRobin),
    ("LEAST_CONNECTIONS", LeastConnections),
    ("IP_HASH", Hash(Method::TWO_TUPLE)),
];
pub const OCTAVIA_METHODS: &Methods = &[
    ("ROUND_ROBIN", RoundRobin),
    ("LEAST_CONNECTIONS", LeastConnections),
    ("SOURCE_IP", Hash(Method::TWO_TUPLE)),
    ("SOURCE_IP_PORT", Hash(Method::FIVE_TUPLE)),
];
const OWN_METHODS: &Methods = &[
    ("round-robin", RoundRobin),
    ("least-connections", LeastConnections),
    ("five-tuple", Hash(Method::FIVE_TUPLE)),
    ("three-tuple", Hash(Method::THREE_TUPLE)),
    ("two-tuple", Hash(Method::TWO_TUPLE)),
];

pub fn is_oci_type(service: &Service, kind: &str) -> bool {
    let given = service.annotations.get(&format!("{OCI}load-balancer-type"));
    given.is_some_and(|given| given.trim().eq_ignore_ascii_case(kind))
}

pub fn oci_type(_: &mut Draft, given: Annotation) -> Handled {
    let types = [
        ("lb", "the keys of a load balancer take precedence, and the default is round robin"),
        ("nlb", "the keys of a network load balancer take precedence"),
    ];
    honoured(values::one_of(given.value, &types)?)
}

pub fn method(draft: &mut Draft, given: Annotation) -> Handled {
    let clouds = [LB_METHODS, OCTAVIA_METHODS].concat();
    let is_a_clouds = values::one_of(given.value, &clouds).is_ok();
    choose(draft, given, if is_a_clouds { &clouds } else { OWN_METHODS })
}

pub fn choose(draft: &mut Draft, given: Annotation, methods: &Methods) -> Handled {
    let balancing = values::one_of(given.value, methods)?;
    let detail = match balancing {
        RoundRobin => "backends take new flows in turn",
        LeastConnections => "a new flow goes to the backend that has the fewest",
        Hash(Method::TWO_TUPLE) => "flows are hashed by both addresses",
        Hash(Method::THREE_TUPLE) => "flows are hashed by both addresses and the protocol",
        Hash(_) => "flows are hashed by both addresses, the protocol and both ports",
    };
    draft.balancing.set(given.key, balancing, detail)
}

pub fn affinity(draft: &mut Draft, given: Annotation) -> Handled {
    let time = values::one_of(given.value, &[("none", None), ("source-ip", Some(AFFINITY))])
        .or_else(|_| values::lifetime(given.value).map(Some))
        .map_err(|problem| format!("{problem}, or source-ip, or none"))?;
    remember(draft, given.key, time)
}

/// In place of a cookie, and for as long as the Service says elsewhere, if it does.
pub fn by_source(draft: &mut Draft, given: Annotation) -> Handled {
    let _ = draft.cookie.try_set(given.key, None);
    remember(draft, given.key, draft.affinity.get().flatten().or(Some(AFFINITY)))
}

/// The field that says what the annotation does.
pub fn session_affinity(draft: &mut Draft, service: &Service) -> Option<Finding> {
    const FIELD: &str = "spec.sessionAffinity";
    let parse = |seconds: i32| values::seconds(&seconds.to_string(), 1..=86_400);
    let time = service.affinity_seconds.map_or(Ok(AFFINITY), parse);
    service.affinity.then(|| match time {
        Ok(time) => finding(FIELD, remember(draft, FIELD, Some(time))),
        Err(problem) => finding("spec.sessionAffinityConfig.clientIP.timeoutSeconds", Err(problem)),
    })
}

fn remember(draft: &mut Draft, key: &str, time: Option<Duration>) -> Handled {
    let detail = match time.map(values::show) {
        Some(time) => format!("a client keeps its backend until {time} after its last new flow"),
        None => "a client's backend is not remembered".into(),
    };
    draft.affinity.set(key, time, detail)
}
