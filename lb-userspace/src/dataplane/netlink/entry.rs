//! What Penstock adds to the host's network for a VIP, and how each kind is spelt in netlink.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
};

use lb_common::net::{IfIndex, Mac};
use rtnetlink::{
    Handle, RouteMessageBuilder,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        AddressFamily,
        RouteNetlinkMessage::{
            self, DelAddress, DelNeighbour, DelRoute, NewAddress, NewNeighbour, NewRoute,
        },
        address::{AddressAttribute, AddressProtocol, AddressScope, CacheInfo},
        neighbour::{NeighbourFlags, NeighbourState},
        route::{RouteAttribute, RouteProtocol, RouteScope},
    },
};

use crate::{
    model::{ExportedRoute, Problem},
    plan::DesiredVip,
};

/// These mark a route or an address as ours. The kernel leaves numbers above 4 to whoever adds one.
pub(super) const ROUTE_PROTOCOL: RouteProtocol = RouteProtocol::Other(112);
pub(super) const EXPORT_PROTOCOL: RouteProtocol = RouteProtocol::Other(113);
pub(super) const ADDRESS_PROTOCOL: AddressAttribute =
    AddressAttribute::Protocol(AddressProtocol::Other(112));
/// Not the default, so that someone else's route to the same address can stand beside ours.
const METRIC: u32 = 112;
/// In every network namespace.
pub(super) const LOOPBACK: u32 = 1;
/// A /104 of unique local addresses (RFC 4193). A multicast group is named by the other 24 bits.
const PROXIES: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x656e, 0x7374, 1, 0, 0, 0, 0);

/// Marks a neighbour entry as ours. No frame for it leaves the node.
pub(super) fn marker_mac() -> Mac {
    Mac::new(*b"\x02penst")
}

/// In the order in which they are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NetlinkEntry {
    /// A permanent one: the VIP's owner would wait in vain for its own answer to ARP.
    Neighbour(IpAddr, IfIndex),
    /// Leads the host's own packets for the VIP to an uplink's egress hook.
    Route(IpAddr, IfIndex),
    /// Gives the host the VIP, so that a backend can be handed packets for it.
    Address(IpAddr),
    /// A proxy entry for an unused address in the VIP's solicited-node group. It keeps the uplink in
    /// that group, where a socket's membership would end with the agent.
    Group(IpAddr, IfIndex),
    /// No rule leads to its table. It goes the same way as the VIP's `Route` all the same, so that it
    /// may stand in the main table, for a daemon that reads no other.
    Export(IpAddr, ExportedRoute),
}

impl NetlinkEntry {
    pub fn all_of(vip: IpAddr, desired: &DesiredVip, has_address: bool) -> Vec<Self> {
        let group = proxy_for(vip).zip(desired.announcement);
        let all = [
            desired.route.map(|device| Self::Neighbour(vip, device)),
            desired.route.map(|device| Self::Route(vip, device)),
            has_address.then_some(Self::Address(vip)),
            group.map(|(proxy, announcement)| Self::Group(proxy, announcement.device)),
            desired.export.map(|route| Self::Export(vip, route)),
        ];
        all.into_iter().flatten().collect()
    }

    /// The VIP and the metric of an `Export`.
    pub fn as_export(&self) -> Option<(IpAddr, u32)> {
        let &Self::Export(vip, route) = self else { return None };
        Some((vip, route.metric))
    }

    /// That adding it or removing it has failed.
    pub(super) fn problem(self, adds: bool, error: &io::Error) -> Problem {
        let (action, address) = match self {
            Self::Neighbour(vip, _) if adds => ("add a neighbour entry for", vip),
            Self::Neighbour(vip, _) => ("remove the neighbour entry of", vip),
            Self::Route(vip, _) if adds => ("add a route to", vip),
            Self::Route(vip, _) => ("remove the route to", vip),
            Self::Address(vip) if adds => ("add the local address", vip),
            Self::Address(vip) => ("remove the local address", vip),
            Self::Group(proxy, _) if adds => ("join the multicast group of", proxy),
            Self::Group(proxy, _) => ("leave the multicast group of", proxy),
            Self::Export(vip, _) if adds => ("add the route for BGP to", vip),
            Self::Export(vip, _) => ("remove the route for BGP to", vip),
        };
        Problem::Netlink { action, address, cause: error.to_string() }
    }

    /// The request that adds it or removes it, with its flags.
    pub(super) fn request(self, netlink: &Handle, adds: bool) -> (RouteNetlinkMessage, u16) {
        let route = if adds { NewRoute } else { DelRoute };
        let neighbour = if adds { NewNeighbour } else { DelNeighbour };
        let (message, if_it_exists) = match self {
            Self::Neighbour(vip, device) => {
                let entry =
                    netlink.neighbours().add(device.0, vip).state(NeighbourState::Permanent);
                let mut entry = entry.link_layer_address(&marker_mac().octets());
                (neighbour(entry.message_mut().clone()), NLM_F_REPLACE)
            }
            Self::Route(vip, device) => {
                let ours = by_device(vip, device).protocol(ROUTE_PROTOCOL);
                (route(ours.priority(METRIC).build()), NLM_F_EXCL)
            }
            Self::Address(vip) => {
                let length = if vip.is_ipv4() { 32 } else { 128 };
                let mut message =
                    netlink.address().add(LOOPBACK, vip, length).message_mut().clone();
                // Its scope, or for IPv6 its being deprecated, keeps it from being chosen as a source.
                let mut lifetimes = CacheInfo::default();
                lifetimes.ifa_valid = u32::MAX;
                message.header.scope = AddressScope::Host;
                message.attributes.push(ADDRESS_PROTOCOL);
                let deprecated = vip.is_ipv6().then_some(AddressAttribute::CacheInfo(lifetimes));
                message.attributes.extend(deprecated);
                (if adds { NewAddress } else { DelAddress }(message), NLM_F_EXCL)
            }
            Self::Group(proxy, device) => {
                let mut entry =
                    netlink.neighbours().add(device.0, proxy).flags(NeighbourFlags::Proxy);
                (neighbour(entry.message_mut().clone()), NLM_F_REPLACE)
            }
            Self::Export(vip, ExportedRoute { device, table, metric }) => {
                let export = by_device(vip, device).protocol(EXPORT_PROTOCOL);
                (route(export.table_id(table).priority(metric).build()), NLM_F_REPLACE)
            }
        };
        (message, if adds { NLM_F_CREATE | if_it_exists } else { 0 })
    }
}

/// An address in the same solicited-node group as `vip`.
pub(super) fn proxy_for(vip: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(vip) = vip else { return None };
    Some(Ipv6Addr::from_bits(PROXIES.to_bits() | (vip.to_bits() & 0xff_ffff)).into())
}

pub(super) fn route_to(address: IpAddr) -> RouteMessageBuilder<IpAddr> {
    let mut builder = RouteMessageBuilder::<IpAddr>::new();
    let message = builder.get_mut();
    (message.header.address_family, message.header.destination_prefix_length) =
        if address.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
    message.attributes.push(RouteAttribute::Destination(address.into()));
    builder
}

fn by_device(vip: IpAddr, device: IfIndex) -> RouteMessageBuilder<IpAddr> {
    let scope = if vip.is_ipv4() { RouteScope::Link } else { RouteScope::Universe };
    route_to(vip).output_interface(device.0).scope(scope)
}
