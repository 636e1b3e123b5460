//! Settles who answers for each layer-2 VIP, as a state machine that is handed its ticks.
//!
//! An owner keeps its address until it dies or offers it, so nothing fails back. Nodes learn each
//! other's claims by gossip and, should that be cut, from the announcements on the VIP's own network.

mod input;
#[cfg(test)]
mod simulation;
mod vip;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::wire::claim::{Claim, NodeHash, Purpose, Term};
use serde::{Deserialize, Serialize};

pub use self::input::{ElectionInput, QuorumState, leader};
use self::vip::VipElection;

/// A node that waits behind an owner which it hears only on the wire asks after it this often, in
/// ticks, and one tick less often for every so many such VIPs.
const QUERY_PAUSE: u32 = 5;
const QUERIES_PER_TICK: u32 = 8;
/// For how many ticks the claims of one second count, and after how many a node whose clock has been
/// set back is heard again.
const CLAIM_LIFE: u32 = 30;
const FORGET_CLAIMANT: u32 = 12_000;

pub type OwnedVips = BTreeMap<IpAddr, Ownership>;

/// What a node gossips about a VIP that it owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub term: u32,
    /// It reaches most of the nodes, and so serves better than one that does not.
    pub is_quorate: bool,
    /// It would rather have a fitter node take over, and answers only until one does.
    pub is_offered: bool,
}

impl Ownership {
    fn rank(&self, node_hash: NodeHash) -> Rank {
        Rank { is_quorate: self.is_quorate, term: Term(self.term), node_hash }
    }
}

/// Of two claims to one VIP, the greater wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub is_quorate: bool,
    pub term: Term,
    pub node_hash: NodeHash,
}

/// What the wire is to be told, and the VIPs whose ownership has changed.
#[derive(Debug, Default)]
pub struct Actions {
    pub arp_probes: Vec<IpAddr>,
    pub answers: BTreeSet<IpAddr>,
    pub changed: BTreeSet<IpAddr>,
}

#[derive(Default)]
pub struct Election {
    quorum: QuorumState,
    vips: BTreeMap<IpAddr, VipElection>,
    /// What an earlier agent held, until the first review.
    inherited: OwnedVips,
    /// When each node's latest claim says that it was sent, and for how many ticks that has been so.
    latest: BTreeMap<NodeHash, (Term, u32)>,
    has_timers: bool,
    /// The ticks since the last [`Self::rest`].
    ticked: u32,
}

impl Election {
    pub fn new(inherited: OwnedVips) -> Self {
        Self { inherited, ..Self::default() }
    }

    pub fn owned(&self) -> OwnedVips {
        let held = self.vips.iter().filter_map(|(&vip, election)| Some((vip, election.hold()?)));
        // These may have been taken over since, and must outrank nobody.
        let unproven = |(&vip, &hold)| (vip, Ownership { is_quorate: false, ..hold });
        held.chain(self.inherited.iter().map(unproven)).collect()
    }

    /// Whether any node is known to have answered for `vip`.
    pub fn has_had_an_owner(&self, vip: IpAddr) -> bool {
        self.vips.get(&vip).is_some_and(VipElection::has_had_an_owner)
    }

    pub fn owns(&self, vip: IpAddr) -> bool {
        self.vips.get(&vip).is_some_and(|election| election.hold().is_some())
    }

    pub fn owner(&self, vip: IpAddr) -> Option<NodeHash> {
        self.vips.get(&vip)?.owner(&self.quorum)
    }

    /// This node's claim to a VIP or, if it has none, its query. It has yet to be signed.
    pub fn claim(&self, vip: IpAddr) -> Claim {
        let node_hash = self.quorum.node_hash;
        match self.vips.get(&vip).and_then(VipElection::hold) {
            Some(hold) => Claim::new(Purpose::CLAIM, hold.is_quorate, Term(hold.term), node_hash),
            None => Claim::new(Purpose::QUERY, false, Term::default(), node_hash),
        }
    }

