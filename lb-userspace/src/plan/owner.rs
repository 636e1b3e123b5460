//! Chooses the one node that answers for a VIP on its subnet.

use std::{collections::BTreeSet, net::IpAddr};

use lb_common::hash::Hasher;

use super::Cluster;

/// What one frontend asks of its address's owner.
#[derive(Default)]
pub struct Wish<'a> {
    /// The nodes that must take none of its traffic.
    pub barred: Option<&'a BTreeSet<String>>,
    /// Under the `Local` policy, the nodes with a backend. If none of them can answer, another
    /// does: connections may still be draining, and a refusal is better than silence.
    pub preferred: BTreeSet<&'a str>,
}

/// A node's rank for a VIP. Nodes that agree on who is alive agree on the highest, with no message
/// (rendezvous hashing).
pub(super) fn rank(vip: IpAddr, node: &str) -> u64 {
    let start = Hasher::default().addr(&vip.into());
    node.bytes().fold(start, |hash, byte| hash.word(byte.into())).finish()
}

/// `wishes` are those of all frontends at `vip`.
pub fn elect<'a>(vip: IpAddr, wishes: &[Wish], cluster: &'a Cluster) -> Option<&'a str> {
    let merit = |node: &'a str| {
        let takes = |wish: &&Wish| wish.barred.is_none_or(|barred| !barred.contains(node));
        let preferred = wishes.iter().filter(|wish| wish.preferred.contains(node)).count();
        (wishes.iter().filter(takes).count(), preferred, rank(vip, node), node)
    };
    let able =
        cluster.able_to_answer(vip).into_iter().filter(|(_, node)| node.alive && node.agent_alive);
    able.map(|(name, _)| merit(name)).max().filter(|&(taken, ..)| taken > 0).map(|(.., node)| node)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owners(preferred: &[&str], cluster: &Cluster) -> Vec<String> {
        let wishes = [Wish { barred: None, preferred: preferred.iter().copied().collect() }];
        (100..=250)
            .map(|n| elect([192, 0, 2, n].into(), &wishes, cluster).unwrap().into())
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
        assert!(owners(&["n3"], &cluster).iter().all(|owner| owner == "n3"));
        assert_eq!(owners(&["gone"], &cluster), owners(&[], &cluster));
    }

    #[test]
    fn off_the_subnet_any_node_with_a_link_may_own() {
        let mut cluster = Cluster::example(2);
        let owner = |cluster: &Cluster| {
            elect([203, 0, 113, 1].into(), &[Wish::default()], cluster).map(str::to_owned)
        };
        for _ in 0..2 {
            let cut_off = owner(&cluster).unwrap();
            cluster.nodes.get_mut(&cut_off).unwrap().network.subnets.clear();
        }
        assert_eq!(owner(&cluster), None);
    }

    /// A change here gives an address two owners in a cluster of mixed releases.
    #[test]
    fn golden() {
        assert_eq!(owners(&[], &Cluster::example(3))[..8].join(" "), "n2 n2 n1 n2 n1 n3 n3 n1");
    }
}
