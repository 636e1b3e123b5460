//! An AddressPool: its CRD, and the checked form that the rest of Penstock reads.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Invalid, NAMESPACE_PATTERN, Name, Node, PORTS_PATTERN, at, manifest::typed_spec, parse_address,
    parse_each, parse_ports, parse_range, present,
};

/// Penstock's own ports, which no pool's `reservedPorts` can free.
pub const OWN_PORTS: RangeInclusive<u16> = 7680..=7684;
/// What a node itself needs: SSH, DHCP, BGP, etcd, overlays, the API server, the kubelet and its
/// companions, and from 30000 on the node ports and the ports that its own connections start from.
#[rustfmt::skip]
const HOST_PORTS: [RangeInclusive<u16>; 11] = [
    22..=22, 68..=68, 179..=179, 546..=546, 2379..=2381, 4789..=4789, 6081..=6081, 6443..=6443,
    8472..=8472, 10248..=10260, 30000..=u16::MAX,
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressPool {
    pub name: String,
    pub internal: bool,
    /// It serves Services that do not ask for it.
    pub automatic: bool,
    pub announce: Announce,
    pub replies: Replies,
    /// Empty for a pool of the nodes' addresses.
    pub ranges: Vec<RangeInclusive<IpAddr>>,
    /// The network and broadcast addresses of its whole subnets, which no host has.
    pub subnet_addresses: Vec<IpAddr>,
    node_addresses: Option<NodeAddresses>,
    reserved_ports: Vec<RangeInclusive<u16>>,
    /// `None` for all.
    namespaces: Option<Vec<String>>,
    aliases: Vec<String>,
}

/// Layer2 has one node answer ARP and NDP for each address. Routed leaves it to the network's
/// routes. Auto is Layer2 for an address on the nodes' subnet, and otherwise Routed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Announce {
    #[default]
    Auto,
    Layer2,
    Routed,
}

/// EntryNode sends replies back through a node that receives the address's traffic, for networks
/// with port security. Unset or Direct, they leave from the backend's node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Replies {
    #[default]
    Direct,
    EntryNode,
}

/// Makes the nodes' own addresses of this type the VIPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
enum NodeAddresses {
    #[serde(rename = "InternalIP")]
    Internal,
    #[serde(rename = "ExternalIP")]
    External,
}

const RANGE_RULE: &str = "isCIDR(self) || (self.split('-', 3).size() == 2 \
    && isIP(self.split('-', 2)[0].trim()) && isIP(self.split('-', 2)[1].trim()) \
    && self.split('-', 2)[0].contains(':') == self.split('-', 2)[1].contains(':'))";

