//! Works out what the inputs mean for this node: its uplinks, its view of the cluster, and the
//! programs' settings. It marks the Services and the VIPs that a change concerns.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::replace,
    sync::Arc,
    time::Instant,
};

use lb_common::{
    maps::{MAX_UPLINKS, Settings, Uplink},
    net::{Addr, Port},
};
use tracing::{info, warn};

use super::{Core, Inputs, report, route_preference, vips::Topology};
use crate::{
    cluster::{Key, Peers, Presence},
    model::{Host, Problem, cause},
    plan::{self, Cluster, Links, NodeConfig, NodeView},
    policy::Rules,
};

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
    pub(super) fn follow_inputs(&mut self, now: Instant) -> Result<(), Problem> {
        let before = replace(&mut self.seen, self.inputs.clone());
        let Inputs { objects, host, peers } = self.inputs.clone();
        let is_stale = replace(&mut self.pending.review_node, false)
            || !self.inputs.differ_only_in_backends(&before);
        if is_stale {
            self.services.admit(&before.objects.store, &objects.store, self.rules());
        }
        self.services.follow_slices(&before.objects.store, &objects.store);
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

    fn review_node(&mut self, now: Instant) -> Result<(), Problem> {
        let Inputs { objects, host, peers } = self.inputs.clone();
        let mut problems =
            BTreeSet::from_iter(objects.problems.iter().cloned().map(Problem::Source));
        problems.extend(peers.problem.clone().map(|cause| Problem::NoGossip { cause }));
        let adopted = self.membership.adopt(&objects.store.nodes, &host);
        problems.extend(adopted.err().map(|error| Problem::NodeList { cause: cause(error) }));
        self.membership.keys.follow(&peers);
        self.pending.save |= self.membership.enrol(&peers);

        let links = self.links(&host, &mut problems);
        let listener = self.this.listener.clone().transpose().unwrap_or_else(|problem| {
            problems.extend(self.services.has_an_http_pool().then_some(problem));
            None
        });
        let mut cluster = self.desired.node.cluster.clone();
        let view = self.membership.view(&peers, &host, &links, self.this.is_draining, listener);
        if view != *cluster {
            if self.dataplane.is_ready {
                log_changes(&cluster, &view);
            }
            (cluster, self.pending.plan, self.pending.hurry) = (view.into(), true, true);
            self.services.mark_all_dirty();
            // Another node may have claimed a VIP while the two were apart.
            self.pending.changes.frames.repeat_all = true;
        }
        if peers.settled {
            self.pending.save |= self.membership.key_quorum.follow(&cluster);
        }

        problems.extend(self.membership.problems(&peers));
        problems.extend(self.conflicts.problems(&cluster, self.membership.ports, now));

        let members = &self.membership.members;
        self.this.route_preference =
            route_preference::own(self.dataplane.node.route_metric, &peers, members);
        self.vips.set_topology(Topology {
            host: Host {
                devices: links.uplinks(&host).map(|it| (it.index, it.clone())).collect(),
                next_hops: host.next_hops.clone(),
                ..Host::default()
            },
            links: Links { pods: BTreeSet::new(), ..links.clone() },
            unattached: self.dataplane.node.unattached.clone(),
            cluster: cluster.clone(),
            is_isolated: peers.is_isolated,
            acceptance: self.membership.key_quorum.acceptance(),
            signing_key: self
                .membership
                .keys
                .get()
                .map(|keys| keys.sending.signing_key())
                .unwrap_or_default(),
            route_table: self.config.route_table,
            route_metric: route_preference::metric(self.this.route_preference, &peers),
        });

        // One that the membership has yet to hear of is missing, too.
        let presence =
            |name: &str| peers.nodes.get(name).map_or(Presence::Missing, |peer| peer.presence);
        let misses_a_node = cluster.peers().any(|(name, _)| presence(name) == Presence::Missing);
        self.desired.node = NodeConfig {
            settings: self.settings(&cluster, &host, &links),
            misses_a_node,
            tunnels: plan::tunnels(&cluster, &host, &links),
            native: self.dataplane.node.native.clone(),
            cluster,
            host,
            links,
        };
        (self.pending.changes.node, self.pending.effects.publish) = (true, true);

        if self.dataplane.is_ready {
            problems.extend(missing_next_hops(&self.desired.node));
        } else if let Some(problem) = problems.iter().find(|problem| problem.prevents_start()) {
            return Err(problem.clone());
        }
        // Before it has heard its peers, a node does not know all its uplinks and next hops.
        if self.dataplane.is_ready || peers.settled {
            report(&mut self.input_problems, problems);
        }
        Ok(())
    }

    fn links(&self, host: &Host, problems: &mut BTreeSet<Problem>) -> Links {
        let (named, old) = (&self.config.interfaces, &self.desired.node.links);
        let own = self.membership.own_addresses();
        let mut links = old.next(host, named, own, |subnet| self.services.serves_in(subnet));
        if links.uplinks.len() > MAX_UPLINKS {
            problems.insert(Problem::TooManyUplinks);
            links.uplinks.retain(|uplink| old.uplinks.contains(uplink));
        }
        problems.extend(links.uplinks.is_empty().then_some(Problem::NoUplink));
        problems.extend(named.iter().filter_map(|name| host.check_interface(name).err()));
        problems.extend(links.outage(host));
        links
    }

    fn settings(&self, cluster: &Cluster, host: &Host, links: &Links) -> Settings {
        let keys = self.membership.keys.get().ok().map(|keys| keys.both());
        let mut settings = Settings {
            cookies: keys.map(|keys| keys.map(Key::cookie)).unwrap_or_default(),
            signing_keys: keys.map(|keys| keys.map(Key::signing_key)).unwrap_or_default(),
            node_hash: plan::node_hash(&cluster.this),
            has_dead_peer: cluster.peers().any(|(_, peer)| !peer.alive).into(),
            tunnel_port: Port::new(self.membership.ports.tunnel),
            mss: plan::segment_sizes(cluster, host, links),
            is_multihomed: links.is_multihomed(host).into(),
            has_relays: plan::has_relays(self.services.rules()).into(),
            ..Settings::default()
        };
        for (slot, device) in settings.uplinks.iter_mut().zip(links.uplinks(host)) {
            let address = device.addresses.iter().find(|address| address.is_ipv4());
            *slot = Uplink {
                device: device.index,
                mac: device.mac.unwrap_or_default(),
                is_bridge: device.is_bridge.into(),
                behind_xdp: links.uplinks.is_subset(&self.dataplane.node.native).into(),
                address: address.map_or([0; 4], |&address| Addr::from(address).v4()),
                network: links.network_of(host, device),
                zero: 0,
            };
        }
        settings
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

fn missing_next_hops(node: &NodeConfig) -> impl Iterator<Item = Problem> {
    node.cluster.peers().filter(|(_, peer)| peer.alive).filter_map(|(name, _)| {
        let unlinked = node.tunnels.get(name)?.iter().flatten().find(|it| it.link.is_none())?;
        Some(Problem::NoNextHop { node: name.clone(), address: unlinked.dst })
    })
}

fn log_changes(old: &Cluster, new: &Cluster) {
    for (name, peer) in new.peers() {
        let state = |node: &NodeView| (node.alive, node.agent_alive);
        match state(peer) {
            now if old.nodes.get(name).map(state) == Some(now) => {}
            (true, true) => info!("node {name} is up"),
            (true, false) => warn!(
                "the agent of node {name} is silent, or the membership port is blocked; its backends stay while its datapath answers"
            ),
            (false, _) if old.nodes.get(name).is_some_and(|before| !before.alive) => {}
            (false, _) => warn!("node {name} is down"),
        }
    }
}
