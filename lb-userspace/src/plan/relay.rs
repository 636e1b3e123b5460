//! Chooses the node that sends from a VIP on this one's behalf, where only entry nodes may.

use std::net::IpAddr;

use super::{Cluster, NodeView, Reach};

/// `takes` tells whether a node takes any of the VIP's traffic from outside. With `None`, this node
/// can only try by itself.
pub fn relay<'a>(
    vip: IpAddr,
    reach: Reach,
    owner: Option<&'a str>,
    takes: impl Fn(&str) -> bool,
    cluster: &'a Cluster,
) -> Option<&'a str> {
    let mut nodes = cluster.nodes.iter().map(|(name, node)| (name.as_str(), node));
    match reach {
        Reach::Layer2 => owner,
        Reach::Node => nodes.find(|(_, node)| node.has_address(vip)).map(|(name, _)| name),
        Reach::Routed if takes(&cluster.this) => Some(&cluster.this),
        // Any entry node will do, so nodes need not agree, and spread themselves over them.
        Reach::Routed => {
            let able = nodes.clone().filter(|(name, node)| node.alive && takes(name));
            // One without an agent may not know the frontend.
            let fitness = |node: &NodeView| (node.agent_alive && node.is_ready, !node.is_draining);
            let best = able.clone().map(|(_, node)| fitness(node)).max()?;
            let able: Vec<_> = able.filter(|(_, node)| fitness(node) == best).collect();
            let before = nodes.take_while(|(name, _)| **name != *cluster.this);
            let position = before.filter(|(name, _)| !takes(name)).count();
            able.get(position.checked_rem(able.len())?).map(|(name, _)| *name)
        }
        Reach::StandIn => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::NodeName;

    /// The relay of each node, for a VIP that is routed to n1 and n3.
    fn relays(cluster: &Cluster) -> String {
        let of = |this: &NodeName| {
            let cluster = Cluster { this: this.clone(), ..cluster.clone() };
            let takes = |node: &str| ["n1", "n3"].contains(&node);
            let vip = [203, 0, 113, 1].into();
            relay(vip, Reach::Routed, None, takes, &cluster).unwrap_or("-").to_owned()
        };
        cluster.nodes.keys().map(of).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn entry_nodes_of_a_routed_vip_reply_by_themselves_and_share_the_others() {
        let mut cluster = Cluster::example(4);
        assert_eq!(relays(&cluster), "n1 n1 n3 n3");
        cluster.nodes.get_mut("n1").unwrap().is_draining = true;
        assert_eq!(relays(&cluster), "n1 n3 n3 n3");
        cluster.nodes.get_mut("n3").unwrap().alive = false;
        assert_eq!(relays(&cluster), "n1 n1 n3 n1");
        cluster.nodes.get_mut("n1").unwrap().alive = false;
        assert_eq!(relays(&cluster), "n1 - n3 -");
    }
}
