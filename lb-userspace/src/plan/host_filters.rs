//! Finds the frontends that this host's own stack would serve, and whom it may serve there.
//!
//! The programs filter what passes their hooks. But a socket at one of the host's addresses also
//! gets packets from devices that have none, such as a VPN's or the loopback, and from tunnels that
//! the kernel unpacks. Netfilter sees them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use super::{FrontendSummary, NodeView, Reach};
use crate::{model::Frontend, policy::Filter};

/// Whom a socket of the host's may talk to.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostFilter {
    /// The clients that any of these admits.
    pub filters: BTreeSet<Filter>,
    /// And these, which stand for a client that has been admitted already.
    pub hosts: BTreeSet<IpAddr>,
    /// It is at the node's own address, which probes and ClusterIPs lead to as well.
    pub is_node_address: bool,
}

pub type HostFilters = BTreeMap<Frontend, HostFilter>;

/// `local` are the VIPs that the host has as addresses of its own.
pub fn guards<'a>(
    footprints: impl Iterator<Item = &'a FrontendSummary> + Clone,
    local: &BTreeSet<IpAddr>,
    this: &NodeView,
) -> HostFilters {
    let with_own_sockets = footprints.clone().flat_map(|footprint| {
        let protocol = footprint.frontend.protocol;
        let socket =
            move |it: &SocketAddr| Frontend { address: it.ip(), port: it.port(), protocol };
        footprint.own_sockets.iter().map(move |it| (socket(it), footprint))
    });
    // A backend may listen at all of the host's addresses.
    let listened =
        BTreeSet::from_iter(with_own_sockets.clone().map(|(it, _)| (it.protocol, it.port)));

    let mut guards = HostFilters::new();
    for &FrontendSummary { frontend, reach, ref filter, .. } in footprints {
        let Some(filter) = filter else { continue };
        let (vip, mut guard) = (frontend.address, HostFilter::default());
        if local.contains(&vip) {
            // The host's own processes dial it from that very address.
            let is_admitted = this
                .node
                .internal
                .iter()
                .chain(&this.network.addresses)
                .any(|&own| !own.is_loopback() && filter.admits(own));
            guard.hosts.extend(is_admitted.then_some(vip));
        } else if reach == Reach::Node
            && this.has_address(vip)
            && listened.contains(&(frontend.protocol, frontend.port))
        {
            guard.is_node_address = true;
        } else {
            continue;
        }
        guard.filters.insert(filter.clone());
        guards.insert(frontend, guard);
    }

    // Other frontends deliver their own clients to such a socket, some under their VIP.
    for (socket, footprint) in with_own_sockets.filter(|(socket, it)| *socket != it.frontend) {
        match (guards.get_mut(&socket), &footprint.filter) {
            (Some(guard), Some(filter)) => {
                guard.filters.insert(filter.clone());
                let is_a_source = footprint.reach != Reach::Node || footprint.hides_behind_vip;
                guard.hosts.extend(is_a_source.then_some(footprint.frontend.address));
            }
            (Some(_), None) => drop(guards.remove(&socket)),
            (None, _) => {}
        }
    }
    guards
}