    /// Takes new inputs for some VIPs, and `None` for one that needs no owner. After a change of the
    /// `quorum`, all must have one. Returns whether [`Self::owned`] has changed.
    pub fn review(
        &mut self,
        quorum: QuorumState,
        inputs: impl IntoIterator<Item = (IpAddr, Option<ElectionInput>)>,
    ) -> bool {
        self.quorum = quorum;
        let inherited = std::mem::take(&mut self.inherited);
        let mut has_changed = !inherited.is_empty();
        for (vip, input) in inputs {
            let Some(input) = input else {
                has_changed |= self.vips.remove(&vip).is_some_and(|it| it.hold().is_some());
                continue;
            };
            // A node that starts cut off asks before it takes up an old claim.
            let stands = |hold: &&Ownership| {
                let outranks = |leader: Rank| hold.is_quorate && Term(hold.term) > leader.term;
                quorum.is_quorate && input.leader.is_none_or(outranks)
            };
            let new =
                || VipElection::new(inherited.get(&vip).filter(stands).map(|hold| Term(hold.term)));
            let election = self.vips.entry(vip).or_insert_with(new);
            let before = election.hold();
            election.review(input, &quorum);
            has_changed |= election.hold() != before;
            self.has_timers |= election.counts_ticks(&quorum);
        }
        has_changed
    }

    /// Whether a [`Self::tick`] could do anything but pass the time.
    pub fn has_timers(&self) -> bool {
        self.has_timers
    }

    /// So many ticks' time has passed since the last call. Stands in for those that were left out.
    pub fn rest(&mut self, ticks: u32) {
        let left_out = ticks.saturating_sub(std::mem::take(&mut self.ticked));
        self.age(left_out);
    }

    fn age(&mut self, by: u32) {
        self.latest.values_mut().for_each(|(_, ticks)| *ticks += by);
        self.latest.retain(|_, (_, ticks)| *ticks < FORGET_CLAIMANT);
    }

    pub fn tick(&mut self) -> Actions {
        self.ticked += 1;
        self.age(1);
        let distant =
            self.vips.values().filter(|election| election.waits_on_the_wire()).count() as u32;
        let (pause, mut actions) = (QUERY_PAUSE + distant / QUERIES_PER_TICK, Actions::default());
        for (&vip, election) in &mut self.vips {
            let before = election.hold();
            actions.arp_probes.extend(election.tick(&self.quorum, pause).then_some(vip));
            actions.changed.extend((election.hold() != before).then_some(vip));
        }
        self.has_timers = self.vips.values().any(|election| election.counts_ticks(&self.quorum));
        actions
    }

    /// Any host on the network hears a claim, and can send it again.
    fn is_replayed(&mut self, claim: &Claim) -> bool {
        let latest = self.latest.entry(claim.node_hash()).or_default();
        if claim.sent() > latest.0 {
            *latest = (claim.sent(), 0);
        }
        claim.sent() < latest.0 || latest.1 > CLAIM_LIFE
    }

    /// Takes another node's claim from the wire.
    pub fn hear(&mut self, vip: IpAddr, claim: &Claim, actions: &mut Actions) {
        if self.is_replayed(claim) {
            return;
        }
        let (is_quorate, term) = (claim.is_quorate.is_set(), claim.term());
        let rank = Rank { is_quorate, term, node_hash: claim.node_hash() };
        self.overhear(vip, (claim.purpose == Purpose::CLAIM).then_some(rank), actions);
    }

    /// Leaves a VIP to an owner whose claim cannot be read, for as long as that one answers.
    pub fn give_way(&mut self, vip: IpAddr, actions: &mut Actions) {
        self.overhear(vip, self.vips.get(&vip).map(VipElection::winning_claim), actions);
    }

    /// Takes a claim or, without one, a query.
    fn overhear(&mut self, vip: IpAddr, claim: Option<Rank>, actions: &mut Actions) {
        let quorum = &self.quorum;
        let Some(election) = self.vips.get_mut(&vip) else { return };
        let before = (election.hold(), election.owner(quorum));
        if let Some(claim) = claim {
            election.hear(claim, quorum);
        }
        self.has_timers |= election.counts_ticks(quorum);
        actions.answers.extend(election.hold().map(|_| vip));
        if (election.hold(), election.owner(quorum)) != before {
            actions.changed.insert(vip);
        }
    }
}
