//! Finds the security groups that a Service names.
//!
//! A group that is missing closes the Service rather than refusing it, so that the Service keeps
//! its address and opens as soon as the group is there.

use std::sync::Arc;

use itertools::Itertools;

use super::{Effect, Filters, Finding, Policy, Rules, limits, revise};
use crate::model::SecurityGroup;

/// Gives the policy the groups that the annotation `key` names, and reports what they close.
/// Returns why that is the whole Service, if it is.
pub fn apply(
    policy: &mut Policy,
    key: &str,
    names: &[String],
    rules: &Rules,
    findings: &mut Vec<Finding>,
) -> Option<String> {
    let found: Result<Vec<_>, _> = names.iter().map(|name| find(name, rules)).collect();
    policy.groups = Some(found.clone().unwrap_or_default());
    let refuses = found.is_ok() && !rules.is_lenient;
    let filters = match found.and_then(|_| within_limits(policy)) {
        Ok(filters) => filters,
        Err(problem) => {
            policy.groups = Some(Vec::new());
            let detail = format!("the Service is closed to everyone: {problem}");
            if refuses {
                revise(findings, Finding::new(key, Effect::Refused, detail));
            } else {
                revise(findings, Finding::new(key, Effect::Honoured, &detail));
                findings.push(Finding::new("spec.ports", Effect::Ignored, detail));
            }
            return Some(problem);
        }
    };

    let is_closed = |&frontend: &_| filters.get(frontend).is_some_and(|filter| filter.is_closed());
    let closed = policy.frontends().map(|(frontend, _)| frontend).filter(is_closed).join(", ");
    if !closed.is_empty() {
        let detail = format!(
            "the security groups and source ranges leave no client for {closed}; add a rule to open it"
        );
        findings.push(Finding::new("spec.ports", Effect::Ignored, detail));
    }
    None
}

fn within_limits(policy: &Policy) -> Result<Filters, String> {
    let ranges: usize = policy.groups.iter().flatten().map(|group| group.range_count()).sum();
    if ranges > limits::SOURCE_RANGES {
        let limit = limits::SOURCE_RANGES;
        return Err(format!(
            "its groups have {ranges} CIDRs, over the limit of {limit}; merge them"
        ));
    }
    Filters::of(policy, None).ok_or_else(|| {
        format!(
            "the ranges that its ports admit are over the limit of {}, though ports that admit the \
             same count once; merge them, or give more ports the same rules",
            limits::FILTER_RANGES
        )
    })
}

fn find(name: &str, rules: &Rules) -> Result<Arc<SecurityGroup>, String> {
    let mut matching = rules.groups.iter().filter(|group| group.has_name(name));
    match (matching.next(), matching.next()) {
        (Some(group), None) => Ok(group.clone()),
        (Some(first), Some(second)) => Err(format!(
            "{name} stands for both SecurityGroup {} and {}; remove it from the aliases of one",
            first.name, second.name
        )),
        (None, _) => Err(format!(
            "there is no SecurityGroup {name}; add one with that as its name or among its spec.aliases"
        )),
    }
}
