//! Decides how clients' packets for a VIP come to the nodes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use lb_common::{net::Family, wire::hash::Hasher};

use super::{Cluster, NodeView};
use crate::{
    model::{Announce, Name},
    policy::Rules,
};

/// A /16 of those set aside for benchmarks (RFC 2544). Unlike a link-local address, it may be the
/// source of a packet that is routed between two nodes.
const STAND_INS_V4: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
/// A /64 of unique local addresses (RFC 4193).
const STAND_INS_V6: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x656e, 0x7374, 0, 0, 0, 0, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// One node answers ARP and NDP for it.
    Layer2,
    /// The network routes it to any of the nodes.
    Routed,
    /// It is a node's own address, and all but its frontends stays that node's business.
    Node,
    /// They never do: it is a [`stand_in`].
    StandIn,
}

impl Reach {
    pub fn of(vip: IpAddr, rules: &Rules, cluster: &Cluster) -> Self {
        if rules.is_node_address(vip) {
            return Self::Node;
        }
        let is_neighbour = |it: &NodeView| it.is_connected_to(vip) || it.network.has_bare_uplink;
        match rules.pools_of(vip).map(|pool| pool.announce).find(|&route| route != Announce::Auto) {
            Some(Announce::Layer2) => Self::Layer2,
            None if cluster.nodes.values().any(is_neighbour) => Self::Layer2,
            _ => Self::Routed,
        }
    }
}

/// The VIP to which a host's requests for a Service at the host's own address are redirected. They
/// would meet no hook otherwise, and no other node could answer them from that address.
///
/// Each Service has its own, since two may have the same port on different nodes.
pub fn stand_in(service: &Name, family: Family) -> IpAddr {
    let name = service.namespace.bytes().chain([b'/']).chain(service.name.bytes());
    let hash = name.fold(Hasher::default(), |hash, byte| hash.word(byte.into())).finish();
    if family.is_v4() {
        Ipv4Addr::from_bits(STAND_INS_V4.to_bits() | u32::from(hash as u16)).into()
    } else {
        Ipv6Addr::from_bits(STAND_INS_V6.to_bits() | u128::from(hash)).into()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{Reach::*, *};
    use crate::model::{Manifest, Store};

    /// Of an address on the nodes' subnet, one elsewhere and a node's, given a pool.
    fn reaches(spec: Value) -> [Reach; 3] {
        let documents = [
            json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "AddressPool", "metadata": {"name": "pool"}, "spec": spec}),
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}, "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.11"}]}}),
        ];
        let manifests = documents.map(|document| Manifest::read(document).unwrap().unwrap());
        let rules = Rules::new(&manifests.iter().collect::<Store>(), true);
        [[192, 0, 2, 200], [203, 0, 113, 1], [192, 0, 2, 11]]
            .map(|vip| Reach::of(vip.into(), &rules, &Cluster::example(3)))
    }

    #[test]
    fn a_pool_overrules_the_subnet_but_never_takes_a_nodes_address() {
        let pool =
            |route| json!({"addresses": ["192.0.2.0/24", "203.0.113.0/24"], "announce": route});
        assert_eq!(reaches(pool("Auto")), [Layer2, Routed, Node]);
        assert_eq!(reaches(pool("Layer2")), [Layer2, Layer2, Node]);
        assert_eq!(reaches(pool("Routed")), [Routed, Routed, Node]);
    }

    #[test]
    fn an_address_in_no_pool_goes_by_its_subnet() {
        for route in ["Layer2", "Routed"] {
            let pool = json!({"addresses": ["10.0.0.0/24"], "announce": route});
            assert_eq!(reaches(pool), [Layer2, Routed, Node]);
        }
    }

    /// A change here cuts hosts off from their own addresses in a cluster of mixed releases.
    #[test]
    fn golden() {
        let web = Name::new("default", "web");
        assert_eq!(
            Family::BOTH.map(|family| stand_in(&web, family).to_string()),
            ["198.19.77.61", "fd70:656e:7374:0:4b9f:4f9:feae:4d3d"]
        );
    }
}
