//! Compares the inputs with those of the last poll, and marks what the differences concern.

use std::{collections::BTreeMap, mem::replace, sync::Arc, time::Instant};

use super::Core;
use crate::{
    cluster::Peers,
    model::{Host, Problem, Snapshot},
    policy::Rules,
};

/// The latest of all that the agent follows.
#[derive(Clone, Default)]
pub struct Inputs {
    pub objects: Arc<Snapshot>,
    pub host: Arc<Host>,
    pub peers: Arc<Peers>,
}

impl Inputs {
    /// Whether they have the same to say of all but endpoints, their health and their load.
    fn differ_only_in_backends(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.objects, &other.objects);
        Arc::ptr_eq(&self.host, &other.host)
            && (Arc::ptr_eq(&self.peers, &other.peers)
                || self.peers.differ_only_in_backends(&other.peers))
            && (Arc::ptr_eq(ours, theirs)
                || (ours.problems == theirs.problems
                    && ours.store.differs_only_in_slices(&theirs.store)))
    }
}

impl Core {
    /// The first step of [`Core::poll`], which yields nothing.
    pub fn diff_inputs(&mut self, now: Instant) -> Result<(), Problem> {
        let before = replace(&mut self.seen, self.inputs.clone());
        let Inputs { objects, host, peers } = self.inputs.clone();
        let is_stale = replace(&mut self.pending.review_node, false)
            || !self.inputs.differ_only_in_backends(&before);
        if is_stale {
            self.services.select_versions(&before.objects.store, &objects.store, self.rules());
        }
        self.services.follow_endpoint_slices(&before.objects.store, &objects.store);
        self.follow_peers(&before.peers, &peers);
        if !Arc::ptr_eq(&before.host, &host) {
            self.vips.set_host_addresses(&host);
        }
        if is_stale { self.review_node(now) } else { Ok(()) }
    }

    /// What Services are judged against.
    fn rules(&self) -> Rules {
        let Inputs { objects, host, peers } = &self.inputs;
        let own_ports = self.config.own_ports.clone();
        let mut rules = Rules { own_ports, ..Rules::new(&objects.store, true) };
        let of_peers = peers.nodes.iter().flat_map(|(name, peer)| {
            let addresses = peer.state.network.addresses.iter();
            addresses.map(move |&address| (address, format!("an address of node {name}")))
        });
        for (address, whose) in host.reserved().chain(of_peers) {
            rules.reserved.entry(address).or_insert(whose);
        }
        rules
    }

    /// Marks the Services and the VIPs of which a peer says something new.
    fn follow_peers(&mut self, before: &Peers, peers: &Peers) {
        let silence = Arc::default();
        for (node, peer) in &peers.nodes {
            let (old, new) = (before.nodes.get(node).map_or(&silence, |it| &it.state), &peer.state);
            if Arc::ptr_eq(old, new) {
                continue;
            }
            let unserved = old.unserved.symmetric_difference(&new.unserved);
            (unserved.chain(differing(&old.reports, &new.reports)))
                .for_each(|name| self.services.mark_dirty(name));
            self.vips.dirty.extend(differing(&old.owned_vips, &new.owned_vips));
        }
    }
}

/// The keys at which two maps differ, some of them twice.
fn differing<'a, K: Ord, V: PartialEq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = &'a K> {
    let are_equal = old == new;
    let keys = old.keys().chain(new.keys()).take_while(move |_| !are_equal);
    keys.filter(|key| old.get(key) != new.get(key))
}
