//! Chooses the one node that answers for a VIP on its subnet.

use std::{collections::BTreeSet, net::IpAddr};

use lb_common::hash::Hasher;

use super::Cluster;

/// Nodes that agree on who is alive agree on the owner, with no message (rendezvous hashing).
///
/// Each of `preferred` is the set of nodes with a backend of a Service that has this address and
/// the `Local` policy. If none of them can answer, another does: connections may still be
/// draining, and a refusal is better than silence.
pub fn elect<'a>(
    vip: IpAddr,
    preferred: &[BTreeSet<&str>],
    cluster: &'a Cluster,
) -> Option<&'a str> {
    let rank = |node: &&str| {
        let services = preferred.iter().filter(|nodes| nodes.contains(node)).count();
        let hash = node
            .bytes()
            .fold(Hasher::default().addr(&vip.into()), |hash, byte| hash.word(byte.into()));
        (services, hash.finish())
    };
    let able = cluster
        .nodes
        .iter()
        .filter(|(_, node)| node.alive && node.agent_alive && node.is_connected_to(vip));
    able.map(|(name, _)| name.as_str()).max_by_key(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owners(preferred: &[BTreeSet<&str>], cluster: &Cluster) -> Vec<String> {
        (100..=250)
            .map(|n| elect([192, 0, 2, n].into(), preferred, cluster).unwrap().into())
            .collect()
    }

    #[test]
    fn addresses_are_spread_and_only_a_dead_agents_move() {
        let mut cluster = Cluster::example(3);
        let before = owners(&[], &cluster);
        for node in cluster.nodes.keys() {
            assert!(before.iter().filter(|owner| *owner == node).count() > 30);
        }
        cluster.nodes.get_mut("n2").unwrap().agent_alive = false;
        let after = owners(&[], &cluster);
        assert!(
            before.iter().zip(&after).all(|(before, after)| (before == after) != (before == "n2"))
        );
    }

    #[test]
    fn under_the_local_policy_a_node_with_a_backend_owns() {
        let cluster = Cluster::example(3);
        assert!(owners(&[["n3"].into()], &cluster).iter().all(|owner| owner == "n3"));
        assert_eq!(owners(&[[].into()], &cluster), owners(&[], &cluster));
    }

    #[test]
    fn a_routed_address_has_no_owner() {
        assert_eq!(elect([203, 0, 113, 1].into(), &[], &Cluster::example(3)), None);
    }

    /// A change here gives an address two owners in a cluster of mixed releases.
    #[test]
    fn golden() {
        assert_eq!(owners(&[], &Cluster::example(3))[..8].join(" "), "n2 n2 n1 n2 n1 n3 n3 n1");
    }
}
