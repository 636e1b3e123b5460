//! Plans an HTTP pool: the listeners that the datapath steers to, and what those go by.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use lb_common::{
    maps::Locality,
    net::{Family, mark::Nat},
    wire::hash::Method,
};
use serde::{Deserialize, Serialize};

use super::{Backend, Cluster, NodeView, ServicePlan, State, backends};
use crate::{
    model::{Endpoint, Name, NodeName},
    policy::{Balancing, Http, Policy, Timeouts},
};

const IDLE: Duration = Duration::from_secs(60);
const CONNECT: Duration = Duration::from_secs(5);
/// The datapath resets an idle connection this long after a listener would have given up on it.
const RESET_DELAY: Duration = Duration::from_secs(5);

/// What an agent says of its listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub port: u16,
    /// It changes as the agent restarts, and so forgets its sessions.
    pub run: u32,
    pub is_leaving: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpPlan {
    pub service: Name,
    pub settings: Arc<Http>,
    pub balancing: Balancing,
    pub affinity: Option<Duration>,
    pub idle: Duration,
    pub connect: Duration,
    /// The frontend's backends, as the datapath has it. Ordered by address.
    pub listeners: Vec<Backend>,
    pub servers: Vec<Server>,
}

/// A backend, as a listener has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub address: SocketAddr,
    /// The same on every port and, for a pod, in both families: so is a client's cookie.
    pub identity: String,
    /// Zero if it is out of the rotation.
    pub weight: u16,
    /// A cookie still leads to it.
    pub keeps_clients: bool,
    /// Its node is down.
    pub is_lost: bool,
}

impl NodeView {
    pub fn live_listener(&self) -> Option<Listener> {
        self.listener.filter(|_| self.alive && self.agent_alive && self.is_ready)
    }

    /// Its InternalIP or, lacking that, an address of an uplink.
    fn address_in(&self, family: Family) -> Option<IpAddr> {
        let is_fit = |&address: &IpAddr| {
            let is_link_local = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
            Family::of(address) == family && !is_link_local && self.is_connected_to(address)
        };
        let of_an_uplink = || self.network.addresses.iter().copied().find(is_fit);
        self.node.internal_address(family).or_else(of_an_uplink)
    }
}

impl ServicePlan {
    /// Each node's, if it has an address of the VIP's family.
    pub(super) fn listeners(&mut self, vip: IpAddr, cluster: &Cluster) -> Vec<Backend> {
        let listener = |(name, view): (&NodeName, &NodeView)| {
            let Listener { port, is_leaving, .. } = view.live_listener()?;
            let locality = if *name == cluster.this { Locality::HERE } else { Locality::PEER_HOST };
            Some(Backend {
                address: (view.address_in(Family::of(vip))?, port).into(),
                node: name.clone(),
                locality,
                nat: Nat::NONE,
                state: if is_leaving { State::Draining } else { State::Healthy },
                weight: 1,
                is_backup: false,
                is_drained: view.is_draining,
                takes_outside_flows: false,
                // A listener knows a client by its own node's entry for the flow.
                takes_hairpin_flows: locality == Locality::HERE && !self.is_disabled,
                serving: !self.is_disabled,
                error: None,
            })
        };
        let mut listeners = Vec::from_iter(cluster.nodes.iter().filter_map(listener));
        listeners.sort_by_key(|listener| listener.address);
        listeners.dedup_by_key(|listener| listener.address);
        if listeners.is_empty() {
            self.warnings.insert(format!("no node listens for HTTP at an address of the family of {vip}, so it refuses connections"));
        }
        let may = |it: &Backend| it.serving && !self.excluded_nodes.contains(&*it.node);
        backends::choose_rotation(&mut listeners, may, |it| it.takes_outside_flows = true);
        listeners
    }
}

impl HttpPlan {
    /// How many backends one request is offered to.
    pub const ATTEMPTS: u32 = 5;

    pub(super) fn new(
        service: &Name,
        (policy, settings): (&Policy, &Arc<Http>),
        listeners: Vec<Backend>,
        backends: &[Backend],
        endpoints: &BTreeMap<SocketAddr, &Endpoint>,
    ) -> Self {
        let mut seen = BTreeMap::new();
        let server = |backend @ &Backend { address, .. }: &Backend| {
            let name = endpoints.get(&address).and_then(|endpoint| endpoint.name.clone());
            let mut identity = name.unwrap_or_else(|| address.ip().to_string());
            if *seen.entry(identity.clone()).or_insert(address) != address {
                identity = address.to_string();
            }
            Server {
                address,
                identity,
                weight: if backend.takes_outside_flows { backend.weight } else { 0 },
                keeps_clients: backend.takes_outside_flows
                    || (backend.serving && !backend.is_drained),
                is_lost: backend.state == State::NodeDown,
            }
        };
        Self {
            service: service.clone(),
            settings: settings.clone(),
            balancing: policy.balancing,
            affinity: policy.affinity,
            idle: policy.timeouts.idle.unwrap_or(IDLE),
            connect: policy.timeouts.connect.unwrap_or(CONNECT),
            listeners,
            servers: backends.iter().map(server).collect(),
        }
    }

    /// Whether this node's listener should have its clients go elsewhere.
    pub fn sheds_clients(&self) -> bool {
        let mut own = self.listeners.iter().filter(|it| it.locality == Locality::HERE);
        own.any(|it| it.is_drained && !it.takes_outside_flows)
    }
}

/// What is left of a policy for the datapath, which only finds a connection its listener. Where the
/// method is stateful, a client meets the same one each time.
pub(super) fn toward_listeners(policy: &Policy) -> Policy {
    let is_stateful = policy.affinity.is_some() || !matches!(policy.balancing, Balancing::Hash(_));
    let mut left = policy.clone();
    left.balancing =
        Balancing::Hash(if is_stateful { Method::TWO_TUPLE } else { Method::FIVE_TUPLE });
    (left.affinity, left.local, left.timeouts.connect) = (None, false, None);
    let margin = policy.timeouts.connect.unwrap_or(CONNECT) * HttpPlan::ATTEMPTS + RESET_DELAY;
    left.timeouts.idle = policy.timeouts.idle.map(|idle| (idle + margin).min(Timeouts::LONGEST));
    left
}
