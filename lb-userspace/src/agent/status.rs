//! Fills in the status schema from the agent's state.

use std::collections::BTreeMap;

use super::{reconcile::Agent, services::Entry};
use crate::{
    api::status::{
        Backend, FlowCounts, FrontendStatus, HttpPool, Interface, Maps, Occupancy, Peer, Service,
        Status,
    },
    model::Name,
    plan::{self, FrontendPlan, Reach, StatefulMethod, Symptom, Target, Usage},
    policy::{Cookie, Effect, Finding, Policy, Verdict},
    proxy::Proxy,
};

impl Status {
    /// Of an agent that does not have its objects yet.
    pub(super) fn waiting(node: &str, problems: Vec<String>) -> Self {
        Self {
            node: node.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            problems,
            ..Self::default()
        }
    }

    pub(super) fn of(agent: &Agent, flows: FlowCounts) -> Self {
        let Agent { state, datapath, .. } = agent;
        let uplinks = state.inputs.iter().flat_map(|inputs| state.links.uplinks(&inputs.host));
        let interfaces = uplinks.filter_map(|device| {
            Some(Interface {
                name: device.name.clone(),
                mode: datapath.hooks.mode(device.index)?.clone(),
            })
        });
        let peers = state.cluster.peers().map(|(name, peer)| Peer {
            name: name.clone(),
            alive: peer.alive,
            agent_alive: peer.agent_alive,
            member: peer.is_member,
            draining: peer.is_draining,
        });
        let stale_since = state.inputs.as_ref().and_then(|inputs| inputs.objects.stale_since);
        let unsaved = [&state.save_failure, &agent.membership.key_file.failure];
        let exports = state.inputs.iter().flat_map(|inputs| &inputs.host.ours.exports);
        Self {
            node: agent.membership.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            ready: state.ready,
            draining: state.draining_since.is_some(),
            key: agent.membership.key_file.rotation(),
            interfaces: interfaces.collect(),
            pod_devices: datapath.hooks.pods(),
            peers: peers.collect(),
            services: services(agent),
            flows,
            flow_limits: datapath.flow_limits,
            slots: slots(agent.services.total, agent.services.ceiling),
            maps: Maps { taken: datapath.frontends.taken(), size: datapath.frontends.sizes() },
            moving_flows: datapath.is_moving_flows(),
            flow_events: datapath.counters.events(),
            drops: datapath.counters.drops(),
            // The clock may have been set back, and only current objects show 0.
            stale_seconds: stale_since
                .map_or(0, |since| since.elapsed().unwrap_or_default().as_secs().max(1)),
            attracts: exports.map(|export| export.vip).collect(),
            pin_dir: datapath.pins.dir().into(),
            tunnel_port: agent.membership.ports.tunnel,
            membership_port: agent.membership.ports.membership,
            http: agent.pools.proxy().map(Proxy::status),
            problems: state.problems.iter().chain(unsaved.into_iter().flatten()).cloned().collect(),
        }
    }
}

fn slots(used: Usage, limit: Usage) -> BTreeMap<String, Occupancy> {
    const PAGE: usize = 8192;

    let amounts = |Usage { frontends, backends, table_bytes, ranges }| {
        [frontends, backends, table_bytes.div_ceil(PAGE), ranges].map(|amount| amount as u32)
    };
    let each = amounts(used)
        .into_iter()
        .zip(amounts(limit))
        .map(|(used, limit)| Occupancy { used, limit });
    ["frontends", "backends", "pages", "source_ranges"]
        .map(String::from)
        .into_iter()
        .zip(each)
        .collect()
}

/// With those that are invalid, and have no earlier version.
fn services(agent: &Agent) -> Vec<Service> {
    let (strangers, blank) = (agent.strangers(), Entry::default());
    let invalid = agent.state.inputs.iter().flat_map(|inputs| inputs.objects.invalid.keys());
    let known = agent.services.entries.iter().map(|(name, entry)| (name, &**entry));
    let mut entries = BTreeMap::from_iter(invalid.map(|name| (name, &blank)));
    entries.extend(known);
    let describe =
        |(name, entry)| service(agent, name, entry, agent.symptom((name, entry), &strangers));
    entries.into_iter().map(describe).collect()
}

