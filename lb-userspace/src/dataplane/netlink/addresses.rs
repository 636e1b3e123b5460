//! Gives the host a VIP as an address of its own, so that a backend can be handed packets for it.

use std::{collections::BTreeSet, net::IpAddr};

use rtnetlink::{
    Handle,
    packet_route::{
        RouteNetlinkMessage,
        address::{AddressAttribute, AddressProtocol, AddressScope, CacheInfo},
    },
};

use super::changes::{ADD, REMOVE, make};

/// Marks an address as ours.
pub(super) const OURS: AddressAttribute = AddressAttribute::Protocol(AddressProtocol::Other(112));
/// In every network namespace.
pub(super) const LOOPBACK: u32 = 1;

/// Makes what is `installed` into what is `wanted`, and returns what went wrong.
pub fn reconcile(
    netlink: &Handle,
    installed: &BTreeSet<IpAddr>,
    wanted: &BTreeSet<IpAddr>,
) -> Vec<String> {
    let message = |vip: IpAddr| {
        let mut request =
            netlink.address().add(LOOPBACK, vip, if vip.is_ipv4() { 32 } else { 128 });
        // Its scope, or for IPv6 its being deprecated, keeps it from being chosen as a source.
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = u32::MAX;
        let message = request.message_mut();
        message.header.scope = AddressScope::Host;
        message.attributes.push(OURS);
        message.attributes.extend(vip.is_ipv6().then_some(AddressAttribute::CacheInfo(lifetimes)));
        message.clone()
    };
    let remove = |vip| (vip, RouteNetlinkMessage::DelAddress(message(vip)));
    let add = |vip| (vip, RouteNetlinkMessage::NewAddress(message(vip)));
    [
        make("remove the local address", REMOVE, installed.difference(wanted), remove),
        make("add the local address", ADD, wanted.difference(installed), add),
    ]
    .concat()
}
