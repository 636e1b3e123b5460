//! An AddressPool.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Invalid, Name, Node, at, manifest::typed, parse_address, parse_each, parse_ports, parse_range,
    present,
};

/// Penstock's own, which no list of a pool's frees.
const OWN_PORTS: RangeInclusive<u16> = 7680..=7684;
/// What a node itself needs: SSH, DHCP, BGP, etcd, overlays, the API server, the kubelet and its
/// companions, and from 30000 on the node ports and the ports that its own connections start from.
const HOSTS_PORTS: [RangeInclusive<u16>; 11] = [
    22..=22,
    68..=68,
    179..=179,
    546..=546,
    2379..=2381,
    4789..=4789,
    6081..=6081,
    6443..=6443,
    8472..=8472,
    10248..=10260,
    30000..=u16::MAX,
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressPool {
    pub name: String,
    pub internal: bool,
    /// It serves Services that do not ask for it.
    pub automatic: bool,
    pub announce: Announce,
    pub replies: Replies,
    /// Empty if it lends the nodes' addresses.
    pub ranges: Vec<RangeInclusive<IpAddr>>,
    /// Those addresses of a whole subnet that no host has.
    pub edges: Vec<IpAddr>,
    node_addresses: Option<NodeAddresses>,
    reserved_ports: Vec<RangeInclusive<u16>>,
    /// `None` for all.
    namespaces: Option<Vec<String>>,
    aliases: Vec<String>,
}

/// How the network learns where a VIP is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Announce {
    /// By ARP or NDP if it lies on the nodes' subnet, and otherwise it is taken as routed to them.
    #[default]
    Auto,
    Layer2,
    Routed,
}

/// Which nodes put a VIP's packets on the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Replies {
    /// Each flow's home.
    #[default]
    Direct,
    /// Only those that clients' packets come to.
    EntryNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum NodeAddresses {
    #[serde(rename = "InternalIP")]
    Internal,
    #[serde(rename = "ExternalIP")]
    External,
}

#[derive(Deserialize)]
struct Document {
    spec: Spec,
}

/// A field that this release does not know might limit who gets an address.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Spec {
    addresses: Option<Vec<String>>,
    node_addresses: Option<NodeAddresses>,
    #[serde(default, deserialize_with = "present")]
    reserved_ports: Option<Vec<Value>>,
    internal: Option<bool>,
    automatic: Option<bool>,
    #[serde(default, deserialize_with = "present")]
    namespaces: Option<Vec<String>>,
    aliases: Option<Vec<String>>,
    announce: Option<Announce>,
    replies: Option<Replies>,
}

impl AddressPool {
    pub(super) fn read(name: &Name, document: &Value) -> Result<Self, Invalid> {
        let Document { spec } = typed(document)?;
        let addresses = spec.addresses.unwrap_or_default();
        if addresses.is_empty() == spec.node_addresses.is_none() {
            let problem = if addresses.is_empty() {
                "is empty; list CIDRs or `first-last` ranges"
            } else {
                "is set as well as nodeAddresses; make two pools"
            };
            return Err(Invalid::new("spec.addresses", problem));
        }
        if spec.namespaces.as_ref().is_some_and(Vec::is_empty) {
            let problem = "is empty; list some, or leave it out to mean all";
            return Err(Invalid::new("spec.namespaces", problem));
        }
        let reserved_ports = match spec.reserved_ports {
            None => HOSTS_PORTS.into(),
            Some(list) => {
                parse_each("spec.reservedPorts", &list, |ports| parse_ports(ports).map_err(at("")))?
            }
        };
        Ok(Self {
            name: name.name.to_string(),
            internal: spec.internal.unwrap_or(false),
            automatic: spec.automatic.unwrap_or(true),
            announce: spec.announce.unwrap_or_default(),
            replies: spec.replies.unwrap_or_default(),
            ranges: parse_each("spec.addresses", &addresses, |text| parse(text).map_err(at("")))?,
            edges: addresses.iter().flat_map(|text| parse_range(text)).flat_map(edges).collect(),
            node_addresses: spec.node_addresses,
            reserved_ports,
            namespaces: spec.namespaces,
            aliases: spec.aliases.iter().flatten().map(|alias| alias.trim().into()).collect(),
        })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.namespaces.as_ref().is_none_or(|list| list.iter().any(|open| open == namespace))
    }

    pub fn is_of_nodes(&self) -> bool {
        self.node_addresses.is_some()
    }

    /// Those of a node's addresses that it makes VIPs of.
    pub fn lends<'a>(&self, node: &'a Node) -> &'a [IpAddr] {
        match self.node_addresses {
            Some(NodeAddresses::Internal) => &node.internal,
            Some(NodeAddresses::External) => &node.external,
            None => &[],
        }
    }

    /// Whether it is one of Penstock's default ports.
    pub fn is_own_port(port: u16) -> bool {
        OWN_PORTS.contains(&port)
    }

    /// Whether a port of the nodes' addresses is the hosts' own.
    pub fn reserves(&self, port: u16) -> bool {
        self.is_of_nodes()
            && self.reserved_ports.iter().chain([&OWN_PORTS]).any(|ports| ports.contains(&port))
    }
}

fn parse(text: &str) -> Result<RangeInclusive<IpAddr>, String> {
    let Some((first, last)) = text.split_once('-') else {
        return parse_range(text).map(|range| range.network()..=range.broadcast());
    };
    let (first, last) = (parse_address(first)?, parse_address(last)?);
    if first.is_ipv4() != last.is_ipv4() || first > last {
        return Err(format!(
            "{text:?} is not a range; write two addresses of one family, the lower first"
        ));
    }
    Ok(first..=last)
}

/// A smaller CIDR is most likely a slice of a subnet, and all of it is of use.
fn edges(range: IpNet) -> Vec<IpAddr> {
    match range {
        IpNet::V4(_) if range.prefix_len() <= 24 => vec![range.network(), range.broadcast()],
        // The subnet's routers answer at it (RFC 4291, 2.6.1).
        IpNet::V6(_) if range.prefix_len() <= 64 => vec![range.network()],
        _ => Vec::new(),
    }
}
