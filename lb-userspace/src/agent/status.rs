//! The agent's state as `penstock status --output json` prints it. Metrics are made from it too.
//!
//! Scripts read this: a field may be added, but none renamed or removed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{reconcile::Agent, services::Entry};
use crate::{
    cluster::Rotation,
    dataplane::bpf::{Mode, Occupancy, Pins, Sizes, gc::FlowCounts},
    health::CheckCounts,
    model::{Frontend, Name},
    plan::{self, FrontendPlan, Reach, State, StatefulMethod, Symptom, Target, Usage},
    policy::{Cookie, Effect, Finding, IpMode, Policy, Verdict},
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    pub ready: bool,
    pub draining: bool,
    /// The fingerprints of the cluster key.
    pub key: Option<Rotation>,
    pub interfaces: Vec<Interface>,
    pub pod_devices: usize,
    pub peers: Vec<Peer>,
    pub services: Vec<Service>,
    pub flows: FlowCounts,
    /// How many each table can hold.
    pub flow_limits: FlowCounts,
    /// What the Services are charged, and the ceilings on that.
    pub slots: BTreeMap<String, Occupancy>,
    /// The kernel's maps as they are now.
    #[serde(default)]
    pub maps: Maps,
    /// Some are still in tables of another size or layout.
    pub moving_flows: bool,
    pub flow_events: BTreeMap<String, u64>,
    pub drops: BTreeMap<String, u64>,
    /// How long ago a cluster's objects were last known to be current; 0 while they are.
    pub stale_seconds: u64,
    /// The VIPs that have a route in the table for BGP.
    pub attracts: BTreeSet<IpAddr>,
    /// Where its programs and maps are.
    pub pin_dir: PathBuf,
    pub tunnel_port: u16,
    pub membership_port: u16,
    /// Once a Service has asked for an HTTP pool.
    pub http: Option<Listener>,
    /// What is wrong and belongs to no one Service, such as a file that cannot be read.
    pub problems: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Maps {
    pub taken: Sizes,
    pub size: Sizes,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listener {
    pub connections: u64,
    pub connection_limit: u64,
    /// The applications' cookies that this node remembers.
    pub sessions: u64,
    pub events: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HttpPool {
    /// By Octavia's name for it.
    pub persistence: Option<String>,
    /// The datapath steers to these, and they choose among the backends.
    pub listeners: Vec<Backend>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    #[serde(flatten)]
    pub mode: Mode,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub alive: bool,
    pub agent_alive: bool,
    /// It has had an agent.
    pub member: bool,
    pub draining: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Service {
    #[serde(flatten)]
    pub name: Name,
    /// Of its latest version.
    pub verdict: Verdict,
    /// Its latest version is refused, and an earlier one serves.
    pub serving_last_good: bool,
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
    /// Why it serves nobody, though it has an address.
    pub symptom: Option<Symptom>,
    pub ip_mode: IpMode,
    /// They take none of its traffic from outside.
    pub excluded_nodes: BTreeSet<String>,
    pub connection_limit: Option<u32>,
    pub description: Option<String>,
    pub tags: BTreeSet<String>,
    pub frontends: Vec<FrontendStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FrontendStatus {
    #[serde(flatten)]
    pub frontend: Frontend,
    /// The node that answers ARP or NDP for the address; none for a routed one.
    pub owner: Option<String>,
    /// It is at layer 2, and so should have an owner.
    pub announced: bool,
    /// Its backends are.
    pub probed: bool,
    /// The node whose own address it is.
    pub lender: Option<String>,
    /// What entered the balancer at this node.
    pub requests: Traffic,
    pub backends: Vec<Backend>,
    pub http: Option<HttpPool>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Backend {
    pub address: IpAddr,
    pub port: u16,
    /// Empty for a plain server.
    pub node: String,
    pub state: State,
    pub in_rotation: bool,
    /// Only for clients inside the cluster.
    pub inside_only: bool,
    pub weight: u16,
    pub backup: bool,
    /// Its live flows in the whole cluster, where a policy has them counted.
    pub connections: Option<u32>,
    /// How its last probe failed.
    pub error: Option<String>,
    /// Only its own node probes it.
    pub probes: Option<CheckCounts>,
    /// What this node translated for it.
    pub requests: Traffic,
    pub replies: Traffic,
    /// Those that this node's listener gave it.
    pub http_requests: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl From<lb_common::pinned::counters::Traffic> for Traffic {
    fn from(traffic: lb_common::pinned::counters::Traffic) -> Self {
        Self { packets: traffic.packets, bytes: traffic.bytes }
    }
}

impl Backend {
    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

impl FrontendStatus {
    /// The backends as the datapath has them.
    pub fn targets(&self) -> &[Backend] {
        self.http.as_ref().map_or(&self.backends, |http| &http.listeners)
    }
}

impl Status {
    pub fn pins(&self) -> Result<Pins> {
        let advice = "the agent must be ready, and in a cluster this must run in its pod";
        Pins::existing(&self.pin_dir)
            .with_context(|| format!("cannot find the pinned maps; {advice}"))
    }

    /// Each with its Service.
    pub fn frontends(&self) -> impl Iterator<Item = (&Service, &FrontendStatus)> + Clone {
        self.services
            .iter()
            .flat_map(|service| service.frontends.iter().map(move |it| (service, it)))
    }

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
            http: agent.pools.proxy().map(|proxy| {
                let figures = proxy.figures();
                Listener {
                    connections: figures.connections as u64,
                    connection_limit: figures.connection_limit as u64,
                    sessions: figures.sessions as u64,
                    events: figures.events,
                }
            }),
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
