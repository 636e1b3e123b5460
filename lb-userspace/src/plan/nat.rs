//! Decides what the host's nftables must do: SNAT, DNAT of the host's own requests, and filtering.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{FrontendSummary, HostFilters, NodeView, Reach, host_filters::host_filters};
use crate::model::Frontend;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NatRules {
    /// The programs mark some packets for SNAT, or to be exempt from it.
    pub needs_snat: bool,
    /// The frontends at the host's own addresses, each with the stand-in that the host's own
    /// requests go to.
    pub redirects: BTreeMap<Frontend, IpAddr>,
    pub host_filters: HostFilters,
}

impl FrontendSummary {
    /// Whether it bears on [`NatRules::for_the_host`].
    pub fn touches_the_host(&self) -> bool {
        let is_a_nodes = matches!(self.reach, Reach::Node | Reach::StandIn);
        is_a_nodes || self.needs_local_vip || !self.own_sockets.is_empty()
    }
}

impl NatRules {
    /// `summaries` are those of each VIP at which some frontend touches the host.
    pub fn for_the_host(summaries: &[&FrontendSummary], this: &NodeView) -> Self {
        let installed = BTreeSet::from_iter(summaries.iter().map(|it| it.frontend));
        // A backend's socket is spared, or neither our health checks nor the kubelet's would reach it.
        let backends = BTreeSet::from_iter(summaries.iter().flat_map(|it| it.own_backends()));
        let redirect = |&&FrontendSummary { frontend, stand_in, .. }: &&FrontendSummary| {
            let address = stand_in?;
            let is_wanted = this.network.addresses.contains(&frontend.address)
                && installed.contains(&Frontend { address, ..frontend })
                && !backends.contains(&frontend);
            is_wanted.then_some((frontend, address))
        };
        Self {
            needs_snat: false,
            redirects: summaries.iter().filter_map(redirect).collect(),
            host_filters: host_filters(summaries, this),
        }
    }
}
