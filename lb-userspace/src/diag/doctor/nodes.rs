//! Checks the paths between this node and each other, and finds those that answer RPC requests.

use std::{collections::BTreeMap, net::IpAddr, path::Path, thread};

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::{Check, Finding, Level};
use crate::api::{
    NodeInfo, Request, local,
    status::{Peer, Status},
};

/// How many nodes are called at once. One that is down takes seconds.
const CONCURRENCY: usize = 32;

pub struct Nodes<'a> {
    pub state_dir: &'a Path,
    /// Those that forward and answer RPC requests, this one first.
    pub usable: Vec<&'a str>,
    /// By MAC address.
    pub names: BTreeMap<String, &'a str>,
    pub infos: BTreeMap<&'a str, NodeInfo>,
}

impl<'a> Nodes<'a> {
    pub fn discover(state_dir: &'a Path, status: &'a Status, findings: &mut Vec<Finding>) -> Self {
        let mut nodes =
            Self { state_dir, usable: Vec::new(), names: BTreeMap::new(), infos: BTreeMap::new() };
        let own = nodes.call(&status.node, Request::NodeInfo).unwrap_or_default();
        nodes.add(&status.node, own, true);
        let before = findings.len();
        for peers in status.peers.chunks(CONCURRENCY) {
            let responses: Vec<_> = thread::scope(|scope| {
                let call =
                    |peer: &'a Peer| scope.spawn(|| nodes.call(&peer.name, Request::NodeInfo));
                Vec::from_iter(peers.iter().map(call)).into_iter().map(|it| it.join()).collect()
            });
            for (peer, response) in peers.iter().zip(responses.into_iter().flatten()) {
                findings.extend(evaluate(status, peer, response.as_ref().err()));
                response.into_iter().for_each(|it| nodes.add(&peer.name, it, peer.alive));
            }
        }
        if findings.len() == before && !status.peers.is_empty() {
            let detail = format!("all {} answer on every port", status.peers.len());
            findings.push(Check("peers").ok(detail));
        }
        let problems = status.problems.iter();
        findings.extend(problems.map(|it| Check("agent").split_message(Level::Warning, it)));
        findings.extend(nodes.compare_mtus());
        nodes
    }

    fn add(&mut self, name: &'a str, info: NodeInfo, forwards: bool) {
        self.usable.extend(forwards.then_some(name));
        self.names.extend(info.macs.iter().map(|mac| (mac.clone(), name)));
        self.infos.insert(name, info);
    }

    pub fn on_the_subnet_of(&self, address: IpAddr) -> impl Iterator<Item = &'a str> {
        let is_on = move |it: &NodeInfo| it.subnets.iter().any(|net| net.contains(&address));
        self.usable.iter().copied().filter(move |node| self.infos.get(node).is_some_and(is_on))
    }

    /// A node goes by its own when it decides what fits in the tunnel.
    fn compare_mtus(&self) -> Option<Finding> {
        let mtus = || self.infos.iter().filter_map(|(node, it)| Some((it.mtu?, node)));
        let ((least, small), (most, large)) = (mtus().min()?, mtus().max()?);
        (least < most).then(|| {
            let detail =
                format!("{large} has {most}, but {small} only {least}, and may lose large packets");
            Check("mtu").warning(detail, "give the uplinks of all nodes the same MTU")
        })
    }

    pub fn call<T: DeserializeOwned>(&self, node: &str, request: Request) -> Result<T> {
        local::call(self.state_dir, Some(node), request)
    }
}

/// Heartbeats, gossip and RPC each take another port, so together they tell which is blocked.
fn evaluate(status: &Status, peer: &Peer, rpc_error: Option<&anyhow::Error>) -> Vec<Finding> {
    let (Status { node: this, tunnel_port, membership_port, .. }, name) = (status, &peer.name);
    let open = |port: &str| format!("let {port} pass between {this} and {name}, both ways");
    let (tunnel, gossip) =
        (format!("UDP port {tunnel_port}"), format!("UDP port {membership_port}"));
    let blocked = |check, what: &str, port: &str| {
        Check(check).failure(format!("node {name} runs an agent, but {what}"), open(port))
    };
    let mut findings = Vec::new();
    if peer.agent_alive || rpc_error.is_none() {
        if !peer.alive {
            findings.push(blocked("tunnel", "the tunnel does not reach it", &tunnel));
        }
        if !peer.agent_alive {
            findings.push(blocked("membership", "no gossip comes from it", &gossip));
        }
        findings.extend(rpc_error.map(|error| {
            let detail = format!("node {name} cannot be asked to help: {error:#}");
            Check("membership").warning(detail, open(&format!("TCP port {membership_port}")))
        }));
    } else if peer.alive {
        findings.push(Check("membership").failure(
            format!("node {name} forwards, but its agent does not answer"),
            format!("start its agent, or {}", open(&format!("UDP and TCP port {membership_port}"))),
        ));
    } else {
        let ports = open(&format!("{tunnel} and port {membership_port}"));
        let finding = Check("peers").failure(
            format!("nothing is heard of node {name}"),
            format!("start it and its agent with the same key, or {ports}"),
        );
        // Many a Node is not meant to have an agent.
        let level = if peer.member { Level::Failure } else { Level::Warning };
        findings.push(Finding { level, ..finding });
    }
    findings
}
