//! Settles which VIPs' replies go back through an entry node, and through which.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::maps::NodeId;

use super::reconcile::Agent;
use crate::{
    model::{AddressPool, Replies},
    plan::{self, FrontendSummary, Reach},
};

fn is_relayed(pool: &AddressPool) -> bool {
    pool.replies == Replies::EntryNode
}

impl Agent {
    pub(super) fn has_relays(&self) -> bool {
        self.services.rules().pools.iter().any(|pool| is_relayed(pool))
    }

    pub(super) fn relays(&self) -> BTreeMap<IpAddr, NodeId> {
        let asks = |it: &FrontendSummary| {
            self.services.rules().pools_of(it.frontend.address).any(is_relayed)
        };
        let mut vips: BTreeMap<IpAddr, (Reach, Vec<&BTreeSet<String>>)> = BTreeMap::new();
        let entries = self.has_relays().then(|| self.services.entries.values());
        for all in entries.into_iter().flatten().map(|entry| &entry.footprints) {
            // A stand-in is in no pool, and goes with the addresses that it stands for.
            let goes_along =
                |it: &FrontendSummary| it.reach == Reach::StandIn && all.iter().any(asks);
            for it in all.iter().filter(|it| asks(it) || goes_along(it)) {
                vips.entry(it.frontend.address)
                    .or_insert((it.reach, Vec::new()))
                    .1
                    .push(&it.barred);
            }
        }
        let relay = |(vip, (reach, barred)): (IpAddr, (_, Vec<&BTreeSet<String>>))| {
            let owner = self.state.owners.get(&vip).and_then(Option::as_deref);
            let takes = |node: &str| barred.iter().any(|barred| !barred.contains(node));
            let relay = plan::relay(vip, reach, owner, takes, &self.state.cluster);
            (vip, relay.map_or(NodeId::THIS, |node| self.datapath.nodes.id(node)))
        };
        vips.into_iter().map(relay).collect()
    }
}