fn service(agent: &Agent, name: &Name, entry: &Entry, symptom: Option<Symptom>) -> Service {
    let invalid = agent.state.inputs.as_ref().and_then(|inputs| inputs.objects.invalid.get(name));
    let refusal = invalid.map(|it| Finding::new(&it.field, Effect::Refused, it.problem.clone()));
    let findings = Vec::from_iter(refusal.into_iter().chain(entry.findings().cloned()));
    let verdict = Verdict::of(&findings);
    let policy = entry.served.as_ref().map(|served| &*served.policy);
    let pool = policy.map(|policy| &policy.pool);
    let delays = [
        entry.error.clone(),
        entry.shortage.as_ref().filter(|_| !entry.is_left_out()).map(ToString::to_string),
        agent
            .services
            .is_pending(name)
            .then(|| "its latest change is not in the kernel yet".into()),
    ];
    Service {
        name: name.clone(),
        verdict,
        serving_last_good: verdict == Verdict::Refused
            && entry.served.is_some()
            && !entry.is_left_out(),
        findings,
        symptom,
        warnings: delays.into_iter().flatten().chain(entry.plan.warnings.clone()).collect(),
        ip_mode: policy.map(|policy| policy.ip_mode).unwrap_or_default(),
        excluded_nodes: entry.plan.barred.clone(),
        connection_limit: policy.and_then(|policy| policy.connection_limit),
        description: pool.and_then(|pool| pool.description.clone()),
        tags: pool.map(|pool| pool.tags.clone()).unwrap_or_default(),
        frontends: (entry.plan.frontends.iter().filter(|plan| plan.reach != Reach::StandIn))
            .map(|plan| frontend(agent, name, policy, plan))
            .collect(),
    }
}

fn frontend(
    agent: &Agent,
    service: &Name,
    policy: Option<&Policy>,
    plan: &FrontendPlan,
) -> FrontendStatus {
    let (frontend, kernel) = (plan.frontend, &agent.datapath.frontends);
    let counts = plan.memory.as_ref().is_some_and(StatefulMethod::counts);
    let requests = agent.pools.proxy().map(|proxy| proxy.requests(frontend)).unwrap_or_default();
    let backend = |backend: &plan::Backend| {
        let http_requests = requests.get(&backend.address).copied();
        let traffic = kernel.backend_traffic(frontend, backend.address);
        Backend {
            address: backend.address.ip(),
            port: backend.address.port(),
            node: backend.node.to_string(),
            state: backend.state,
            in_rotation: backend.is_in_rotation(),
            inside_only: backend.open_inside && !backend.open_outside,
            weight: backend.weight,
            backup: backend.is_backup,
            connections: (counts && http_requests.is_none())
                .then(|| agent.live(plan, Some(backend))),
            error: backend.error.clone(),
            probes: agent
                .probes
                .tally(service, &Target { protocol: frontend.protocol, backend: backend.address }),
            requests: traffic.requests.into(),
            replies: traffic.replies.into(),
            http_requests,
        }
    };
    let http = plan.http.as_ref().map(|http| HttpPool {
        persistence: match http.settings.cookie {
            Some(Cookie::Inserted { .. }) => Some("HTTP_COOKIE".into()),
            Some(Cookie::Learnt { .. }) => Some("APP_COOKIE".into()),
            None => http.affinity.map(|_| "SOURCE_IP".into()),
        },
        listeners: http.listeners.iter().map(backend).collect(),
    });
    let mut nodes = agent.state.cluster.nodes.iter().take_while(|_| plan.reach == Reach::Node);
    FrontendStatus {
        frontend,
        owner: agent.state.owners.get(&frontend.address).cloned().flatten(),
        probed: policy.is_some_and(|it| it.probing.of(frontend.protocol).is_some()),
        announced: plan.reach == Reach::Layer2,
        lender: nodes
            .find(|(_, it)| it.node.addresses.contains(&frontend.address))
            .map(|it| it.0.clone()),
        requests: kernel.traffic(frontend).into(),
        backends: plan.backends.iter().map(backend).collect(),
        http,
    }
}
