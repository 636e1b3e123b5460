//! What an agent finds out for a command or for the controller, wherever those run.
//!
//! Releases share these in JSON: a field or a kind may be added.

pub mod local;
pub mod peer;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use lb_common::net::IfIndex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use crate::diag::{
    arping::Answerers,
    explain::{Basis, Hop},
    probe::{ConnectivityProbe, Reply, Response, Via},
};
use crate::{
    dataplane::bpf::{Explainer, Pins},
    model::{Device, Frontend, Host, Name, Node},
    plan::{Links, Network},
};

/// So that no errand sends many packets, or has an answer too long for its message.
pub const MAX_VIPS: usize = 256;
pub const MAX_KNOCKS: usize = 16;
pub const MAX_HOMES: usize = 8;
pub const MAX_SYMPTOMS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    /// Answered with an [`Introduction`].
    Introduce,
    /// With up to [`MAX_SYMPTOMS`] Services that have one, in the order of their names.
    Symptoms { after: Name },
    /// With a [`Hop`]. `steered` is what the node before has named, if there is one.
    Explain { client: SocketAddr, frontend: Frontend, steered: Option<SocketAddr> },
    /// With the [`Answerers`] of each.
    Resolve(Vec<IpAddr>),
    /// With the [`Response`]s to each.
    Knock(Vec<ConnectivityProbe>),
}

/// An errand's answer, or why there is none.
pub type Report = Result<Value, String>;

#[derive(Default, Serialize, Deserialize)]
pub struct Introduction {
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

/// What it takes to run an errand, away from the agent's loop.
pub struct Kit {
    pub this: String,
    pub nodes: BTreeMap<String, Arc<Node>>,
    pub host: Arc<Host>,
    pub links: Links,
    pub pins: Pins,
}

impl Kit {
    /// It may block for a second.
    pub fn run(&self, errand: &Errand) -> Result<Value> {
        Ok(match errand {
            Errand::Introduce => json!(self.introduce()),
            Errand::Symptoms { .. } => bail!("only the agent's loop knows those"),
            &Errand::Explain { client, frontend, steered } => {
                json!(self.explain(&Explainer::open(&self.pins)?, client, frontend, steered)?)
            }
            Errand::Resolve(vips) => {
                ensure!(vips.len() <= MAX_VIPS, "that is more than {MAX_VIPS} addresses");
                json!(self.resolve(vips)?)
            }
            Errand::Knock(knocks) => {
                ensure!(knocks.len() <= MAX_KNOCKS, "that is more than {MAX_KNOCKS} frontends");
                json!(self.knock(knocks)?)
            }
        })
    }

    fn introduce(&self) -> Introduction {
        let macs = self.host.devices.values().filter_map(|device| device.mac);
        let Network { addresses, forwards, subnets, .. } = self.links.network(&self.host);
        Introduction {
            macs: macs.map(|mac| format!("{mac:?}")).collect(),
            subnets,
            addresses,
            forwards: Some(forwards),
            mtu: self.links.uplinks(&self.host).map(|device| device.mtu).min(),
        }
    }

    pub fn node_at(&self, address: IpAddr) -> Option<&String> {
        self.nodes.iter().find(|(_, node)| node.internal.contains(&address)).map(|(name, _)| name)
    }

    pub fn device(&self, index: IfIndex) -> Result<&Device> {
        self.host.devices.get(&index).context("the device has just gone")
    }
}

/// A device's address of the same family as `other`, on the same subnet if it has one there.
pub fn address_like(device: &Device, other: IpAddr) -> Option<IpAddr> {
    let is_near =
        |own: &IpAddr| device.subnets.iter().any(|it| it.contains(own) && it.contains(&other));
    let own = device.addresses.iter().copied().filter(|own| own.is_ipv4() == other.is_ipv4());
    own.min_by_key(|own| !is_near(own))
}
