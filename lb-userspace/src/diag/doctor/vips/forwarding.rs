//! Finds the nodes that would have to forward packets to a backend, and do not.
//!
//! That takes no probe, so it holds on a single node too, and for UDP, where silence proves nothing.

use std::collections::{BTreeMap, BTreeSet};

use lb_common::net::Family;

use crate::{
    api::{
        NodeInfo,
        status::{Backend, Status},
    },
    diag::doctor::{FORWARDING, Finding, nodes::Nodes},
    model::Frontend,
    plan::FORWARDING_SETTINGS,
};

/// With the frontends that suffer.
pub fn check(nodes: &Nodes, status: &Status) -> (Vec<Finding>, BTreeSet<Frontend>) {
    let (mut findings, mut cut_off) = (BTreeMap::new(), BTreeSet::new());
    for (&node, NodeInfo { addresses, forwards, .. }) in &nodes.infos {
        for (service, it) in status.frontends() {
            let family = Family::of(it.frontend.address).index();
            if forwards.is_none_or(|forwards| forwards[family]) {
                continue;
            }
            // A plain server's backend node is the entry node.
            let entry = it.owner.as_deref().or(it.lender.as_deref());
            let is_entry =
                entry.map_or(!service.excluded_nodes.contains(node), |entry| entry == node);
            let is_beyond = |backend: &&Backend| {
                let is_backend_node =
                    if backend.node.is_empty() { is_entry } else { backend.node == node };
                is_backend_node && backend.in_rotation && !addresses.contains(&backend.address)
            };
            let Some(backend) = it.targets().iter().find(is_beyond) else { continue };
            let (frontend, backend) = (it.frontend, backend.socket());
            cut_off.insert(frontend);
            findings.entry((node, family)).or_insert_with(|| {
                FORWARDING.failure(
                    format!("it is off on {node}, so {frontend} does not reach backend {backend}"),
                    format!("set {} to 1 on every node", FORWARDING_SETTINGS[family]),
                )
            });
        }
    }
    (findings.into_values().collect(), cut_off)
}
