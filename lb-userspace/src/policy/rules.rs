//! What a Service is judged against, besides its own manifest.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use itertools::Itertools;
use lb_common::net::Family;

use super::NodeSelector;
use crate::model::{AddressPool, Node, SecurityGroup, Store};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    /// With none, any address will do.
    pub pools: Vec<Arc<AddressPool>>,
    pub groups: Vec<Arc<SecurityGroup>>,
    pub nodes: Vec<Arc<Node>>,
    /// Addresses that a VIP would cut off, and whose they are.
    pub reserved: BTreeMap<IpAddr, String>,
    /// The ports that this agent's flags name.
    pub own_ports: BTreeSet<u16>,
    /// Whether to refuse a Service that asks for no address, rather than judge the rest of it.
    pub address_required: bool,
    /// See [`Self::lenient`].
    pub is_lenient: bool,
}

impl Rules {
    pub fn new(store: &Store, address_required: bool) -> Self {
        let reserved = store.nodes.iter().flat_map(|(name, node)| {
            node.addresses.iter().map(move |&it| (it, format!("an address of node {name}")))
        });
        Self {
            pools: store.pools.clone(),
            groups: store.groups.values().cloned().collect(),
            nodes: store.nodes.values().cloned().collect(),
            reserved: reserved.collect(),
            address_required,
            ..Self::default()
        }
    }

    /// For a version that is serving already. A pool that shrinks takes no address away, but a VIP
    /// must never hide a node's own, and security groups count as they are now.
    pub fn lenient(&self) -> Self {
        Self { is_lenient: true, address_required: false, ..self.clone() }
    }

    /// The addresses that the two reserve differently, if that is all that they differ in.
    pub fn differences(&self, other: &Self) -> Option<BTreeSet<IpAddr>> {
        let (ours, theirs) = (&self.reserved, &other.reserved);
        let differing =
            ours.keys().chain(theirs.keys()).filter(|it| ours.get(it) != theirs.get(it));
        (*self == Self { reserved: ours.clone(), ..other.clone() })
            .then(|| differing.copied().collect())
    }

    pub fn is_node_address(&self, address: IpAddr) -> bool {
        self.reserved.contains_key(&address)
            && self.nodes.iter().any(|node| node.addresses.contains(&address))
    }

    /// The pools that have an address in their ranges, or as a node's.
    pub fn pools_of(&self, address: IpAddr) -> impl Iterator<Item = &AddressPool> {
        let has = move |pool: &&AddressPool| {
            let vips_of = |node: &Arc<Node>| pool.vips_of(node).contains(&address);
            pool.contains(address) || (pool.is_of_nodes() && self.nodes.iter().any(vips_of))
        };
        self.pools.iter().map(|pool| &**pool).filter(has)
    }

    /// The addresses in a pool of the nodes that take a Service's traffic. No `families` means all.
    pub fn node_vips(
        &self,
        pool: &AddressPool,
        nodes: &NodeSelector,
        families: &[Family],
    ) -> Vec<IpAddr> {
        let able =
            self.nodes.iter().filter(|node| !node.is_excluded() && nodes.matches(&node.labels));
        let is_wanted = |&it: &IpAddr| families.is_empty() || families.contains(&Family::of(it));
        let vips = able.flat_map(|node| pool.vips_of(node)).copied().filter(is_wanted);
        vips.sorted().dedup().collect()
    }
}
