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
    pub fn admits(self, has_it_already: bool) -> bool {
        self == Self::Accepted || (self == Self::Tied && has_it_already)
    }
}

/// For as long as an agent with another key is heard, whether each node has had this one's.
///
/// A node that falls silent stays on its side. Otherwise a death would leave the majority tied, and
/// unable to take over from the dead node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyQuorum(BTreeMap<NodeName, bool>);

impl KeyQuorum {
    /// Returns whether anything has changed.
    pub fn follow(&mut self, cluster: &Cluster) -> bool {
        let keys_differ = cluster.nodes.values().any(|node| node.has_another_key);
        let sides = cluster.nodes.iter().filter(|_| keys_differ).filter_map(|(name, node)| {
            let heard = (node.agent_alive || node.has_another_key).then_some(node.agent_alive);
            Some((name.clone(), heard.or(self.0.get(name).copied())?))
        });
        let next = Self(sides.collect());
        std::mem::replace(self, next) != *self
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
            quorum.follow(&cluster);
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
