//! The host's network: what it looks like, followed by netlink, and what we add to it: routes,
//! addresses, multicast groups and nftables tables.

pub mod addresses;
mod changes;
pub mod exports;
pub mod groups;
mod guards;
pub mod nat;
mod nftables;
pub mod routes;
mod snapshot;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt};
use ipnet::IpNet;
use lb_common::net::{Family, IfIndex, Mac};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_core::{NetlinkMessage, NetlinkPayload},
    packet_route::RouteNetlinkMessage,
};
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use crate::stop;

/// A new pod is several events, and should be one snapshot.
const SETTLE: Duration = Duration::from_millis(10);
/// The kernel removes some routes without an event.
const RESYNC: Duration = Duration::from_secs(10);
/// A router's uplink may have a million.
const MAX_ROUTES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub devices: BTreeMap<IfIndex, Device>,
    /// The routers of the default routes.
    pub gateways: BTreeSet<IpAddr>,
    /// By peer address.
    pub next_hops: BTreeMap<IpAddr, NextHop>,
    /// IPv4 has that setting for each device instead.
    pub forwards_v6: bool,
    pub ours: routes::Installed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub index: IfIndex,
    pub name: String,
    /// `None` unless it carries Ethernet frames.
    pub mac: Option<Mac>,
    pub mtu: u32,
    /// `veth`, `bond` and so on; `None` for hardware.
    pub kind: Option<String>,
    pub is_bridge: bool,
    pub is_up: bool,
    pub has_carrier: bool,
    /// The kernel passes on the IPv4 packets that come in by it.
    pub forwards_v4: bool,
    /// It is a veth whose other end is in another network namespace.
    pub leads_to_a_namespace: bool,
    pub is_virtio: bool,
    /// The device that it is stacked on, as a VLAN is.
    pub parent: Option<IfIndex>,
    /// The bridge or bond that it is a port of.
    pub bridge: Option<IfIndex>,
    /// Those of global scope.
    pub addresses: Vec<IpAddr>,
    /// The networks that it reaches without a router.
    pub subnets: Vec<IpNet>,
    /// The first [`MAX_ROUTES`] destinations that are routed by it.
    pub routes: Vec<IpNet>,
    /// The lowest metric in each family.
    pub default_routes: BTreeMap<Family, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub device: IfIndex,
    pub address: IpAddr,
    pub mac: Option<Mac>,
}

impl Device {
    pub fn is_connected_to(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(&address))
    }

    pub fn is_bare(&self) -> bool {
        self.addresses.is_empty() && self.subnets.is_empty()
    }

    pub fn is_on_a_network(&self) -> bool {
        self.addresses.iter().any(|&address| self.is_connected_to(address))
    }
}

impl Host {
    pub async fn read(netlink: &Handle) -> Result<Self> {
        snapshot::take(netlink, &BTreeSet::new()).await.context("cannot read the host's network")
    }

    /// With the device of each. kube-proxy's IPVS mode puts every VIP on a dummy device, so those
    /// do not count.
    pub fn own_addresses(&self) -> impl Iterator<Item = (IpAddr, &Device)> {
        let devices =
            self.devices.values().filter(|device| device.kind.as_deref() != Some("dummy"));
        devices.flat_map(|device| device.addresses.iter().map(move |&address| (address, device)))
    }

    /// Addresses that a VIP would cut this node off from, and whose they are.
    pub fn reserved(&self) -> impl Iterator<Item = (IpAddr, String)> {
        let own = self
            .own_addresses()
            .map(|(address, device)| (address, format!("this node's address on {}", device.name)));
        let routers = self.gateways.iter().map(|&router| (router, "this node's router".into()));
        let subnets = self.devices.values().flat_map(|device| &device.subnets);
        let broadcasts = subnets
            .filter(|subnet| subnet.addr().is_ipv4() && subnet.prefix_len() < 31)
            .map(|subnet| (subnet.broadcast(), format!("the broadcast address of {subnet}")));
        own.chain(routers).chain(broadcasts)
    }

    /// Neighbours come and go all the time; only next hops and our own entries matter.
    fn is_affected_by(&self, message: &NetlinkMessage<RouteNetlinkMessage>) -> bool {
        use RouteNetlinkMessage::{DelNeighbour, GetNeighbour, NewNeighbour};

        let NetlinkPayload::InnerMessage(
            NewNeighbour(entry) | DelNeighbour(entry) | GetNeighbour(entry),
        ) = &message.payload
        else {
            return true;
        };
        let Some((device, address, mac)) = snapshot::neighbour(entry) else { return false };
        mac == Some(routes::nobody())
            || self.ours.neighbours.contains(&(address, device))
            || self
                .next_hops
                .values()
                .any(|hop| hop.address == address && mac.is_some() && hop.mac != mac)
    }
}

pub fn connect() -> Result<Handle> {
    let (connection, handle, _) =
        rtnetlink::new_connection().context("cannot open a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

/// Reads the host's network now, and again whenever it or the set of `peers` changes.
pub async fn watch(
    netlink: Handle,
    mut peers: watch::Receiver<BTreeSet<IpAddr>>,
) -> Result<watch::Receiver<Arc<Host>>> {
    use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link, Neigh};

    // A socket of its own: a burst of events may overrun it, and must not cost a reply.
    let (connection, handle, mut events) = rtnetlink::new_multicast_connection(&[
        Link, Neigh, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route,
    ])
    .context("cannot subscribe to netlink events")?;
    stop::spawn_vital("the subscription to netlink events", connection);
    let first = peers.borrow_and_update().clone();
    let mut host =
        Arc::new(snapshot::take(&netlink, &first).await.context("cannot read the host's network")?);
    let (publisher, hosts) = watch::channel(host.clone());

    stop::spawn_vital("the reader of the host's network", async move {
        let _subscription = handle;
        let mut resync = tokio::time::interval(RESYNC);
        let mut pause = SETTLE;
        loop {
            tokio::select! {
                Some((event, _)) = events.next() => if !host.is_affected_by(&event) { continue },
                Ok(()) = peers.changed() => {}
                _ = resync.tick() => {}
            }
            sleep(pause).await;
            while let Some(Some(_)) = events.next().now_or_never() {}

            let (started, wanted) = (Instant::now(), peers.borrow_and_update().clone());
            match snapshot::take(&netlink, &wanted).await {
                Ok(mut new) => {
                    keep_known_macs(&mut new, &host);
                    if new != *host {
                        host = Arc::new(new);
                        publisher.send_replace(host.clone());
                    }
                }
                Err(error) => warn!("cannot read the host's network: {error}"),
            }
            // With a large routing table in flux, reading it must not take over a processor.
            pause = SETTLE.max(started.elapsed());
        }
    });
    Ok(hosts)
}

/// The kernel does not see the tunnel's traffic, so it may expire a neighbour that is in use.
fn keep_known_macs(new: &mut Host, old: &Host) {
    for (peer, hop) in &mut new.next_hops {
        let same = old
            .next_hops
            .get(peer)
            .filter(|old| (old.device, old.address) == (hop.device, hop.address));
        hop.mac = hop.mac.or(same.and_then(|old| old.mac));
    }
}
