//! Runs the election: gives it its outlooks and what the wire says, and speaks for it there.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::Range,
    time::{Duration, Instant},
};

use lb_common::{
    net::Mac,
    wire::claim::{NeighbourEvent, NodeHash, Purpose},
};

use super::reconcile::Agent;
use crate::{
    cluster::Peers,
    dataplane::announce::{self, Announcement},
    election::{self, Actions, ElectionInput, QuorumState},
    model::Host,
    plan::{self, Acceptance, OwnerConstraints, Reach},
};

/// The shortest time between two defences of an address (RFC 5227, 2.4).
const DEFEND_INTERVAL: Duration = Duration::from_secs(10);
/// How long after its last frame a stranger is still reported, and a node still counts as on the wire.
const STRANGER_MEMORY: Duration = Duration::from_secs(90);
const NODE_MEMORY: Duration = Duration::from_secs(10);
/// A node that has just started may claim an address before its first gossip has come round.
const GOSSIP_GRACE: Duration = Duration::from_secs(2);

/// Who has been heard on the wire, and should not have been.
#[derive(Default)]
pub struct Rivals {
    /// By VIP, with when it was last defended.
    strangers: BTreeMap<IpAddr, (Mac, Instant)>,
    /// Those that were not heard otherwise, from first to last.
    nodes: BTreeMap<String, Range<Instant>>,
    reported: Option<Instant>,
}

impl Rivals {
    /// Whether the time that has passed since the last report changes it.
    pub fn has_news(&self, now: Instant) -> bool {
        let nodes =
            self.nodes.values().flat_map(|it| [it.start + GOSSIP_GRACE, it.end + NODE_MEMORY]);
        let strangers = self.strangers.values().map(|&(_, last)| last + STRANGER_MEMORY);
        nodes.chain(strangers).any(|then| self.reported < Some(then) && then <= now)
    }

    pub fn strangers(&self) -> BTreeMap<IpAddr, String> {
        self.strangers.iter().map(|(&vip, (mac, _))| (vip, format!("{mac:?}"))).collect()
    }

    fn hear_node(&mut self, name: &str, now: Instant) {
        self.nodes.entry(name.into()).or_insert(now..now).end = now;
    }

    /// The nodes that are still on the wire, and whose gossip has had its time.
    fn overdue_nodes(&mut self, now: Instant) -> impl Iterator<Item = &String> {
        self.reported = Some(now);
        self.nodes.retain(|_, heard| now < heard.end + NODE_MEMORY);
        let overdue = self.nodes.iter().filter(move |(_, heard)| now >= heard.start + GOSSIP_GRACE);
        overdue.map(|(name, _)| name)
    }
}

