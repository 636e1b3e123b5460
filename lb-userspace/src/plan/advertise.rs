//! Decides which nodes ask the routers for a routed VIP's traffic, and how strongly.
//!
//! A dead agent cannot withdraw its routes, and the kernel has no lease for them. So the live agents
//! beat it: they give their own routes a better metric, which BGP carries as MED. While no agent
//! lives nobody is beaten, and traffic goes on.

use serde::{Deserialize, Serialize};

use super::{Cluster, NodeView, Placement};
use crate::model::NodeName;

/// The metric of a route that beats nobody.
const USUAL_METRIC: u8 = 100;

/// Whether no live agent's node is fitter than this one for an address with these frontends. So a
/// node that drains, or has no backend under `Local`, steps in only when nobody else would.
pub fn advertises(placements: &[&Placement], cluster: &Cluster) -> bool {
    let priority = |(name, node): (&NodeName, &NodeView)| {
        let taken =
            placements.iter().filter(|it| !it.has_no_backend && !it.excluded_nodes.contains(name));
        let preferred = placements.iter().filter(|it| it.preferred.contains(name));
        (taken.count(), preferred.count(), !node.is_draining)
    };
    let others =
        cluster.peers().filter(|(_, node)| node.alive && node.agent_alive && node.is_ready);
    let own = cluster.nodes.get_key_value(&cluster.this).map(priority);
    own.is_some_and(|own @ (taken, ..)| taken > 0 && others.map(priority).all(|other| other <= own))
}

/// How many steps better than usual a route's metric is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Level(u8);

impl Level {
    pub fn of_metric(metric: u32) -> Self {
        Self(u8::try_from(metric).map_or(0, |metric| USUAL_METRIC.saturating_sub(metric)))
    }

    /// Never zero, which IPv6 takes for its default of 1024.
    pub fn metric(self) -> u32 {
        USUAL_METRIC.saturating_sub(self.0).max(1).into()
    }
}

/// What an agent tells its peers about its routes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutePreference {
    /// The level of those in its kernel, where they stay if it dies.
    pub held: Level,
    /// The level that beats every node which it finds without an agent.
    pub needed: Level,
}

impl RoutePreference {
    /// `unattended` are the last preferences of the nodes with no agent at work.
    pub fn new(held: Level, unattended: impl Iterator<Item = Self>) -> Self {
        let needed = unattended.map(|last| Level(last.held.0.saturating_add(1))).max();
        Self { held, needed: needed.unwrap_or_default() }
    }

    /// The live agents all take the highest that any needs. One that alone misses a peer would
    /// otherwise draw all traffic to itself.
    pub fn level(self, live: impl Iterator<Item = Self>) -> Level {
        live.map(|preference| preference.needed).fold(self.needed, Level::max)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The nodes that advertise an address with one frontend, each by its own view.
    fn advertisers(cluster: &Cluster, excluded_nodes: &[&str], preferred: &[&str]) -> String {
        let set = |nodes: &[&str]| BTreeSet::from_iter(nodes.iter().map(|&node| node.into()));
        let placement = Placement {
            excluded_nodes: set(excluded_nodes).into(),
            preferred: set(preferred),
            ..Placement::default()
        };
        let live = cluster.nodes.iter().filter(|(_, node)| node.agent_alive).map(|(name, _)| name);
        let seen_from = |this: &NodeName| Cluster { this: this.clone(), ..cluster.clone() };
        Vec::from_iter(
            live.filter(|this| advertises(&[&placement], &seen_from(this))).map(|it| &**it),
        )
        .join(" ")
    }

    #[test]
    fn every_node_advertises_that_is_not_barred() {
        let cluster = Cluster::example(3);
        assert_eq!(advertisers(&cluster, &[], &[]), "n1 n2 n3");
        assert_eq!(advertisers(&cluster, &["n2"], &[]), "n1 n3");
        assert_eq!(advertisers(&cluster, &["n1", "n2", "n3"], &[]), "");
    }

    #[test]
    fn under_the_local_policy_others_step_in_only_for_a_dead_agent() {
        let mut cluster = Cluster::example(3);
        assert_eq!(advertisers(&cluster, &[], &["n2"]), "n2");
        cluster.nodes.get_mut("n2").unwrap().agent_alive = false;
        assert_eq!(advertisers(&cluster, &[], &["n2"]), "n1 n3");
    }

    #[test]
    fn a_draining_node_advertises_only_what_no_other_can() {
        let mut cluster = Cluster::example(3);
        cluster.nodes.get_mut("n1").unwrap().is_draining = true;
        assert_eq!(advertisers(&cluster, &[], &[]), "n2 n3");
        assert_eq!(advertisers(&cluster, &[], &["n1", "n2"]), "n2");
        assert_eq!(advertisers(&cluster, &[], &["n1"]), "n1");
        assert_eq!(advertisers(&cluster, &["n2", "n3"], &[]), "n1");
    }

    fn holding(metric: u32) -> RoutePreference {
        RoutePreference { held: Level::of_metric(metric), ..RoutePreference::default() }
    }

    fn metric(unattended: &[RoutePreference], live: &[RoutePreference]) -> u32 {
        RoutePreference::new(Level::default(), unattended.iter().copied())
            .level(live.iter().copied())
            .metric()
    }

    #[test]
    fn the_live_beat_the_dead_and_not_each_other() {
        assert_eq!(metric(&[], &[holding(98)]), 100);
        assert_eq!(metric(&[holding(100)], &[holding(99)]), 99);
        assert_eq!(metric(&[holding(100), holding(99)], &[]), 98);
        assert_eq!(
            metric(&[RoutePreference { held: Level(u8::MAX), ..RoutePreference::default() }], &[]),
            1
        );
    }

    #[test]
    fn agents_agree_though_only_one_misses_a_peer() {
        let suspicious = RoutePreference::new(Level::default(), [holding(100)].into_iter());
        assert_eq!(metric(&[], &[suspicious]), 99);
    }
}
