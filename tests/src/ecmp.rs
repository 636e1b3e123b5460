//! A static multipath route on the router.

use std::net::IpAddr;

use crate::Lab;

/// Addresses, protocol and ports. The kernel's usual policy for layer 4 would take the hash that
/// the client's socket made up, which no wire carries.
const FIVE_TUPLE: &str = "0x37";

impl Lab {
    /// Has the router spread the flows to `vips` over the nodes with these indexes.
    pub fn spread_over(&self, vips: &[IpAddr], nodes: impl IntoIterator<Item = usize>) {
        for family in ["ipv4", "ipv6"] {
            self.router.sysctl(&format!("{family}/fib_multipath_hash_fields"), FIVE_TUPLE);
            self.router.sysctl(&format!("{family}/fib_multipath_hash_policy"), "3");
        }
        let nodes: Vec<_> = nodes.into_iter().map(|node| &self.nodes[node]).collect();
        let route = |&vip: &IpAddr| {
            let hops = nodes.iter().map(|node| format!(" nexthop via {}", node.address_like(vip)));
            format!("route replace {vip}{}\n", hops.collect::<String>())
        };
        self.router.ip(&vips.iter().map(route).collect::<String>());
    }
}
