//! The agent's RPC API: one request type, one response type, and two transports to one handler.
//!
//! Commands use the [`local`] transport, and other agents and the controller the [`peer`] one.
//! Releases share the JSON: a field or a kind of request may be added, and none renamed.

mod explain;
pub mod local;
pub mod peer;
pub mod status;

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::explain::{Basis, FlowState, Hop, Next};
use self::status::{DrainProgress, Status};
use crate::{
    model::{Frontend, Name},
    plan::Symptom,
};

/// These limits keep a request from sending many packets, and its response within one message.
pub const MAX_VIPS: usize = 256;
pub const MAX_PROBES: usize = 16;
pub const MAX_BACKEND_NODES: usize = 8;
pub const MAX_SYMPTOMS: usize = 256;

/// Whoever has the cluster key can send a request that has a JSON form, so those must change nothing.
/// The skipped ones have none: each is spelt by the one transport that carries it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    #[serde(skip)]
    Status,
    #[serde(skip)]
    Drain(DrainAction),
    #[serde(skip)]
    Readiness(Vec<GatedPod>),
    #[serde(rename = "introduce")]
    NodeInfo,
    /// For up to [`MAX_SYMPTOMS`] Services that have one, in the order of their names.
    Symptoms { after: Name },
    /// `steered` is the backend that the previous node has named, if there is one.
    Explain { client: SocketAddr, frontend: Frontend, steered: Option<SocketAddr> },
    #[serde(rename = "resolve")]
    Arping(Vec<IpAddr>),
    #[serde(rename = "knock")]
    Probe(Vec<ConnectivityProbe>),
}

/// Each answers the [`Request`] of the same name. The JSON has no tag, so a client reads the inner type.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Response {
    Status(Box<Status>),
    Drain(DrainProgress),
    Readiness(Vec<Readiness>),
    NodeInfo(NodeInfo),
    Symptoms(Vec<(Name, Symptom)>),
    Explain(Hop),
    Arping(Vec<Responders>),
    Probe(Vec<ProbeResult>),
    /// Another agent's response as it came, since a later release may have added to it.
    Forwarded(Value),
}

/// Serves the requests of both transports.
pub trait Handler: Clone + Send + Sync + 'static {
    /// Forwards the request if `node` names another one. The future is dropped if the caller gives up.
    fn handle(
        &self,
        node: Option<&str>,
        request: Request,
    ) -> impl Future<Output = Result<Response>> + Send;
}

/// How the result of a request with a JSON form travels.
type WireResult = Result<Value, String>;

fn to_wire(result: Result<Response>) -> WireResult {
    result.map(|response| json!(response)).map_err(|error| format!("{error:#}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainAction {
    Drain,
    Undrain,
    /// Changes nothing.
    Progress,
}

/// A pod whose readiness gate waits for it to be a backend of a Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GatedPod {
    pub service: Name,
    pub addresses: Vec<IpAddr>,
}

/// Why a [`GatedPod`] would not serve, if it would not.
pub type Readiness = Result<(), String>;

#[derive(Default, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Of all the node's devices.
    pub macs: Vec<String>,
    pub subnets: Vec<IpNet>,
    /// The least of its uplinks'.
    pub mtu: Option<u32>,
    /// The host's own.
    #[serde(default)]
    pub addresses: BTreeSet<IpAddr>,
    /// By family, whether IP forwarding is on.
    pub forwards: Option<[bool; 2]>,
}

/// The MAC addresses that have answered for an address, or `None` if the node is not on its network.
pub type Responders = Option<BTreeSet<String>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectivityProbe {
    pub frontend: Frontend,
    pub via: Via,
    /// The probe sends one packet that is steered to each of these.
    #[serde(rename = "homes")]
    pub backend_nodes: BTreeSet<String>,
}

/// Where the frames go first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    /// To the host with this MAC address, on the VIP's network.
    Neighbour(String),
    Node(String),
    /// By the default route.
    Router,
}

/// Each packet's source and its reply, or why none could be sent.
pub type ProbeResult = Result<Vec<(SocketAddr, Reply)>, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Accepted,
    Refused,
    /// It was answered from another address.
    Untranslated,
    #[serde(rename = "silence")]
    Unanswered,
}
