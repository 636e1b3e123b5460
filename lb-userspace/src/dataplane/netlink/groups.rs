//! Keeps an uplink in the multicast groups to which solicitations for its IPv6 VIPs are sent.
//! Without that, a snooping switch and the device itself drop them.
//!
//! A socket's membership would end with the agent. But the kernel joins the group of every address
//! that it has a proxy entry for. That is one which nobody uses, so the kernel answers nothing.

use std::net::{IpAddr, Ipv6Addr};

use futures_util::TryStreamExt;
use lb_common::net::IfIndex;
use rtnetlink::{
    Error, Handle,
    packet_route::{AddressFamily, RouteNetlinkMessage, neighbour::NeighbourFlags},
};

use super::{
    changes::{REMOVE, REPLACE, make},
    routes::Entries,
    snapshot::neighbour,
};

/// A /104 of unique local addresses (RFC 4193). A group is named by the other 24 bits.
const PROXIES: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x656e, 0x7374, 1, 0, 0, 0, 0);

/// An address in the same group as `vip`.
pub fn proxy_for(vip: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(vip) = vip else { return None };
    Some(Ipv6Addr::from_bits(PROXIES.to_bits() | (vip.to_bits() & 0xff_ffff)).into())
}

pub(super) async fn read(netlink: &Handle) -> Result<Entries, Error> {
    let entries =
        netlink.neighbours().get().set_address_family(AddressFamily::Inet6).proxies().execute();
    let entries: Vec<_> = entries.try_collect().await?;
    let entries =
        entries.iter().filter_map(neighbour).map(|(device, address, _)| (address, device));
    Ok(entries.filter(|&(address, _)| proxy_for(address) == Some(address)).collect())
}

/// Those that were last wanted. The kernel tells nobody of a change, so what was read may be old.
#[derive(Default)]
pub struct Groups(Entries);

impl Groups {
    /// Returns what went wrong.
    pub fn reconcile(&mut self, netlink: &Handle, read: &Entries, wanted: Entries) -> Vec<String> {
        let entry = |proxy, device: IfIndex| {
            netlink
                .neighbours()
                .add(device.0, proxy)
                .flags(NeighbourFlags::Proxy)
                .message_mut()
                .clone()
        };
        let join =
            |(proxy, device)| (proxy, RouteNetlinkMessage::NewNeighbour(entry(proxy, device)));
        let leave =
            |(proxy, device)| (proxy, RouteNetlinkMessage::DelNeighbour(entry(proxy, device)));
        let (surely, perhaps) = (read & &self.0, read | &self.0);
        let problems = [
            make("join the multicast group of", REPLACE, wanted.difference(&surely), join),
            make("leave the multicast group of", REMOVE, perhaps.difference(&wanted), leave),
        ];
        self.0 = wanted;
        problems.concat()
    }
}
