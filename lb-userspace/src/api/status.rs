//! The schema of the agent's state, as `status` and `drain` print it under `--output json`. Metrics
//! are made from it too.
//!
//! Scripts read this: a field may be added, but none renamed or removed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use crate::{
    cluster::Rotation,
    health::CheckCounts,
    model::{Frontend, Name},
    plan::{State, Symptom},
    policy::{Finding, IpMode, ServiceVerdict},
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
    /// How many flows each table can hold.
    pub flow_limits: FlowCounts,
    /// What the Services are charged, and the ceilings on that.
    pub slots: BTreeMap<String, Occupancy>,
    /// The kernel's maps as they are now.
    #[serde(default)]
    pub maps: Maps,
    /// Some flows are still in tables of another size or layout.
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

/// Entries in the kernel's maps. Those are larger than the Services' quotas, because a table is
/// replaced while the old one is still in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    pub frontends: u32,
    pub backends: u32,
    /// Of 64 bytes each, for bucket tables.
    pub lines: u32,
}

/// A number of flows for each table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowCounts {
    pub established: u64,
    pub half_open: u64,
    pub detours: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Occupancy {
    pub used: u32,
    pub limit: u32,
}

/// The HTTP proxy.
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

/// How an uplink's incoming packets reach us.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "mode", rename_all = "lowercase")]
pub enum Mode {
    /// tc is attached as well, for the few packets that XDP cannot finish.
    Native,
    Tc {
        reason: String,
    },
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
    /// The verdict on its latest version.
    pub verdict: ServiceVerdict,
    /// Its latest version is refused, and an earlier one serves.
    pub serving_last_good: bool,
    pub findings: Vec<Finding>,
    pub warnings: Vec<String>,
    /// Why it serves nobody, though it has an address.
    pub symptom: Option<Symptom>,
    pub ip_mode: IpMode,
    /// These nodes take none of its traffic from outside.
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
    /// Its backends have a health check.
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
    /// Its live flows in the whole cluster, where a stateful method counts them.
    pub connections: Option<u32>,
    /// How its last health check failed.
    pub error: Option<String>,
    /// Only its own node checks it.
    pub probes: Option<CheckCounts>,
    /// What this node translated for it.
    pub requests: Traffic,
    pub replies: Traffic,
    /// The requests that this node's listener gave it.
    pub http_requests: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

/// What `penstock drain --output json` prints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainProgress {
    pub node: String,
    pub draining: bool,
    /// Nothing is left, and nothing new arrives.
    pub drained: bool,
    /// The VIPs that it still owns, or advertises by a route.
    pub addresses: usize,
    /// Its backends that still get new flows, for want of others.
    pub backends: usize,
    pub flows: u64,
    /// Why a restart would undo the last request to drain, or to stop draining.
    pub obstacle: Option<String>,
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
    /// Each with its Service.
    pub fn frontends(&self) -> impl Iterator<Item = (&Service, &FrontendStatus)> + Clone {
        let services = self.services.iter();
        services.flat_map(|service| service.frontends.iter().map(move |it| (service, it)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Scripts, and the commands of 0.1.0, read every one of these fields.
    #[test]
    fn golden() {
        let mut status: Value =
            include_str!("../../tests/fixtures/status-0.1.0.json").parse().unwrap();
        let written = json!(from_value::<Status>(status.clone()).unwrap());
        let sizes = json!({"frontends": 0, "backends": 0, "lines": 0});
        status["maps"] = json!({"taken": sizes, "size": sizes});
        assert_eq!(written, status);

        let drain = json!({"node": "n1", "draining": true, "drained": false, "addresses": 1,
            "backends": 2, "flows": 3, "obstacle": null});
        assert_eq!(json!(from_value::<DrainProgress>(drain.clone()).unwrap()), drain);
    }
}
