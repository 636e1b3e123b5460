//! Diagnostics: `doctor`, which runs in the command's process, and what an agent does for that and
//! for `explain`.

mod arping;
pub mod doctor;
mod explain;
mod packet_socket;
mod probe;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use lb_common::net::IfIndex;

use crate::{
    api::{NodeInfo, status::Status},
    dataplane::bpf::Pins,
    model::{Device, Host, Node, NodeName},
    plan::{Links, Network},
};

/// A copy of what diagnostics need of the agent's state, so that they can run away from its loop.
pub struct Diagnostics {
    pub this: NodeName,
    pub nodes: BTreeMap<NodeName, Arc<Node>>,
    pub host: Arc<Host>,
    pub links: Links,
    pub pins: Pins,
}

impl Diagnostics {
    pub fn node_info(&self) -> NodeInfo {
        let macs = self.host.devices.values().filter_map(|device| device.mac);
        let Network { addresses, forwards, subnets, .. } = self.links.network(&self.host);
        NodeInfo {
            macs: macs.map(|mac| format!("{mac:?}")).collect(),
            subnets,
            addresses,
            forwards: Some(forwards),
            mtu: self.links.uplinks(&self.host).map(|device| device.mtu).min(),
        }
    }

    fn device(&self, index: IfIndex) -> Result<&Device> {
        self.host.devices.get(&index).context("the device has just gone")
    }
}

/// For a command that reads a running agent's maps itself.
pub fn pins(status: &Status) -> Result<Pins> {
    let advice = "the agent must be ready, and in a cluster this must run in its pod";
    Pins::existing(&status.pin_dir)
        .with_context(|| format!("cannot find the pinned maps; {advice}"))
}

/// A device's address of the same family as `target`, on the same subnet if it has one there.
fn source_address(device: &Device, target: IpAddr) -> Option<IpAddr> {
    let is_near =
        |own: &IpAddr| device.subnets.iter().any(|it| it.contains(own) && it.contains(&target));
    let own = device.addresses.iter().copied().filter(|own| own.is_ipv4() == target.is_ipv4());
    own.min_by_key(|own| !is_near(own))
}
