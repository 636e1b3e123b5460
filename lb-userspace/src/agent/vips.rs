//! Settles what each VIP is to this node: owned or not, and an address of the host's or not.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use lb_common::maps::Vip;

use super::reconcile::Agent;
use crate::{
    dataplane::{announce::Announcement, netlink::nat::Redirects},
    model::{Frontend, Host},
    plan::{self, FrontendSummary, HostFilters, Reach},
};

impl Agent {
    /// The VIPs that have a frontend in the kernel.
    pub(super) fn vips(&self) -> BTreeMap<IpAddr, Reach> {
        self.services.footprints().map(|it| (it.frontend.address, it.reach)).collect()
    }

    /// Those that a backend on this node is handed as destination.
    pub(super) fn local_vips(&self) -> BTreeSet<IpAddr> {
        let needed = self.services.footprints().filter(|it| it.needs_local_vip);
        needed.map(|it| it.frontend.address).collect()
    }

    pub(super) fn guards(&self, local: &BTreeSet<IpAddr>) -> HostFilters {
        let cluster = &self.state.cluster;
        plan::guards(self.services.footprints(), local, &cluster.nodes[&cluster.this])
    }

    /// Where this host's requests to its own addresses must go instead. A backend's socket is
    /// spared, or neither our probes nor the kubelet's would reach it.
    pub(super) fn redirects(&self, host: &Host) -> Redirects {
        let own = BTreeSet::from_iter(host.own_addresses().map(|(address, _)| address));
        let backends =
            BTreeSet::from_iter(self.services.footprints().flat_map(|it| {
                it.own_sockets.iter().map(|&socket| (socket, it.frontend.protocol))
            }));
        let redirect = |&FrontendSummary { frontend, stand_in, .. }: &FrontendSummary| {
            let address = stand_in?;
            let is_wanted = own.contains(&frontend.address)
                && self.datapath.frontends.has(Frontend { address, ..frontend })
                && !backends.contains(&(frontend.socket(), frontend.protocol));
            is_wanted.then_some((frontend, address))
        };
        self.services.footprints().filter_map(redirect).collect()
    }

    pub(super) fn write_vips(
        &mut self,
        host: &Host,
        vips: &BTreeMap<IpAddr, Reach>,
        claims: &BTreeMap<IpAddr, Announcement>,
        local: &BTreeSet<IpAddr>,
    ) -> Result<()> {
        // kube-proxy's IPVS mode gives VIPs to every host, and each would answer ARP for them.
        let held: BTreeSet<_> =
            host.devices.values().flat_map(|device| &device.addresses).collect();
        let relays = self.relays();
        let filtered = self.services.footprints().filter(|it| it.filter.is_some());
        let filtered = BTreeSet::from_iter(filtered.map(|it| it.frontend.address));
        let entry = |vip, reach| Vip {
            answer_on: claims.get(vip).map(|claim| claim.device).unwrap_or_default(),
            term: claims.get(vip).map(|claim| claim.bid.term()).unwrap_or_default(),
            is_local: (reach != Reach::Node && (local.contains(vip) || held.contains(vip))).into(),
            is_node_address: (reach == Reach::Node).into(),
            is_stand_in: (reach == Reach::StandIn).into(),
            is_relayed: relays.contains_key(vip).into(),
            is_filtered: filtered.contains(vip).into(),
            zero: [0; 3],
            relay: relays.get(vip).copied().unwrap_or_default(),
        };
        self.datapath
            .vips
            .set(&vips.iter().map(|(vip, &reach)| (*vip, entry(vip, reach))).collect())
    }
}
