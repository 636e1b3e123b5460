//! Settles what each VIP is to this node: who owns it, and which routes, addresses and rules it has.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::{replace, take},
    net::IpAddr,
    sync::Arc,
};

use lb_common::{
    net::IfIndex,
    wire::claim::{NodeHash, SigningKey, Term},
};

use super::{services::Services, set_contains};
use crate::{
    cluster::Peers,
    election::{self, Election, ElectionInput, OwnedVips, QuorumState},
    model::{ExportedRoute, Host, NodeName},
    plan::{
        self, Acceptance, Announcement, Changes, Cluster, DesiredState, DesiredVip,
        FrontendSummary, Links, NatRules, Placement, Reach,
    },
};

/// All that bears on every VIP. Beside it, one depends only on its own Services and claims, and on
/// whether the host has it.
#[derive(Default, PartialEq)]
pub struct Topology {
    /// With no device but the uplinks.
    pub host: Host,
    pub links: Links,
    pub unattached: BTreeSet<IfIndex>,
    pub cluster: Arc<Cluster>,
    pub is_isolated: bool,
    pub acceptance: Acceptance,
    pub signing_key: SigningKey,
    pub route_table: u32,
    pub route_metric: u32,
}

#[derive(Default)]
pub struct Vips {
    pub election: Election,
    /// Those that the next [`Self::refresh`] decides again.
    pub dirty: BTreeSet<IpAddr>,
    topology: Topology,
    has_new_topology: bool,
    /// The placement of a Service that only other nodes serve.
    elsewhere: Placement,
    /// While as many nodes have another key as this one's, the VIPs that it owned as that began.
    pub kept_in_a_tie: Option<BTreeSet<IpAddr>>,
    has_elected: bool,
    exported: BTreeSet<IpAddr>,
    host_addresses: BTreeSet<IpAddr>,
    /// Those with a frontend that needs rules on the host, SNAT, or an exemption from the CNI's.
    on_host: BTreeSet<IpAddr>,
    masquerading: BTreeSet<IpAddr>,
    exempting: BTreeSet<IpAddr>,
}

impl Vips {
    pub fn new(
        owned: OwnedVips,
        kept_in_a_tie: Option<BTreeSet<IpAddr>>,
        exported: BTreeSet<IpAddr>,
    ) -> Self {
        let (election, dirty) = (Election::new(owned), exported.clone());
        Self { election, dirty, kept_in_a_tie, exported, ..Self::default() }
    }

    /// kube-proxy's IPVS mode gives every VIP to the host, so there may be many thousands.
    pub fn set_host_addresses(&mut self, host: &Host) {
        let addresses =
            host.devices.values().flat_map(|device| &device.addresses).copied().collect();
        self.dirty.extend(self.host_addresses.symmetric_difference(&addresses));
        self.host_addresses = addresses;
    }

    pub fn set_topology(&mut self, topology: Topology) {
        self.has_new_topology |= topology != self.topology;
        self.elsewhere.excluded_nodes = Arc::new([topology.cluster.this.clone()].into());
        self.topology = topology;
    }

    /// Returns whether there is news of what this node owns, or may own.
    pub fn refresh(
        &mut self,
        services: &Services,
        peers: &Peers,
        term: Term,
        desired: &mut DesiredState,
        changes: &mut Changes,
    ) -> bool {
        let (mut dirty, has_new_topology) =
            (take(&mut self.dirty), take(&mut self.has_new_topology));
        let mut has_news = false;
        if has_new_topology {
            dirty.extend(desired.vips.keys());
            has_news = self.follow_tie();
        }
        if has_new_topology || !dirty.is_empty() {
            has_news |= self.elect(&dirty, services, peers, term);
        }

        let (names, mut has_new_rules) = (self.names(&dirty), has_new_topology);
        for vip in dirty {
            let frontends = Vec::from_iter(services.installed_at(vip));
            let is_on_host = frontends.iter().any(|it| it.touches_the_host());
            has_new_rules |= is_on_host || self.on_host.contains(&vip);
            set_contains(&mut self.on_host, vip, is_on_host);
            set_contains(&mut self.masquerading, vip, frontends.iter().any(|it| it.masquerades));
            set_contains(&mut self.exempting, vip, frontends.iter().any(|it| it.exempts));

            let owner = self.election.owner(vip).and_then(|hash| names.get(&hash).cloned());
            let new = self.decide(vip, &frontends, owner, services);
            set_contains(&mut self.exported, vip, new.iter().any(|it| it.export.is_some()));
            if desired.vips.get(&vip) != new.as_ref() {
                changes.vips.insert(vip);
                match new {
                    Some(new) => desired.vips.insert(vip, new),
                    None => desired.vips.remove(&vip),
                };
            }
        }

        if has_new_rules {
            let summaries = self.on_host.iter().flat_map(|&vip| services.installed_at(vip));
            let Cluster { this, nodes, .. } = &*self.topology.cluster;
            let rules = NatRules::for_the_host(&Vec::from_iter(summaries), &nodes[this]);
            let rules = NatRules { needs_snat: desired.nat.needs_snat, ..rules };
            changes.nat |= replace(&mut desired.nat, rules) != desired.nat;
        }
        let has_pods = !desired.node.links.pods.is_empty();
        let needs_snat = !self.masquerading.is_empty() || (has_pods && !self.exempting.is_empty());
        changes.nat |= replace(&mut desired.nat.needs_snat, needs_snat) != needs_snat;
        has_news
    }

