//! Decides whether a node may claim addresses while the nodes' cluster keys differ.

use std::{cmp::Ordering, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::model::NodeName;

/// Whether the other agents accept this one's key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acceptance {
    /// Most do, or none with another key is heard.
    #[default]
    Accepted,
    /// As many have another key. Neither side can tell that it is right, so each keeps the addresses
    /// that it has and takes no more.
    Tied,
    /// It is to claim nothing.
    Rejected,
}

impl Acceptance {
    /// Whether this node may own an address, or export a route to it.
    pub fn allows(self, has_it_already: bool) -> bool {
        self == Self::Accepted || (self == Self::Tied && has_it_already)
    }
}

/// For as long as a node with another key is at work, whether each node has had this one's.
///
/// A node that falls silent stays on its side. Otherwise a death would leave the majority tied, and
/// unable to take over from the dead node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyQuorum(BTreeMap<NodeName, bool>);

impl KeyQuorum {
    /// The other side's datapaths `may_answer` for VIPs even if its agents are silent. Returns
    /// whether anything has changed.
    pub fn follow(&mut self, cluster: &Cluster, may_answer: bool) -> bool {
        let sides = cluster.nodes.iter().filter_map(|(name, node)| {
            let heard = (node.agent_alive || node.has_another_key).then_some(node.agent_alive);
            Some((name.clone(), heard.or(self.0.get(name).copied())?))
        });
        let mut next = Self(sides.collect());
        let is_at_work = may_answer || cluster.nodes.values().any(|node| node.has_another_key);
        if !is_at_work || next.0.values().all(|&has_ours| has_ours) {
            next.0.clear();
        }
        std::mem::replace(self, next) != *self
    }

    pub fn has_another_key(&self, node: &str) -> bool {
        self.0.get(node) == Some(&false)
    }

    /// Whether this side keeps a VIP that both sides of a tie answer for. One has the first node.
    pub fn prevails(&self) -> bool {
        self.0.values().next() == Some(&true)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn acceptance(&self) -> Acceptance {
        let ours = self.0.values().filter(|&&has_ours| has_ours).count();
        match ours.cmp(&(self.0.len() - ours)) {
            Ordering::Less => Acceptance::Rejected,
            Ordering::Equal if !self.is_empty() => Acceptance::Tied,
            _ => Acceptance::Accepted,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Acceptance::*, *};

    /// Each view has a letter for each of the other nodes: `o` for our key, `x` for another, and `-`
    /// for silence.
    fn after(views: &[&str]) -> Acceptance {
        let mut quorum = KeyQuorum::default();
        for view in views {
            let mut cluster = Cluster::example(view.len() as u8 + 1);
            for (node, letter) in cluster.nodes.values_mut().skip(1).zip(view.chars()) {
                (node.agent_alive, node.has_another_key) = (letter == 'o', letter == 'x');
            }
            quorum.follow(&cluster, false);
        }
        quorum.acceptance()
    }

    #[test]
    fn the_larger_side_is_accepted() {
        let views = ["oo", "--", "ox", "xx", "x", "oxx"];
        assert_eq!(
            views.map(|it| after(&[it])),
            [Accepted, Accepted, Accepted, Rejected, Tied, Tied]
        );
    }

    #[test]
    fn a_death_changes_neither_side() {
        assert_eq!([after(&["ox", "-x"]), after(&["xx", "-x"])], [Accepted, Rejected]);
    }

    #[test]
    fn a_node_that_was_silent_before_the_keys_differed_is_on_no_side() {
        assert_eq!(after(&["oo", "-o", "-x"]), Tied);
        assert_eq!(after(&["xx", "--"]), Accepted);
    }
}
