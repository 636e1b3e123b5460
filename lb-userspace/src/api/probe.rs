//! The requests and results of connectivity probes and of arping.

use std::{collections::BTreeSet, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::model::Frontend;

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
