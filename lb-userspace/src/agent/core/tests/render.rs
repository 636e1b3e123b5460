//! Writes a node's desired state and status as the text that snapshots hold.

use crate::{
    api::status::Status,
    plan::{Backend, DesiredState, DesiredVip, FrontendPlan},
    policy::Effect,
};

pub fn node(desired: &DesiredState, status: &Status) -> String {
    let mut lines = Vec::new();
    for service in &status.services {
        let last_good =
            if service.serving_last_good { ", serving its last good version" } else { "" };
        lines.push(format!("Service {}: {:?}{last_good}", service.name, service.verdict));
        let findings = service.findings.iter().filter(|it| it.effect != Effect::Honoured);
        lines.extend(findings.map(|it| format!("  finding: {it}")));
        lines.extend(service.warnings.iter().map(|it| format!("  warning: {it}")));
        lines.extend(service.symptom.iter().map(|it| format!("  symptom: {}", it.reason)));
        for plan in desired.services.get(&service.name).iter().flat_map(|it| &it.frontends) {
            lines.push(format!("  {}", frontend(plan)));
            lines.extend(plan.targets().iter().map(|it| format!("    {}", backend(it))));
        }
    }
    lines.extend(desired.vips.iter().map(|(address, it)| format!("VIP {address}: {}", vip(it))));
    lines.extend(desired.nat.needs_snat.then(|| "nftables: SNAT".into()));
    let redirects = desired.nat.redirects.iter();
    lines.extend(redirects.map(|(from, to)| format!("nftables: DNAT {from} to {to}")));
    lines.extend(desired.nat.host_filters.keys().map(|it| format!("nftables: filter {it}")));
    lines.extend(status.problems.iter().map(|it| format!("problem: {it}")));
    lines.join("\n")
}

fn frontend(plan: &FrontendPlan) -> String {
    list([
        Some(plan.frontend.to_string()),
        flag(plan.filter.is_some(), "filtered"),
        flag(plan.excluded, "not from outside"),
        flag(plan.prefers_local, "local backends first"),
        flag(plan.keeps_destination, "no DNAT"),
        flag(plan.http.is_some(), "HTTP"),
        plan.stateful.as_ref().map(|it| format!("{} schedulers", it.schedulers.len())),
    ])
}

fn backend(backend: &Backend) -> String {
    let node = if backend.node.is_empty() { "no node" } else { &backend.node };
    list([
        Some(format!("{} on {node}: {:?}", backend.address, backend.state)),
        flag(!backend.is_in_rotation(), "out of rotation"),
        flag(backend.takes_hairpin_flows && !backend.takes_outside_flows, "only from inside"),
    ])
}

fn vip(vip: &DesiredVip) -> String {
    list([
        Some(format!("{:?}", vip.reach)),
        vip.owner.as_ref().map(|owner| format!("owned by {owner}")),
        flag(vip.announcement.is_some(), "announced"),
        flag(vip.route.is_some(), "host route"),
        vip.export.map(|route| format!("exported at metric {}", route.metric)),
        flag(vip.needs_address, "local address"),
        flag(vip.is_filtered, "filtered"),
        vip.relay.as_ref().map(|relay| format!("replies through {relay}")),
    ])
}

fn flag(is_set: bool, name: &str) -> Option<String> {
    is_set.then(|| name.into())
}

fn list<const N: usize>(parts: [Option<String>; N]) -> String {
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
