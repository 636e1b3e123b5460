//! What a plan asks of the health checks, and what it is told back.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    model::{EndpointSlice, NodeName, Protocol, ServicePort},
    policy::{HealthCheckSpec, HealthChecks, Policy},
};

/// A backend, as it serves one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub protocol: Protocol,
    pub backend: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub spec: HealthCheckSpec,
    /// What its endpoint says.
    pub ready: bool,
}

impl HealthCheck {
    pub fn destination(&self, Target { backend, .. }: Target) -> SocketAddr {
        SocketAddr::new(backend.ip(), self.spec.port.unwrap_or(backend.port()))
    }
}

/// A Ready backend that failed its last health check, or has yet to pass enough to be trusted again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(flatten)]
    pub target: Target,
    /// It has failed often enough to leave the rotation.
    pub down: bool,
    pub error: String,
}

/// Finds which health check speaks for a backend, and what its node has said of that.
pub(super) struct HealthLookup<'a, 'r> {
    checks: &'a HealthChecks,
    /// The sockets that are checked, if any port is not.
    checked: BTreeMap<SocketAddr, Protocol>,
    reports: &'a dyn Fn(&str) -> &'r [Failure],
    by_node: BTreeMap<NodeName, BTreeMap<Target, &'r Failure>>,
}

impl<'a, 'r> HealthLookup<'a, 'r> {
    /// `reports` gives what a node has said of its backends of this Service.
    pub fn new(
        Policy { ports, health_checks: checks, .. }: &'a Policy,
        slices: &[Arc<EndpointSlice>],
        reports: &'a dyn Fn(&str) -> &'r [Failure],
    ) -> Self {
        let is_checked = |port: &ServicePort| checks.of(port.protocol).is_some();
        let (is_needed, mut checked) = (!ports.iter().all(is_checked), BTreeMap::new());
        for port in ports.iter().filter(|port| is_needed && is_checked(port)) {
            for slice in slices {
                let Some(target) = slice.target_port(port) else { continue };
                let sockets = slice.endpoints.iter().map(|it| SocketAddr::new(it.address, target));
                checked.extend(sockets.map(|socket| (socket, port.protocol)));
            }
        }
        Self { checks, checked, reports, by_node: BTreeMap::new() }
    }

    /// `None` if no health check judges the backend, and otherwise the failure that `node` reports.
    ///
    /// A backend with no health check of its own follows that of the same address and port number: a DNS
    /// server that is dead on TCP is dead on UDP.
    pub fn failure(&mut self, node: &str, mut target: Target) -> Option<Option<&'r Failure>> {
        if self.checks.of(target.protocol).is_none() {
            target.protocol = *self.checked.get(&target.backend)?;
        }
        let failures @ [_, ..] = (self.reports)(node) else { return Some(None) };
        let index = || failures.iter().map(|failure| (failure.target, failure)).collect();
        Some(self.by_node.entry(node.into()).or_insert_with(index).get(&target).copied())
    }
}
