//! Tells the programs about this node's uplinks, and the way to each peer.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use lb_common::{
    maps::{MAX_UPLINKS, Settings, Uplink},
    net::{Addr, Port},
};

use super::reconcile::{Agent, Inputs, State};
use crate::{
    api::status::Mode,
    cluster::{Key, Presence},
    dataplane::bpf::Datapath,
    model::Host,
    plan,
};

impl Agent {
    pub(super) fn write_network(
        &mut self,
        Inputs { host, peers, .. }: &Inputs,
        problems: &mut BTreeSet<String>,
    ) -> Result<()> {
        let State { links, cluster, .. } = &self.state;
        problems.extend(
            self.interfaces
                .iter()
                .filter_map(|name| check_interface(host, name).err())
                .map(|error| error.to_string()),
        );
        if links.uplinks.is_empty() {
            problems.insert("no device looks like an uplink; name one with --interface".into());
        }
        ensure!(
            links.uplinks.len() <= MAX_UPLINKS,
            "there are more uplinks than the limit of {MAX_UPLINKS}; name fewer with --interface"
        );

        let keys = self.membership.key_file.keys().map(|keys| keys.both());
        let (tunnel_port, mss) =
            (Port::new(self.membership.ports.tunnel), plan::segment_sizes(cluster, host, links));
        let mut settings = Settings {
            cookies: keys.map(|keys| keys.map(Key::cookie)).unwrap_or_default(),
            signing_keys: keys.map(|keys| keys.map(Key::signing_key)).unwrap_or_default(),
            node_hash: plan::node_hash(&cluster.this),

            has_dead_peer: cluster.peers().any(|(_, peer)| !peer.alive).into(),
            tunnel_port,
            mss,
            is_multihomed: links.is_multihomed(host).into(),

            has_relays: self.has_relays().into(),
            ..Settings::default()
        };
        let all_native = links
            .uplinks
            .iter()
            .all(|&device| self.datapath.hooks.mode(device) == Some(&Mode::Native));
        for (slot, device) in settings.uplinks.iter_mut().zip(links.uplinks(host)) {
            *slot = Uplink {
                device: device.index,
                mac: device.mac.unwrap_or_default(),
                is_bridge: device.is_bridge.into(),
                behind_xdp: all_native.into(),
                address: device
                    .addresses
                    .iter()
                    .find(|address| address.is_ipv4())
                    .map_or([0; 4], |&address| Addr::from(address).v4()),
                network: links.network_of(host, device),
                zero: 0,
            };
        }
        // One that the membership has yet to hear of is missing, too.
        let presence = |name| peers.nodes.get(name).map_or(Presence::Missing, |peer| peer.presence);
        let misses_a_node = cluster.peers().any(|(name, _)| presence(name) == Presence::Missing);
        self.datapath.configure(settings, misses_a_node)?;

        let ways = plan::ways(cluster, host, links);
        for (name, _) in cluster.peers().filter(|(_, peer)| peer.alive && self.state.ready) {
            if let Some(way) = ways
                .get(name.as_str())
                .into_iter()
                .flatten()
                .flatten()
                .find(|way| way.link.is_none())
            {
                problems.insert(format!("node {name} has no known next hop on an uplink; check the route to {} and --interface", way.dst));
            }
        }
        let Datapath { nodes, hooks, .. } = &mut self.datapath;
        nodes.set(cluster, &ways, &settings, |device| hooks.mode(device) == Some(&Mode::Native))
    }
}

pub fn check_interface(host: &Host, name: &str) -> Result<()> {
    let Some(device) = host.devices.values().find(|device| device.name == name) else {
        let usable = host
            .devices
            .values()
            .filter(|device| device.mac.is_some() && !device.addresses.is_empty());
        let names: Vec<_> = usable.take(8).map(|device| device.name.as_str()).collect();
        bail!("there is no interface {name}; those with an address are: {}", names.join(", "));
    };
    ensure!(
        device.mac.is_some(),
        "the interface {name} does not carry Ethernet frames; name one that does"
    );
    Ok(())
}
