//! Names the hop at which a connectivity probe was lost, by the nodes' flow entries.

use std::{collections::BTreeSet, net::SocketAddr};

use super::{PROBE, addresses::PORT_SECURITY, probe_plan::ProbePlan, unprobed};
use crate::{
    api::{ConnectivityProbe, FlowState, Hop, ProbeResult, Reply, Request},
    diag::doctor::{Check, Finding, Level, nodes::Nodes},
    model::Protocol,
};

pub const BACKEND: Check = Check("backend");
pub const WRONG_PORT: &str = "set the EndpointSlice's ports[].port, which a cluster takes from \
    targetPort, to the port that the backend listens on";

pub enum Diagnosis {
    Reached,
    Inconclusive,
    Found(Finding),
    /// It went to a router, and no further.
    Unrouted(Finding),
}

impl ProbePlan<'_> {
    pub fn diagnose(&self, nodes: &Nodes, result: ProbeResult) -> Vec<Diagnosis> {
        let (prober, frontend) = (self.prober, self.probe.frontend);
        let diagnose = |(client, reply)| match reply {
            Reply::Accepted => Diagnosis::Reached,
            _ => self.trace(nodes, client, reply),
        };
        match result {
            Ok(replies) => replies.into_iter().map(diagnose).collect(),
            Err(why) => vec![Diagnosis::Found(unprobed(frontend, &format!("on {prober}, {why}")))],
        }
    }

    /// A datagram need not be answered.
    fn is_expected(&self, reply: Reply) -> bool {
        reply == Reply::Unanswered && self.probe.frontend.protocol == Protocol::Udp
    }

    /// Looks for the node that has the flow entry of the packet from `client`.
    fn trace(&self, nodes: &Nodes, client: SocketAddr, reply: Reply) -> Diagnosis {
        let &ConnectivityProbe { frontend, ref backend_nodes, .. } = &self.probe;
        let mut others = BTreeSet::from_iter(self.status.targets().iter().map(|it| &*it.node));
        if others.remove("") {
            others.extend(&nodes.usable);
        }
        let likely = backend_nodes.iter().map(String::as_str).filter(|node| !node.is_empty());
        // A node that may have it, and cannot be asked.
        let mut unreachable = None;
        for node in likely.chain(others.into_iter().filter(|node| !backend_nodes.contains(*node))) {
            // Naming a backend has a node look among its own flow entries.
            let request = Request::Explain { client, frontend, steered: Some(frontend.socket()) };
            match nodes.usable.contains(&node).then(|| nodes.call(node, request)) {
                Some(Ok(Hop { node, backend: Some(backend), flow: Some(flow), .. })) => {
                    return self.arrived(&node, backend, flow, reply);
                }
                Some(Ok(_)) => {}
                _ if backend_nodes.contains(node) => unreachable = Some(node),
                _ => {}
            }
        }
        let prober = self.prober;
        match unreachable {
            None => self.lost(reply),
            Some(_) if self.is_expected(reply) => Diagnosis::Inconclusive,
            Some(node) => Diagnosis::Found(PROBE.failure(
                format!("{frontend} did not answer {prober}, and {node} cannot be asked why"),
                format!("run `penstock doctor` on {node}"),
            )),
        }
    }

    fn arrived(&self, node: &str, backend: SocketAddr, flow: FlowState, reply: Reply) -> Diagnosis {
        let (prober, frontend) = (self.prober, self.probe.frontend);
        let subject = format!("{frontend} reaches backend {backend} on {node}");
        Diagnosis::Found(match (reply, flow) {
            // A router or a scheduler node has sent it back to where it came from.
            _ if node == prober => return Diagnosis::Inconclusive,
            _ if self.is_expected(reply) => return Diagnosis::Reached,
            (Reply::Refused, _) => {
                BACKEND.failure(format!("{subject}, where nothing listens"), WRONG_PORT)
            }
            // A CNI may well carry what is for a node, and nothing else, by a tunnel of its own.
            (Reply::Untranslated, _) => BACKEND.warning(
                format!("{subject}, whose reply to {prober} keeps the backend's address"),
                format!(
                    "if clients' do too, name the device that they leave {node} by with --interface"
                ),
            ),
            (_, FlowState::Opening) => Finding {
                level: if self.may_deny_nodes(backend) { Level::Warning } else { Level::Failure },
                ..BACKEND.failure(
                    format!("{subject}, which does not answer {prober}"),
                    format!("check NetworkPolicy, the firewall and IP forwarding on {node}"),
                )
            },
            _ => PORT_SECURITY.failure(
                format!("{subject}, but its reply does not reach {prober}: anti-spoofing drops it"),
                format!(
                    "allow {} on the port of {node} too, or set `replies: EntryNode` in its pool",
                    frontend.address
                ),
            ),
        })
    }

    /// If a pod passes its own node's health checks, a policy may allow clients, and just not other
    /// nodes. A plain server sees a node in any case.
    fn may_deny_nodes(&self, backend: SocketAddr) -> bool {
        let known = self.status.targets().iter().find(|it| it.socket() == backend);
        self.status.probed && known.is_none_or(|it| !it.node.is_empty() && it.error.is_none())
    }

    /// No backend's node has seen it.
    fn lost(&self, reply: Reply) -> Diagnosis {
        let (prober, frontend) = (self.prober, self.probe.frontend);
        let vip = frontend.address;
        let fate = if reply == Reply::Refused { "is refused" } else { "is lost" };
        let subject = format!("a packet from {prober} to {frontend} {fate}");
        match self.entry {
            Some(entry) => Diagnosis::Found(Check("entry").failure(
                format!("{subject} at {entry}, or in its tunnel"),
                format!("run `penstock doctor` and `penstock capture --drops` on {entry}"),
            )),
            // Many a firewall sends nothing back to the network that it came from.
            None => Diagnosis::Unrouted(Check("route").warning(
                format!("{subject} by way of the default router"),
                format!("unless clients reach it, route {vip} to the nodes, statically or by BGP"),
            )),
        }
    }
}
