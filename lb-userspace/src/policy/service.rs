//! What a Service asks for, free of any cloud's dialect.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use lb_common::{
    net::{Family, proxy},
    wire::hash::Method,
};
use serde::{Deserialize, Serialize};

use super::{BackendPool, HealthChecks, NodeSelector, filter::lies_in};
use crate::model::{Frontend, SecurityGroup, ServicePort};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// One of each family, unless they are the nodes' own.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub balancing: Balancing,
    /// How long after its last new flow a client still returns to its backend.
    pub affinity: Option<Duration>,
    pub backend_pool: BackendPool,
    /// `None` admits everyone. Otherwise it closes a family that it does not mention.
    pub source_ranges: Option<BTreeSet<IpNet>>,
    /// If it names any, a client must also be admitted by one of these.
    pub groups: Option<Vec<Arc<SecurityGroup>>>,
    /// `externalTrafficPolicy: Local`.
    pub local: bool,
    pub nodes: NodeSelector,
    /// Unset, the source is kept for all but plain servers.
    pub preserve_source: Option<bool>,
    pub preserve_destination: bool,
    /// The PROXY protocol version, for its TCP ports.
    pub proxy: proxy::Version,
    /// Set if its TCP ports go through the HTTP proxy.
    pub http: Option<Arc<Http>>,
    pub timeouts: Timeouts,
    /// The limit for each frontend, in the whole cluster.
    pub connection_limit: Option<u32>,
    pub ip_mode: IpMode,
    pub health_checks: HealthChecks,
}

impl Policy {
    pub fn frontends(&self) -> impl Iterator<Item = (Frontend, &ServicePort)> {
        self.addresses.iter().flat_map(|&address| {
            self.ports.iter().map(move |port| {
                (Frontend { address, port: port.port, protocol: port.protocol }, port)
            })
        })
    }

    pub(super) fn is_filtered(&self) -> bool {
        self.source_ranges.is_some() || self.groups.is_some()
    }

    /// For each of its groups, the rules that cover a frontend.
    pub(super) fn rules_for(&self, frontend: Frontend) -> Vec<Vec<usize>> {
        let groups = self.groups.iter().flatten();
        groups.map(|group| group.rules_for(frontend.protocol, frontend.port).collect()).collect()
    }

    /// The clients that may use a frontend; `None` for everyone.
    pub fn admitted(&self, frontend: Frontend) -> Option<BTreeSet<IpNet>> {
        let in_family = |range: &IpNet| Family::of(range.addr()) == Family::of(frontend.address);
        let by_ranges = (self.source_ranges.as_ref())
            .map(|ranges| ranges.iter().copied().filter(in_family).collect());
        let by_groups = self.groups.as_ref().map(|groups| {
            let admitted =
                groups.iter().flat_map(|group| group.admitted(frontend.protocol, frontend.port));
            admitted.copied().filter(in_family).collect()
        });
        by_ranges.into_iter().chain(by_groups).reduce(|a, b| intersection(&a, &b))
    }
}

/// Two CIDRs overlap only if one lies within the other.
pub(super) fn intersection(a: &BTreeSet<IpNet>, b: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
    a.union(b).copied().filter(|&range| lies_in(a, range) && lies_in(b, range)).collect()
}

/// How a new flow finds its backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balancing {
    Hash(Method),
    RoundRobin,
    LeastConnections,
}

impl Default for Balancing {
    fn default() -> Self {
        Self::Hash(Method::FIVE_TUPLE)
    }
}

/// The settings of a Service that goes through the HTTP proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Http {
    pub cookie: Option<Cookie>,
}

/// The cookie by which a client keeps its backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cookie {
    /// Penstock sets it. Each of its attributes starts with a semicolon.
    Inserted { name: Option<String>, attributes: String },
    /// The application sets it.
    Learnt { name: String },
}

/// Those that are unset follow the agent's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    /// For TCP and SCTP.
    pub idle: Option<Duration>,
    pub udp_idle: Option<Duration>,
    /// How long a backend may leave a handshake unanswered.
    pub connect: Option<Duration>,
}

impl Timeouts {
    /// The datapath's milliseconds reach to 49 days.
    pub const LONGEST: Duration = Duration::from_hours(40 * 24);
}

/// What a Service's status tells kube-proxy about its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IpMode {
    #[default]
    #[serde(rename = "VIP")]
    Vip,
    Proxy,
}
