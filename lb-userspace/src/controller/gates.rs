//! Opens each pod's readiness gate once its node's agent reports it as a working backend of every
//! Service that selects it.
//!
//! A gate never closes again. From then on the health checks keep a sick backend out of the rotation, and
//! an agent's absence must not make its pods unready.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use itertools::Itertools;
use k8s_openapi::{
    api::core::v1 as api,
    apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString},
    jiff::Timestamp,
};
use kube::Client;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Options, View, concurrently, key::Keychain, observed::ObservedStatus, retry::Retry};
use crate::{
    api::{GatedPod, Readiness, peer::AgentEndpoint},
    model::{Name, Store},
    source::kubernetes::{Reflected, Reflector, Resource, Result},
};

pub const GATE_PREFIX: &str = "podreadiness.loadbalancer.oraclecloud.com/";
pub const LABEL: &str = "penstock.dev/gated";
/// How often an agent is asked while one of its pods waits.
const POLL: Duration = Duration::from_millis(250);

/// A pod whose gate is shut.
#[derive(Clone, PartialEq)]
pub struct Waiting {
    uid: String,
    labels: BTreeMap<String, String>,
    port_names: Vec<String>,
    node: String,
    addresses: Vec<IpAddr>,
    /// Only the gate keeps it from being ready.
    is_running: bool,
    /// Each gate, and what its condition says.
    gates: Vec<(String, Option<String>)>,
}

impl Reflected for Waiting {
    fn read(document: Value) -> Option<Self> {
        let api::Pod { metadata, spec, status } = serde_json::from_value(document).ok()?;
        let (spec, status) = (spec?, status.unwrap_or_default());
        let condition = |kind: &str| {
            status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
        };
        let is_true =
            |kind: &str| condition(kind).is_some_and(|condition| condition.status == "True");
        let gates: Vec<_> = (spec.readiness_gates.into_iter().flatten())
            .map(|gate| gate.condition_type)
            .filter(|gate| gate.starts_with(GATE_PREFIX) && !is_true(gate))
            .map(|gate| (gate.clone(), condition(&gate).and_then(|it| it.message.clone())))
            .collect();
        let containers =
            spec.containers.into_iter().chain(spec.init_containers.unwrap_or_default());
        let ports = containers.flat_map(|container| container.ports).flatten();
        let ips = status.pod_ips.iter().flatten();
        (!gates.is_empty() && metadata.deletion_timestamp.is_none()).then(|| Self {
            uid: metadata.uid.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            port_names: ports.filter_map(|port| port.name).collect(),
            node: spec.node_name.unwrap_or_default(),
            addresses: ips.filter_map(|it| it.ip.parse().ok()).collect(),
            is_running: is_true("ContainersReady"),
            gates,
        })
    }
}

impl Waiting {
    /// As the EndpointSlice controller has it: a pod without a named port is no backend of that.
    fn is_backend_of(&self, service: &ObservedStatus) -> bool {
        let has_port = |port: &api::ServicePort| match &port.target_port {
            Some(IntOrString::String(name)) => self.port_names.contains(name),
            _ => true,
        };
        let is_selected = |selector: &BTreeMap<String, String>| {
            !selector.is_empty()
                && selector.iter().all(|(label, value)| self.labels.get(label) == Some(value))
        };
        service.spec.selector.as_ref().is_some_and(is_selected)
            && service.spec.ports.iter().flatten().any(has_port)
    }

    /// Writes the agent's answer into its conditions, unless they have it already.
    pub async fn record(&self, name: &Name, readiness: &Readiness, pods: &Resource) -> Result<()> {
        let (status, reason) =
            if readiness.is_ok() { ("True", "Programmed") } else { ("False", "Waiting") };
        let message = readiness.as_ref().err();
        let outdated =
            self.gates.iter().filter(|(_, said)| message.is_none() || said.as_ref() != message);
        let now = Time(Timestamp::now());
        let conditions: Vec<_> = outdated
            .map(|(gate, _)| json!({"type": gate, "status": status, "reason": reason, "message": message, "lastTransitionTime": now}))
            .collect();
        if conditions.is_empty() {
            return Ok(());
        }
        pods.set_conditions(name, &self.uid, conditions.into()).await.map(drop)
    }
}

pub fn gated_pods(client: &Client) -> Resource {
    Resource::of::<api::Pod>(client).with_labels(LABEL)
}

pub async fn run(client: &Client, mut view: View, mut keys: Keychain, options: &Options) {
    let mut pods = Reflector::<Waiting>::start(gated_pods(client));
    let mut retry = Retry::default();
    view.services.listed().await;
    loop {
        let all = pods.all();
        let running =
            all.iter().map(|(name, it)| (name, &it.value)).filter(|(_, it)| it.is_running);
        let by_node = running.into_group_map_by(|&(_, pod)| &pod.node);

        let mut failures = Vec::from_iter(pods.check().err());
        if !by_node.is_empty() {
            let services = view.services.all().into_iter().map(|(name, it)| (name, it.value));
            let services = services.filter(|(_, it)| it.is_wanted(options.classes)).collect();
            let Store { nodes, .. } = view.cluster.read().0.values().collect();
            let mut endpoint =
                |node: &str| keys.endpoint(&nodes.get(node).cloned().unwrap_or_default());
            let nodes =
                by_node.iter().map(|(node, pods)| query_readiness(pods, &services, endpoint(node)));
            let answers: Vec<_> = join_all(nodes).await.into_iter().flatten().collect();
            let writes =
                answers.iter().map(|((name, pod), it)| pod.record(name, it, &pods.resource));
            failures.extend(concurrently(writes).await.into_iter().filter_map(Result::err));
            retry.by(Instant::now() + POLL);
        }
        retry.after(failures);
        retry.or(pods.changed()).await;
    }
}

type Pod<'a> = (&'a Name, &'a Waiting);

/// Asks one agent about all its `pods` at once.
async fn query_readiness<'a>(
    pods: &[Pod<'a>],
    services: &BTreeMap<Name, Arc<ObservedStatus>>,
    agent: Option<AgentEndpoint>,
) -> Vec<(Pod<'a>, Readiness)> {
    let (mut pod_indices, mut gated) = (Vec::new(), Vec::new());
    for (index, (name, pod)) in pods.iter().enumerate() {
        let neighbours = services
            .range(Name::new(&name.namespace, "")..)
            .take_while(|(other, _)| other.namespace == name.namespace);
        for (service, _) in neighbours.filter(|(_, service)| pod.is_backend_of(service)) {
            pod_indices.push(index);
            gated.push(GatedPod { service: service.clone(), addresses: pod.addresses.clone() });
        }
    }
    let cannot_ask = |error| format!("cannot ask its node's agent: {error:#}");
    let answer = match agent {
        _ if gated.is_empty() => Ok(Vec::new()),
        Some(agent) => agent.readiness(&gated).await.map_err(cannot_ask),
        None => Err("there is no cluster key yet, to ask its node's agent with".into()),
    };
    let replies = answer.unwrap_or_else(|problem| vec![Err(problem); gated.len()]);

    let mut results: Vec<_> = pods.iter().map(|&pod| (pod, Ok(()))).collect();
    for ((index, pod), answer) in pod_indices.into_iter().zip(&gated).zip(replies) {
        if let Err(problem) = answer {
            results[index].1 = Err(format!("Service {}: {problem}", pod.service));
        }
    }
    results
}
