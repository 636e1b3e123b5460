//! Finds why a Service that has its address serves nobody there.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Backend, Cluster, FrontendPlan, Reach, ServicePlan, State, backends};
use crate::{
    model::{Announce, Problem},
    policy::{Filter, Rules},
};

/// Scripts read these names in a Service's condition, in the status and in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    NoEligibleNode,
    NoEndpoints,
    BackendsFailing,
    NotOnSubnet,
    AddressInUse,
    TablesFull,
    ClosedToAll,
    AdminDown,
    NotForwarding,
    NoListener,
    Refused,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symptom {
    /// A [`Cause`], of this release or of a later one.
    pub reason: String,
    /// It says what to do.
    pub message: String,
}

impl Symptom {
    /// Begins the message of a new Service that is past a limit. One that was being served has the
    /// same reason, and goes on.
    pub const LEFT_OUT: &str = "it is not served";

    /// What a problem means to a Service that it keeps from serving.
    pub fn of(problem: &Problem) -> Self {
        let cause = match problem {
            Problem::MapGrowth { .. } | Problem::ServiceWrite { .. } => Cause::TablesFull,
            Problem::Nftables { .. } => Cause::ClosedToAll,
            _ => Cause::NoEligibleNode,
        };
        cause.because(problem.to_string())
    }

    /// Whether the agent has installed none of the Service.
    pub fn is_a_refusal(&self) -> bool {
        self.reason == Cause::Refused.name() || self.message.starts_with(Self::LEFT_OUT)
    }
}

impl Cause {
    pub const ALL: [Self; 11] = [
        Self::NoEligibleNode,
        Self::NoEndpoints,
        Self::BackendsFailing,
        Self::NotOnSubnet,
        Self::AddressInUse,
        Self::TablesFull,
        Self::ClosedToAll,
        Self::AdminDown,
        Self::NotForwarding,
        Self::NoListener,
        Self::Refused,
    ];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn because(self, message: impl Into<String>) -> Symptom {
        Symptom { reason: self.name(), message: message.into() }
    }
}

pub(super) const NO_NODE: &str = "no live node takes its traffic from outside; check its node \
    selector, and the label node.kubernetes.io/exclude-from-external-load-balancers";

const ADMIN_DOWN: &str = "its admin state is down, so it refuses connections; remove the annotation \
    penstock.dev/admin-state to serve again";

impl ServicePlan {
    /// The surest one. `deny_all_reason` says why its filters would allow nobody, and `conflict` names
    /// another host that claims an address.
    pub fn symptom<'a>(
        &self,
        rules: &Rules,
        cluster: &'a Cluster,
        deny_all_reason: Option<&str>,
        conflict: impl Fn(IpAddr) -> Option<String>,
        owner: impl Fn(IpAddr) -> Option<&'a str>,
    ) -> Option<Symptom> {
        let frontends = || self.frontends.iter().filter(|plan| plan.reach != Reach::StandIn);
        let in_use = |plan: &FrontendPlan| {
            let vip = plan.frontend.address;
            Some(Cause::AddressInUse.because(format!(
                "the host with the MAC address {} has {vip} too, and draws its traffic; give one of \
                 them another address",
                conflict(vip)?
            )))
        };
        // One port or family that is closed beside an open one is what filters are for.
        let is_closed = |plan: &FrontendPlan| plan.filter.as_ref().is_some_and(Filter::is_closed);
        let closed = || {
            let why = deny_all_reason.unwrap_or("its source ranges and security groups leave no client for any port; add a range or a rule");
            (frontends().next().is_some() && frontends().all(is_closed))
                .then(|| Cause::ClosedToAll.because(why))
        };
        let not_forwarded = |plan: &FrontendPlan| {
            plan.forwarding_symptom(cluster, owner(plan.frontend.address).unwrap_or(&cluster.this))
        };
        (frontends().find_map(in_use))
            .or_else(closed)
            .or_else(|| self.is_disabled.then(|| Cause::AdminDown.because(ADMIN_DOWN)))
            .or_else(|| self.has_no_node(cluster).then(|| Cause::NoEligibleNode.because(NO_NODE)))
            .or_else(|| frontends().find_map(FrontendPlan::backend_symptom))
            .or_else(|| frontends().find_map(FrontendPlan::listener_symptom))
            .or_else(|| frontends().find_map(not_forwarded))
            .or_else(|| frontends().find_map(|plan| plan.subnet_symptom(rules)))
    }
}

impl FrontendPlan {
    fn subnet_symptom(&self, rules: &Rules) -> Option<Symptom> {
        let vip = self.frontend.address;
        // Only a pool that says so is known to be routed.
        let mut pools = rules.pools_of(vip).filter(|_| self.reach == Reach::Routed);
        let pool = pools.next().filter(|pool| pool.announce == Announce::Auto)?;
        pools.all(|pool| pool.announce == Announce::Auto).then(|| {
            Cause::NotOnSubnet.because(format!(
                "no node has an interface on the subnet of {vip}, so none announces it; use an address \
                 of the nodes' network or, if a router sends it to them, set `announce: Routed` in \
                 pool {}",
                pool.name
            ))
        })
    }

    fn listener_symptom(&self) -> Option<Symptom> {
        let has_none = self.http.as_ref()?.listeners.iter().all(|it| !it.takes_outside_flows);
        has_none.then(|| {
            Cause::NoListener.because(format!(
                "no node that takes the traffic of {} listens for HTTP at an address of its family; \
                 see the problems in `penstock status` on those nodes",
                self.frontend
            ))
        })
    }

    /// Health checks pass all the same, since a node sends those itself. So does a listener its requests.
    /// A plain server's packets are forwarded by the node at which they enter.
    fn forwarding_symptom(&self, cluster: &Cluster, entry_node: &str) -> Option<Symptom> {
        let missing = |backend: &Backend| {
            let node = if backend.node.is_empty() { entry_node } else { &backend.node };
            let (node, view) = cluster.nodes.get_key_value(node).filter(|(_, it)| it.is_ready)?;
            Some((node, backends::missing_setting(backend, view)?))
        };
        let mut all = self.rotation().filter(|_| self.http.is_none()).map(missing);
        let (node, setting) = all.next()?.filter(|_| all.all(|it| it.is_some()))?;
        Some(Cause::NotForwarding.because(format!(
            "no packet reaches a backend of {}, since node {node} does not forward any; set {setting} \
             to 1 on every node",
            self.frontend
        )))
    }

    fn backend_symptom(&self) -> Option<Symptom> {
        let frontend = self.frontend;
        if self.backends.iter().all(|backend| backend.state >= State::NotReady) {
            return Some(Cause::NoEndpoints.because(format!(
                "{frontend} has no ready endpoint on a live node; check that the selector matches \
                 running pods, that they are ready, and that they have a port of this name"
            )));
        }
        if self.rotation().next().is_none() {
            return Some(Cause::NoEndpoints.because(format!(
                "no endpoint of {frontend} takes flows from outside; give one a weight above 0 or, \
                 under the Local policy, run one on a node that takes the Service's traffic"
            )));
        }
        let mut used = self.backends.iter().filter(|it| it.is_in_rotation());
        let Backend { address, error, .. } = used.next()?;
        let error = error.as_ref().filter(|_| used.all(|it| it.error.is_some()))?;
        Some(Cause::BackendsFailing.because(format!(
            "all backends of {frontend} fail their probes, {address} with \"{error}\"; check the health \
             check's settings, and that they listen on the EndpointSlice's ports[].port, which a \
             cluster takes from targetPort"
        )))
    }
}
