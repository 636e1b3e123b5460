//! Leads the host's own packets for a VIP to an uplink's egress hook.
//!
//! Each VIP gets a route out of an uplink. It also gets a permanent neighbour entry: the node that
//! owns the VIP would wait in vain for its own answer to ARP.

use std::{collections::BTreeSet, net::IpAddr};

use lb_common::net::{IfIndex, Mac};
use rtnetlink::{
    Handle, RouteMessageBuilder,
    packet_route::{
        RouteNetlinkMessage::{DelNeighbour, DelRoute, NewNeighbour, NewRoute},
        neighbour::NeighbourState,
        route::{RouteAttribute, RouteMessage, RouteProtocol, RouteScope},
    },
};

use super::changes::{ADD, REMOVE, REPLACE, make};
use crate::model::Installed;

/// Marks a route as ours. The kernel leaves numbers above 4 to whoever adds a route.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(112);
/// Not the default, so that someone else's route to the same address can stand beside ours.
const METRIC: u32 = 112;

/// Marks a neighbour entry as ours. No frame for it leaves the node.
pub fn nobody() -> Mac {
    Mac::new(*b"\x02penst")
}

pub type Entries = BTreeSet<(IpAddr, IfIndex)>;

pub fn to(address: IpAddr) -> RouteMessageBuilder<IpAddr> {
    use rtnetlink::packet_route::AddressFamily::{Inet, Inet6};

    let mut builder = RouteMessageBuilder::<IpAddr>::new();
    let message = builder.get_mut();
    (message.header.address_family, message.header.destination_prefix_length) =
        if address.is_ipv4() { (Inet, 32) } else { (Inet6, 128) };
    message.attributes.push(RouteAttribute::Destination(address.into()));
    builder
}

pub(super) fn by_device(vip: IpAddr, device: IfIndex) -> RouteMessageBuilder<IpAddr> {
    let scope = if vip.is_ipv4() { RouteScope::Link } else { RouteScope::Universe };
    to(vip).output_interface(device.0).scope(scope)
}

fn route(vip: IpAddr, device: IfIndex) -> RouteMessage {
    by_device(vip, device).protocol(PROTOCOL).priority(METRIC).build()
}

/// Makes what is `installed` into what is `wanted`, and returns what went wrong.
pub fn reconcile(netlink: &Handle, installed: &Installed, wanted: &Entries) -> Vec<String> {
    let neighbour = |vip, device: IfIndex| {
        let entry = netlink.neighbours().add(device.0, vip).link_layer_address(&nobody().octets());
        entry.state(NeighbourState::Permanent).message_mut().clone()
    };
    let Installed { routes, neighbours, .. } = installed;
    [
        make("remove the route to", REMOVE, routes.difference(wanted), |(vip, device)| {
            (vip, DelRoute(route(vip, device)))
        }),
        make(
            "remove the neighbour entry of",
            REMOVE,
            neighbours.difference(wanted),
            |(vip, device)| (vip, DelNeighbour(neighbour(vip, device))),
        ),
        make(
            "add a neighbour entry for",
            REPLACE,
            wanted.difference(neighbours),
            |(vip, device)| (vip, NewNeighbour(neighbour(vip, device))),
        ),
        make("add a route to", ADD, wanted.difference(routes), |(vip, device)| {
            (vip, NewRoute(route(vip, device)))
        }),
    ]
    .concat()
}
