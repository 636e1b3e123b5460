//! Fills in what the status says of decisions. The counters are the dataplane's and the listener's.

use std::{collections::BTreeMap, time::SystemTime};

use itertools::{Itertools, izip};
use lb_common::maps::Locality;

use super::{Core, services::ServiceEntry};
use crate::{
    api::status::{
        Backend, DrainProgress, FrontendStatus, HttpPool, Occupancy, Peer, Service, Status, Traffic,
    },
    model::Name,
    plan::{self, FrontendPlan, Reach, StatefulMethod, Symptom, Target, Usage},
    policy::{Cookie, Effect, Finding, Policy, ServiceVerdict},
};

impl Core {
    pub fn status(&self, now: SystemTime) -> Status {
        let peers = self.desired.node.cluster.peers().map(|(name, peer)| Peer {
            name: name.to_string(),
            alive: peer.alive,
            agent_alive: peer.agent_alive,
            member: peer.is_member,
            draining: peer.is_draining,
        });
        // The clock may have been set back, and only current objects show 0.
        let seconds = |since| now.duration_since(since).unwrap_or_default().as_secs().max(1);
        Status {
            node: self.membership.name.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            ready: self.feedback.is_ready,
            draining: self.this.is_draining,
            key: self.membership.keys.rotation(),
            peers: peers.collect(),
            services: services(self),
            slots: slots(self.services.total, self.services.ceiling),
            stale_seconds: self.inputs.objects.stale_since.map_or(0, seconds),
            tunnel_port: self.membership.ports.tunnel,
            membership_port: self.membership.ports.membership,
            problems: self.problems().map(ToString::to_string).sorted().dedup().collect(),
            ..Status::default()
        }
    }

    /// The VIPs that this node owns, and its backends that get new flows.
    pub fn drain_progress(&self) -> DrainProgress {
        let plans = self.desired.services.values().flat_map(|plan| &plan.frontends);
        let own = plans.flat_map(|plan| &plan.backends).filter(|it| it.locality == Locality::HERE);
        DrainProgress {
            node: self.membership.name.to_string(),
            draining: self.this.is_draining,
            addresses: self.vips.election.owned().len(),
            backends: own.filter(|backend| backend.is_in_rotation()).count(),
            ..DrainProgress::default()
        }
    }
}

fn slots(used: Usage, limit: Usage) -> BTreeMap<String, Occupancy> {
    const PAGE: usize = 8192;

    let amounts = |Usage { frontends, backends, table_bytes, ranges }| {
        [frontends, backends, table_bytes.div_ceil(PAGE), ranges].map(|amount| amount as u32)
    };
    let names = ["frontends", "backends", "pages", "source_ranges"];
    let each = izip!(names, amounts(used), amounts(limit));
    each.map(|(name, used, limit)| (name.into(), Occupancy { used, limit })).collect()
}

/// With those that are invalid, and have no earlier version.
fn services(core: &Core) -> Vec<Service> {
    let (obstacles, conflicts, blank) =
        (core.obstacles(), core.address_conflicts(), ServiceEntry::default());
    let invalid = core.inputs.objects.invalid.keys();
    let known = core.services.entries.iter().map(|(name, entry)| (name, &**entry));
    let mut entries = BTreeMap::from_iter(invalid.map(|name| (name, &blank)));
    entries.extend(known);
    let describe = |(name, entry)| {
        service(core, name, entry, core.symptom((name, entry), &obstacles, &conflicts))
    };
    entries.into_iter().map(describe).collect()
}

fn service(core: &Core, name: &Name, entry: &ServiceEntry, symptom: Option<Symptom>) -> Service {
    let invalid = core.inputs.objects.invalid.get(name);
    let refusal = invalid.map(|it| Finding::new(&it.field, Effect::Refused, it.problem.clone()));
    let findings = Vec::from_iter(refusal.into_iter().chain(entry.findings().cloned()));
    let verdict = ServiceVerdict::of(&findings);
    let policy = entry.served.as_ref().map(|served| &*served.policy);
    let pool = policy.map(|policy| &policy.backend_pool);
    let delays = [
        entry.error.as_ref().map(ToString::to_string),
        entry.shortage.as_ref().filter(|_| !entry.is_left_out()).map(ToString::to_string),
        core.services.is_pending(name).then(|| "its latest change is not in the kernel yet".into()),
    ];
    Service {
        name: name.clone(),
        verdict,
        serving_last_good: verdict == ServiceVerdict::Refused
            && entry.served.is_some()
            && !entry.is_left_out(),
        findings,
        symptom,
        warnings: delays.into_iter().flatten().chain(entry.plan.warnings.clone()).collect(),
        ip_mode: policy.map(|policy| policy.ip_mode).unwrap_or_default(),
        excluded_nodes: entry.plan.excluded_nodes.iter().map(ToString::to_string).collect(),
        connection_limit: policy.and_then(|policy| policy.connection_limit),
        description: pool.and_then(|pool| pool.description.clone()),
        tags: pool.map(|pool| pool.tags.clone()).unwrap_or_default(),
        frontends: (entry.plan.frontends.iter().filter(|plan| plan.reach != Reach::StandIn))
            .map(|plan| frontend(core, name, policy, plan))
            .collect(),
    }
}

fn frontend(
    core: &Core,
    service: &Name,
    policy: Option<&Policy>,
    plan: &FrontendPlan,
) -> FrontendStatus {
    let frontend = plan.frontend;
    let counts = plan.stateful.as_ref().is_some_and(StatefulMethod::counts);
    let target = |backend| Target { protocol: frontend.protocol, backend };
    let backend = |backend: &plan::Backend| Backend {
        address: backend.address.ip(),
        port: backend.address.port(),
        node: backend.node.to_string(),
        state: backend.state,
        in_rotation: backend.is_in_rotation(),
        inside_only: backend.takes_hairpin_flows && !backend.takes_outside_flows,
        weight: backend.weight,
        backup: backend.is_backup,
        connections: counts.then(|| core.flows_of(plan, Some(backend))),
        error: backend.error.clone(),
        probes: core.health.counts(service, &target(backend.address)),
        requests: Traffic::default(),
        replies: Traffic::default(),
        http_requests: None,
    };
    let http = plan.http.as_ref().map(|http| HttpPool {
        persistence: match http.settings.cookie {
            Some(Cookie::Inserted { .. }) => Some("HTTP_COOKIE".into()),
            Some(Cookie::Learnt { .. }) => Some("APP_COOKIE".into()),
            None => http.affinity.map(|_| "SOURCE_IP".into()),
        },
        listeners: http.listeners.iter().map(backend).collect(),
    });
    let owner = core.desired.vips.get(&frontend.address).and_then(|vip| vip.owner.as_ref());
    let mut nodes =
        core.desired.node.cluster.nodes.iter().take_while(|_| plan.reach == Reach::Node);
    let lender = nodes.find(|(_, it)| it.node.addresses.contains(&frontend.address));
    FrontendStatus {
        frontend,
        owner: owner.map(ToString::to_string),
        probed: policy.is_some_and(|it| it.health_checks.of(frontend.protocol).is_some()),
        announced: plan.reach == Reach::Layer2,
        lender: lender.map(|(name, _)| name.to_string()),
        requests: Traffic::default(),
        backends: plan.backends.iter().map(backend).collect(),
        http,
    }
}
