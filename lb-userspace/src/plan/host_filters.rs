//! Finds the frontends that this host's own stack would serve, and whom it may serve there.
//!
//! The programs filter what passes their hooks. But a socket at one of the host's addresses also
//! gets packets from devices that have none, such as a VPN's or the loopback, and from tunnels that
//! the kernel unpacks. Netfilter sees them all.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{FrontendSummary, NodeView, Reach};
use crate::{model::Frontend, policy::Filter};

/// Whom a socket of the host's may talk to.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostFilter {
    /// The clients that any of these allows.
    pub filters: BTreeSet<Filter>,
    /// And these, which stand for a client that has been allowed already.
    pub hosts: BTreeSet<IpAddr>,
    /// It is at the node's own address, which health checks and ClusterIPs lead to as well.
    pub is_node_address: bool,
}

pub type HostFilters = BTreeMap<Frontend, HostFilter>;

pub(super) fn host_filters(summaries: &[&FrontendSummary], this: &NodeView) -> HostFilters {
    let local = summaries.iter().filter(|it| it.needs_local_vip);
    let local = BTreeSet::from_iter(local.map(|it| it.frontend.address));
    let with_own_sockets =
        summaries.iter().flat_map(|summary| summary.own_backends().map(move |it| (it, summary)));
    // A backend may listen at all of the host's addresses.
    let listened =
        BTreeSet::from_iter(with_own_sockets.clone().map(|(it, _)| (it.protocol, it.port)));

    let mut by_socket = HostFilters::new();
    for &&FrontendSummary { frontend, reach, ref filter, .. } in summaries {
        let Some(filter) = filter else { continue };
        let (vip, mut host_filter) = (frontend.address, HostFilter::default());
        if local.contains(&vip) {
            // The host's own processes dial it from that very address.
            let mut own = this.node.internal.iter().chain(&this.network.addresses);
            let is_allowed = own.any(|&own| !own.is_loopback() && filter.admits(own));
            host_filter.hosts.extend(is_allowed.then_some(vip));
        } else if reach == Reach::Node
            && this.has_address(vip)
            && listened.contains(&(frontend.protocol, frontend.port))
        {
            host_filter.is_node_address = true;
        } else {
            continue;
        }
        host_filter.filters.insert(filter.clone());
        by_socket.insert(frontend, host_filter);
    }

    // Other frontends deliver their own clients to such a socket, some under their VIP.
    for (socket, summary) in with_own_sockets.filter(|(socket, it)| *socket != it.frontend) {
        match (by_socket.get_mut(&socket), &summary.filter) {
            (Some(host_filter), Some(filter)) => {
                host_filter.filters.insert(filter.clone());
                let is_a_source = summary.reach != Reach::Node || summary.hides_behind_vip;
                host_filter.hosts.extend(is_a_source.then_some(summary.frontend.address));
            }
            (Some(_), None) => drop(by_socket.remove(&socket)),
            (None, _) => {}
        }
    }
    by_socket
}