impl Agent {
    /// `this` is the set of this node alone.
    fn wishes<'a>(
        &'a self,
        this: &'a BTreeSet<String>,
    ) -> BTreeMap<IpAddr, Vec<OwnerConstraints<'a>>> {
        let mut wishes: BTreeMap<IpAddr, Vec<OwnerConstraints>> = BTreeMap::new();
        for footprint in self.services.footprints().filter(|it| it.reach == Reach::Layer2) {
            wishes
                .entry(footprint.frontend.address)
                .or_default()
                .push(OwnerConstraints::of(footprint));
        }
        // Its peers hold that against it at an address which it shares, and so must this node.
        for vip in self.services.lacking().flat_map(|(_, addresses)| addresses) {
            wishes.entry(vip).and_modify(|wishes| {
                wishes.push(OwnerConstraints { barred: Some(this), ..OwnerConstraints::default() })
            });
        }
        wishes
    }

    /// The only VIPs that this node may own, unless its key is accepted.
    fn confinement(&mut self) -> Option<BTreeSet<IpAddr>> {
        let kept = self.state.kept_in_a_tie.take();
        let kept = match self.state.key_census.acceptance() {
            Acceptance::Accepted => None,
            Acceptance::Rejected => return Some(BTreeSet::new()),
            // What an earlier agent held before the tie may have had another owner since.
            Acceptance::Tied if !self.state.ready => Some(kept.unwrap_or_default()),
            Acceptance::Tied => {
                kept.or_else(|| Some(self.election.holdings().into_keys().collect()))
            }
        };
        self.state.kept_in_a_tie.clone_from(&kept);
        kept
    }

    pub(super) fn elect(&mut self, peers: &Peers) {
        let before = self.state.kept_in_a_tie.clone();
        let confinement = self.confinement();
        self.state.unsaved |= before != self.state.kept_in_a_tie;
        let (this, cluster) = (&self.membership.name, &self.state.cluster);
        let standing = QuorumState::of(this, cluster, peers.is_isolated, announce::today());
        let words = peers.nodes.iter().map(|(name, peer)| (name.as_str(), &peer.state.owned_vips));
        let leads = election::leads(cluster, words);

        let mut outlooks = BTreeMap::new();
        for (vip, wishes) in self.wishes(&[this.clone()].into()) {
            let (mut line, is_new) =
                (plan::contenders(vip, &wishes, cluster), !self.election.has_had_an_owner(vip));
            line.retain(|_| confinement.as_ref().is_none_or(|vips| vips.contains(&vip)));
            outlooks.insert(vip, ElectionInput::of(this, &line, leads.get(&vip), is_new));
        }
        let vips = Vec::from_iter(outlooks.keys().copied());
        self.election.review(standing, outlooks);

        let names = self.names();
        let owner = |vip| Some((*names.get(&self.election.owner(vip)?)?).to_owned());
        self.state.owners = vips.into_iter().map(|vip| (vip, owner(vip))).collect();
    }

    fn names(&self) -> BTreeMap<NodeHash, &str> {
        self.state.cluster.nodes.keys().map(|name| (plan::node_hash(name), name.as_str())).collect()
    }

    /// The VIPs that this node answers for.
    pub(super) fn claims(&self, host: &Host) -> BTreeMap<IpAddr, Announcement> {
        let held = self.election.holdings().into_keys();
        held.filter_map(|vip| Some((vip, self.notice(host, vip)?))).collect()
    }

    fn notice(&self, host: &Host, vip: IpAddr) -> Option<Announcement> {
        let device = self.state.links.facing(host, vip)?;
        let signing_key = self.membership.key_file.keys().map(|keys| keys.sending.signing_key());
        let (bid, signing_key) = (self.election.bid(vip), signing_key.unwrap_or_default());
        Some(Announcement { device: device.index, mac: device.mac?, bid, signing_key })
    }

    /// Returns whether a pass is due.
    pub(super) fn tick_election(&mut self) -> bool {
        let moves = self.election.tick();
        self.make(moves)
    }

    /// Returns whether a pass is due.
    pub(super) fn hear(
        &mut self,
        frames: impl Iterator<Item = NeighbourEvent>,
        now: Instant,
    ) -> bool {
        let (mut moves, mut bidders) = (Actions::default(), BTreeSet::new());
        for NeighbourEvent { vip, bid, sender, .. } in frames {
            let vip = vip.into();
            if bid.purpose == Purpose::NONE {
                moves.has_changed |= self.defend(vip, sender, now);
            } else {
                self.election.hear(vip, &bid, &mut moves);
                bidders.insert(bid.node_hash());
            }
        }
        let apart =
            self.state.cluster.peers().filter(|(_, peer)| !(peer.alive && peer.agent_alive));
        for (name, _) in apart.filter(|(name, _)| bidders.contains(&plan::node_hash(name))) {
            self.rivals.hear_node(name, now);
        }
        self.make(moves)
    }

    /// Returns whether it was time to.
    fn defend(&mut self, vip: IpAddr, stranger: Mac, now: Instant) -> bool {
        let last = self.rivals.strangers.get(&vip).map(|&(_, last)| last);
        let is_due = last.is_none_or(|it| now >= it + DEFEND_INTERVAL);
        if is_due {
            self.rivals.strangers.insert(vip, (stranger, now));
            self.announcer.defend(vip, now);
        }
        is_due
    }

    fn make(&self, moves: Actions) -> bool {
        let Some(inputs) = &self.state.inputs else { return false };
        moves.announcements.into_iter().for_each(|vip| self.announcer.answer(vip));
        for vip in moves.queries {
            self.notice(&inputs.host, vip).inspect(|notice| self.announcer.query(vip, notice));
        }
        moves.has_changed
    }

    pub(super) fn report_rivals(&mut self, now: Instant, problems: &mut BTreeSet<String>) {
        let (Rivals { strangers, nodes, .. }, cluster) = (&mut self.rivals, &self.state.cluster);
        strangers.retain(|_, &mut (_, last)| now < last + STRANGER_MEMORY);
        problems.extend(strangers.iter().map(|(vip, (mac, _))| {
            format!("{mac:?}, which is no node with this cluster's key, also claims {vip}; give one of them another address")
        }));
        let is_silent = |name: &str| {
            cluster.nodes.get(name).is_some_and(|it| !it.agent_alive && !it.has_another_key)
        };
        nodes
            .retain(|name, _| !cluster.nodes.get(name).is_none_or(|it| it.alive && it.agent_alive));
        let silent = self.rivals.overdue_nodes(now).filter(|name| is_silent(name));
        problems.extend(silent.map(|name| {
            let ports = self.membership.ports;
            let ports = match cluster.nodes[name].alive {
                true => format!("port {}", ports.membership),
                false => format!("ports {} and {}", ports.tunnel, ports.membership),
            };
            format!("node {name} is on the wire, but its gossip does not arrive; let UDP {ports} pass between it and {}", cluster.this)
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_overdue_from_its_first_claim_and_forgotten_after_its_last() {
        let (mut rivals, start) = (Rivals::default(), Instant::now());
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        rivals.hear_node("node2", at(0));
        rivals.hear_node("node2", at(1_500));
        let look = |it| (rivals.has_news(at(it)), rivals.overdue_nodes(at(it)).count());
        let seen = [1_999, 2_000, 11_499, 11_500].map(look);
        assert_eq!(seen, [(false, 0), (true, 1), (false, 1), (true, 0)]);
        assert!(rivals.nodes.is_empty());
    }
}