    /// Returns whether [`Self::kept_in_a_tie`] has changed.
    fn follow_tie(&mut self) -> bool {
        // What an earlier agent owned before the tie may have had another owner since.
        let has_elected = replace(&mut self.has_elected, true);
        let owned = || self.election.owned().into_keys().filter(|_| has_elected).collect();
        let is_tied = self.topology.acceptance == Acceptance::Tied;
        let kept = is_tied.then(|| self.kept_in_a_tie.clone().unwrap_or_else(owned));
        replace(&mut self.kept_in_a_tie, kept) != self.kept_in_a_tie
    }

    fn elect(
        &mut self,
        vips: &BTreeSet<IpAddr>,
        services: &Services,
        peers: &Peers,
        term: Term,
    ) -> bool {
        let Topology { cluster, is_isolated, acceptance, .. } = &self.topology;
        let input = |vip| {
            let placements = placements(services, vip, Reach::Layer2, &self.elsewhere)?;
            let mut candidates = plan::candidates(vip, &placements, cluster);
            let is_kept = self.kept_in_a_tie.as_ref().is_some_and(|it| it.contains(&vip));
            candidates.retain(|_| acceptance.allows(is_kept));
            let claims = peers.nodes.iter().map(|(name, it)| (name, &it.state.owned_vips));
            let leader = election::leader(vip, cluster, claims);
            let is_new = !self.election.has_had_an_owner(vip);
            Some(ElectionInput::of(&cluster.this, &candidates, leader, is_new))
        };
        let inputs = Vec::from_iter(vips.iter().map(|&vip| (vip, input(vip))));
        self.election.review(QuorumState::of(&cluster.this, cluster, *is_isolated, term), inputs)
    }

    /// The nodes by their hashes, if any VIP needs them.
    fn names(&self, vips: &BTreeSet<IpAddr>) -> BTreeMap<NodeHash, NodeName> {
        let names = self.topology.cluster.nodes.keys().take_while(|_| !vips.is_empty());
        names.map(|name| (plan::node_hash(name), name.clone())).collect()
    }

    fn decide(
        &self,
        vip: IpAddr,
        frontends: &[&FrontendSummary],
        owner: Option<NodeName>,
        services: &Services,
    ) -> Option<DesiredVip> {
        let Topology { host, links, cluster, unattached, acceptance, .. } = &self.topology;
        let reach = frontends.last()?.reach;
        let route = links.toward(host, vip).filter(|_| reach != Reach::Node).map(|it| it.index);
        let (table, metric) = (self.topology.route_table, self.topology.route_metric);
        let exports = |device: &IfIndex| {
            placements(services, vip, Reach::Routed, &self.elsewhere)
                .is_some_and(|it| plan::advertises(&it, cluster))
                && acceptance.allows(self.exported.contains(&vip))
                && !unattached.contains(device)
        };
        let relayed = || frontends.iter().filter(|it| it.is_relayed);
        let takes = |node: &str| relayed().any(|it| !it.placement.excluded_nodes.contains(node));
        let relay = relayed().next().map(|_| {
            plan::relay(vip, reach, owner.as_deref(), takes, cluster)
                .unwrap_or(&cluster.this)
                .into()
        });
        Some(DesiredVip {
            reach,
            announcement: self.election.owns(vip).then(|| self.announcement(vip)).flatten(),
            route,
            export: route.filter(exports).map(|device| ExportedRoute { device, table, metric }),
            needs_address: frontends.iter().any(|it| it.needs_local_vip),
            is_on_host: self.host_addresses.contains(&vip),
            is_filtered: frontends.iter().any(|it| it.filter.is_some()),
            relay,
            owner,
        })
    }

    /// With this node's claim or, if it has none, its query.
    pub fn announcement(&self, vip: IpAddr) -> Option<Announcement> {
        let Topology { ref host, ref links, signing_key, .. } = self.topology;
        let (device, claim) = (links.facing(host, vip)?, self.election.claim(vip));
        Some(Announcement { device: device.index, mac: device.mac?, claim, signing_key })
    }
}

/// Those of a VIP's frontends, if any is reached in this way. This node would refuse the ports of a
/// Service that it does not serve, so its peers hold that against it, and so must it.
fn placements<'a>(
    services: &'a Services,
    vip: IpAddr,
    reach: Reach,
    elsewhere: &'a Placement,
) -> Option<Vec<&'a Placement>> {
    let own = services.installed_at(vip).filter(|it| it.reach == reach).map(|it| &it.placement);
    let mut placements = Some(Vec::from_iter(own)).filter(|own| !own.is_empty())?;
    placements.extend(std::iter::repeat_n(elsewhere, services.unserved_at(vip)));
    Some(placements)
}
