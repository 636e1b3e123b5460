//! Turns a Service, in any cloud's dialect, into one typed [`Policy`] and a list of findings.
//! Nothing after this interprets an annotation.

mod addresses;
mod annotations;
mod backend_pool;
mod clashes;
mod filter;
mod groups;
mod health_check;
pub mod limits;
mod request;
mod rules;
mod selector;
mod service;

use derive_more::Display;
use serde::{Deserialize, Serialize};

pub use self::{
    addresses::{closed_pool_problem, host_port_problem, no_pool_problem},
    backend_pool::BackendPool,
    clashes::{Candidate, Settlement, Version, settle_clashes},
    filter::{Filter, Filters},
    health_check::{Exchange, HealthCheckKind, HealthCheckSpec, HealthChecks, HttpCheck},
    request::{AddressRequest, PoolChoice},
    rules::Rules,
    selector::NodeSelector,
    service::{Balancing, Cookie, Http, IpMode, Policy, Timeouts},
};
use crate::model::{Grant, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Effect {
    Honoured,
    Ignored,
    Refused,
}

/// What became of one annotation or field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[display("{effect} {key}: {detail}")]
pub struct Finding {
    pub key: String,
    pub effect: Effect,
    pub detail: String,
}

impl Finding {
    pub fn new(key: impl Into<String>, effect: Effect, detail: impl Into<String>) -> Self {
        Self { key: key.into(), effect, detail: detail.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum ServiceVerdict {
    Served,
    Refused,
}

impl ServiceVerdict {
    pub fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        let refused = findings.into_iter().any(|finding| finding.effect == Effect::Refused);
        if refused { Self::Refused } else { Self::Served }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evaluation {
    /// `None` if any finding is a refusal.
    pub policy: Option<Policy>,
    /// In that case, as much of it as could be read. Its filters narrow the last good version.
    pub refused: Option<Box<Policy>>,
    /// Why its filters admit nobody, unless that is only because no rule matches.
    pub deny_all_reason: Option<String>,
    pub request: AddressRequest,
    pub findings: Vec<Finding>,
}

/// With no `grant`, as from files, the Service has the addresses that it asks for.
pub fn evaluate(service: &Service, grant: Option<&Grant>, rules: &Rules) -> Evaluation {
    let (draft, mut findings) = annotations::read(service);
    if rules.is_lenient {
        findings.retain(|finding| !was_ignored_by_release(&finding.key, service));
    }
    findings.extend(service.unknown_fields.iter().map(|field| unknown_field(field)));

    let mut policy = draft.policy(service, &mut findings);
    let count = policy.source_ranges.as_ref().and_then(|ranges| range_count(ranges.len()));
    let mut deny_all_reason =
        count.as_ref().map(|finding| format!("{}: {}", finding.key, finding.detail));
    findings.extend(count);
    let request = AddressRequest::of(service, &draft, rules, &mut findings);
    match grant {
        Some(grant) => addresses::granted(&mut policy, grant, rules, &mut findings),
        None => policy.addresses = addresses::asked(service, &request, rules, &mut findings),
    }
    if policy.addresses.iter().any(|&address| rules.is_node_address(address)) {
        // Under IPVS, kube-proxy would put the address on every node.
        policy.ip_mode = IpMode::Proxy;
        if let Some(finding) = draft.overrule_ip_mode("what a node's address needs") {
            revise(&mut findings, finding);
        }
    }
    if let Some((key, true)) = draft.internal.entry()
        && let Some(problem) = addresses::exposure(&policy.addresses, grant, rules)
    {
        revise(&mut findings, Finding::new(key, Effect::Refused, problem));
    }
    findings.extend(limits::own_port(&policy, rules));
    if let Some(excess) = limits::frontend_count(&policy).filter(|_| !rules.is_lenient) {
        findings.push(excess);
        // What follows takes time for each frontend.
        policy.ports.clear();
    }
    if let Some((key, names)) = draft.groups.entry() {
        deny_all_reason =
            deny_all_reason.or(groups::apply(&mut policy, key, names, rules, &mut findings));
    }
    let (policy, refused) = match ServiceVerdict::of(&findings) {
        ServiceVerdict::Served => (Some(policy), None),
        ServiceVerdict::Refused => (None, Some(policy.into())),
    };
    Evaluation { policy, refused, deny_all_reason, request, findings }
}

impl Evaluation {
    /// Whether the Service is to be internal, while an earlier version has a public address.
    pub fn is_exposed_by(&self, earlier: &Policy, grant: Option<&Grant>, rules: &Rules) -> bool {
        self.request.internal && addresses::exposure(&earlier.addresses, grant, rules).is_some()
    }
}

/// Whether release 0.1.0 may have served a Service in spite of an annotation that is refused now.
/// An upgrade must not stop a version that it has saved.
fn was_ignored_by_release(key: &str, service: &Service) -> bool {
    let prefix = key.split_once('/').map_or("", |(prefix, _)| prefix);
    let is_anothers = ["cilium", "kube-vip", "projectcalico"].iter().any(|it| prefix.contains(it));
    // Ignoring this one would admit the clients that it is to keep out.
    !key.ends_with(annotations::RANGES_POLICY)
        && service.annotations.get(key).is_some_and(|value| is_anothers || value.trim().is_empty())
}

fn range_count(count: usize) -> Option<Finding> {
    const FIELD: &str = "spec.loadBalancerSourceRanges";
    let closed = "the Service is closed to everyone: these ranges, with the annotations that go with them, \
        leave no client in common; widen or remove one of them";
    let excess =
        format!("has {count} ranges, over the limit of {}; merge them", limits::SOURCE_RANGES);
    match count {
        0 => Some(Finding::new(FIELD, Effect::Ignored, closed)),
        1..=limits::SOURCE_RANGES => None,
        _ => Some(Finding::new(FIELD, Effect::Refused, excess)),
    }
}

fn unknown_field(field: &str) -> Finding {
    // A typo must not open a Service that was meant to be closed.
    let lower = field.to_lowercase();
    let (effect, fix) = if lower.contains("source") || lower.contains("range") {
        (Effect::Refused, "write spec.loadBalancerSourceRanges")
    } else {
        (Effect::Ignored, "check its spelling")
    };
    Finding::new(field, effect, format!("a Service has no such field; {fix}"))
}

/// Replaces what was found of a key before the rest was known. A refusal stands.
fn revise(findings: &mut Vec<Finding>, new: Finding) {
    match findings.iter_mut().find(|old| old.key == new.key && old.effect != Effect::Refused) {
        Some(old) => *old = new,
        None => findings.push(new),
    }
}

#[cfg(test)]
mod tests;
