//! Writes which nodes there are, and the path to each.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Instant,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use lb_common::{
    maps::{MAX_NODES, NodeId, Path, PathId},
    net::{Addr, Family},
};

use super::{
    allocator::{AllocatedRange, RangeAllocator},
    load, paths,
    sys::{Hash, Raw},
};
use crate::{model::NodeName, plan::NodeConfig};

pub struct Nodes {
    addresses: Hash<Addr, NodeId>,
    paths: Array<MapData, Raw<Path>>,
    /// With what was last written.
    next_peers: (Array<MapData, Raw<NodeId>>, Vec<NodeId>),
    ids: RangeAllocator,
    peers: BTreeMap<NodeName, (AllocatedRange, [Option<Path>; 2])>,
    written: BTreeMap<IpAddr, NodeId>,
}

impl Nodes {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self {
            addresses: load::map(ebpf, "NODES")?,
            paths: load::map(ebpf, "PATHS")?,
            next_peers: (load::map(ebpf, "NEXT_PEERS")?, Vec::new()),
            ids: RangeAllocator::new(NodeId::THIS.0 + 1..MAX_NODES),
            peers: BTreeMap::new(),
            written: BTreeMap::new(),
        })
    }

    pub fn set(
        &mut self,
        NodeConfig { cluster, tunnels, settings, native, .. }: &NodeConfig,
    ) -> Result<()> {
        for (_, (id, _)) in self.peers.extract_if(.., |name, _| !tunnels.contains_key(name)) {
            for family in Family::BOTH {
                self.paths.set(NodeId(id.start()).path(family).0, Raw(Path::default()), 0)?;
            }
        }

        let mut wanted = BTreeMap::new();
        for (name, view) in cluster.peers() {
            let Some(routes) = tunnels.get(name) else { continue };
            if !self.peers.contains_key(name) {
                let id = self.ids.take(1).ok();
                let id = id.with_context(|| {
                    format!("there is no room for more than {MAX_NODES} nodes; list fewer")
                })?;
                self.peers.insert(name.clone(), (id, [None; 2]));
            }
            let Some((id, written)) = self.peers.get_mut(name) else { continue };
            let id = NodeId(id.start());
            for ((family, route), written) in Family::BOTH.into_iter().zip(routes).zip(written) {
                let path = route.map_or_else(Path::default, |route| {
                    paths::along(&route, view.alive, family, settings, native)
                });
                if *written != Some(path) {
                    self.paths.set(id.path(family).0, Raw(path), 0)?;
                    *written = Some(path);
                }
            }
            wanted.extend(view.node.internal.iter().map(|&address| (address, id)));
        }
        // A node on its own has no tunnel, and leaves the port to whoever else wants it.
        if let Some(this) = cluster.nodes.get(&cluster.this).filter(|_| !tunnels.is_empty()) {
            wanted.extend(this.node.internal.iter().map(|&address| (address, NodeId::THIS)));
        }

        for (gone, _) in self.written.extract_if(.., |address, _| !wanted.contains_key(address)) {
            self.addresses.remove(&Raw(gone.into()))?;
        }
        for (address, id) in wanted {
            if self.written.get(&address) != Some(&id) {
                self.addresses.insert(Raw(address.into()), Raw(id), 0)?;
                self.written.insert(address, id);
            }
        }
        let live = cluster.peers().filter(|(_, view)| view.alive);
        self.chain(&live.filter_map(|(name, _)| Some(self.peers.get(name)?.0.start())).collect())
    }

    /// Leads from every number to the next `live` one, so that a flow look-up under way skips nobody.
    fn chain(&mut self, live: &BTreeSet<u32>) -> Result<()> {
        let (map, written) = &mut self.next_peers;
        written
            .resize(written.len().max(live.last().map_or(0, |&last| last as usize)), NodeId::THIS);
        for (id, written) in (0..).zip(written) {
            let next = live.range(id + 1..).next().map_or(NodeId::THIS, |&next| NodeId(next));
            if *written != next {
                map.set(id, Raw(next), 0)?;
                *written = next;
            }
        }
        Ok(())
    }

    /// Any name but a peer's is taken for this node's.
    pub fn id(&self, node: &str) -> NodeId {
        self.peers.get(node).map_or(NodeId::THIS, |(id, _)| NodeId(id.start()))
    }

    pub fn path_to(&self, node: &str, family: Family) -> PathId {
        self.peers.get(node).map_or(PathId::NONE, |(id, _)| NodeId(id.start()).path(family))
    }

    /// Whether it is a peer that is down.
    pub fn is_dead(&self, node: &str, family: Family) -> bool {
        let written = |(_, paths): &(_, [Option<Path>; 2])| paths[family.index()];
        self.peers
            .get(node)
            .map(written)
            .is_some_and(|path| path.is_none_or(|it| !it.alive.is_set()))
    }

    /// As [`Self::path_to`], but none to a dead node.
    pub fn live_path_to(&self, node: &str, family: Family) -> PathId {
        if self.is_dead(node, family) { PathId::NONE } else { self.path_to(node, family) }
    }

    pub fn reclaim(&mut self, now: Instant) {
        self.ids.reclaim(now);
    }
}