#[rustfmt::skip]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "penstock.dev", version = "v1alpha1", kind = "AddressPool", root = "Crd")]
#[kube(category = "penstock", annotation("helm.sh/resource-policy", "keep"), status = "PoolStatus")]
#[kube(doc = "Addresses that Penstock may give to Services of type LoadBalancer.")]
#[kube(printcolumn(name = "Addresses", type_ = "string", json_path = ".spec.addresses"))]
#[kube(printcolumn(name = "Internal", type_ = "boolean", json_path = ".spec.internal"))]
#[kube(printcolumn(name = "Automatic", type_ = "boolean", json_path = ".spec.automatic"))]
#[kube(printcolumn(name = "Used", type_ = "integer", json_path = ".status.used"))]
#[kube(printcolumn(name = "Free", type_ = "integer", json_path = ".status.free"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Nodes", type_ = "string", json_path = ".spec.nodeAddresses", priority = 1))]
#[kube(printcolumn(name = "Announce", type_ = "string", json_path = ".spec.announce", priority = 1))]
#[kube(printcolumn(name = "Problem", type_ = "string", json_path = ".status.problem", priority = 1))]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.addresses) != has(self.nodeAddresses)", "message": "set either addresses or nodeAddresses"},
    {"rule": "has(self.nodeAddresses) || !has(self.reservedPorts)", "message": "reservedPorts needs nodeAddresses"},
]))]
// A field that this release does not know might limit who gets an address.
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    /// CIDRs and first-last ranges, of either family.
    #[schemars(length(min = 1, max = 256), extend("items" = {
        "type": "string",
        "maxLength": 100,
        "x-kubernetes-validations": [{
            "rule": RANGE_RULE,
            "message": "write a CIDR such as 192.0.2.200/29, or a range such as 192.0.2.200-192.0.2.220",
        }],
    }))]
    addresses: Option<Vec<String>>,
    node_addresses: Option<NodeAddresses>,
    /// Ports and first-last ranges of the nodes' addresses that no Service may take. Unset, those
    /// of SSH, Kubernetes, common CNIs and Penstock, and all from 30000 up.
    #[serde(default, deserialize_with = "present")]
    #[schemars(extend("items" = {"x-kubernetes-int-or-string": true, "pattern": PORTS_PATTERN}))]
    reserved_ports: Option<Vec<Value>>,
    /// Services that are annotated as internal take only such pools.
    #[schemars(extend("default" = false))]
    internal: Option<bool>,
    /// If false, only Services that ask for the pool or one of its addresses get one.
    #[schemars(extend("default" = true))]
    automatic: Option<bool>,
    /// The namespaces whose Services may use it. Unset, all.
    #[serde(default, deserialize_with = "present")]
    #[schemars(length(min = 1), inner(pattern(NAMESPACE_PATTERN)))]
    namespaces: Option<Vec<String>>,
    /// What else a Service may call it, such as an OCI subnet's OCID or an OpenStack class.
    #[schemars(inner(length(min = 1)))]
    aliases: Option<Vec<String>>,
    #[schemars(extend("default" = Announce::default()))]
    announce: Option<Announce>,
    // No default: the API server would add it to every pool.
    replies: Option<Replies>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PoolStatus {
    /// How many of its addresses are taken. For nodeAddresses, how many Services use it.
    pub used: Option<i64>,
    /// How many it can still give, up to 2^53.
    pub free: Option<i64>,
    /// Why its latest version is not in use.
    pub problem: Option<String>,
}

impl AddressPool {
    pub(super) fn read(name: &Name, document: &Value) -> Result<Self, Invalid> {
        let spec: Spec = typed_spec(document)?;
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
            None => HOST_PORTS.into(),
            Some(list) => parse_each("spec.reservedPorts", &list, parse_ports)?,
        };
        let cidrs = addresses.iter().flat_map(|text| parse_range(text));
        Ok(Self {
            name: name.name.to_string(),
            internal: spec.internal.unwrap_or(false),
            automatic: spec.automatic.unwrap_or(true),
            announce: spec.announce.unwrap_or_default(),
            replies: spec.replies.unwrap_or_default(),
            ranges: parse_each("spec.addresses", &addresses, |text| parse(text).map_err(at("")))?,
            subnet_addresses: cidrs.flat_map(subnet_addresses).collect(),
            node_addresses: spec.node_addresses,
            reserved_ports,
            namespaces: spec.namespaces,
            aliases: spec.aliases.iter().flatten().map(|alias| alias.trim().into()).collect(),
        })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.namespaces.as_ref().is_none_or(|list| list.iter().any(|open| open == namespace))
    }

    pub fn is_of_nodes(&self) -> bool {
        self.node_addresses.is_some()
    }

    /// Those of a node's addresses that the pool makes VIPs of.
    pub fn vips_of<'a>(&self, node: &'a Node) -> &'a [IpAddr] {
        match self.node_addresses {
            Some(NodeAddresses::Internal) => &node.internal,
            Some(NodeAddresses::External) => &node.external,
            None => &[],
        }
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
fn subnet_addresses(range: IpNet) -> Vec<IpAddr> {
    match range {
        IpNet::V4(_) if range.prefix_len() <= 24 => vec![range.network(), range.broadcast()],
        // The subnet's routers answer at it (RFC 4291, 2.6.1).
        IpNet::V6(_) if range.prefix_len() <= 64 => vec![range.network()],
        _ => Vec::new(),
    }
}
