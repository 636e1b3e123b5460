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

pub use self::input::{ElectionInput, QuorumState, leads};
use self::vip::VipElection;

/// A node that waits behind an owner which it hears only on the wire asks after it this often, in
/// ticks, and one tick less often for every so many such VIPs.
const QUERY_PAUSE: u32 = 5;
const QUERIES_PER_TICK: u32 = 8;
/// For how many ticks the bids of one second count, and after how many a node whose clock has been
/// set back is heard again.
const BID_LIFE: u32 = 30;
const FORGET_BIDDER: u32 = 12_000;

pub type OwnedVips = BTreeMap<IpAddr, Hold>;

/// A node's word that it answers for a VIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub term: u32,
    /// It reaches most of the nodes, and so serves better than one that does not.
    pub is_quorate: bool,
    /// It would rather have a fitter node take over, and answers only until one does.
    pub is_offered: bool,
}

impl Hold {
    fn claim(&self, node_hash: NodeHash) -> Rank {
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

/// What the wire is to be told, and whether [`Election::holdings`] have changed.
#[derive(Debug, Default)]
pub struct Actions {
    pub queries: Vec<IpAddr>,
    pub announcements: BTreeSet<IpAddr>,
    pub has_changed: bool,
}

#[derive(Default)]
pub struct Election {
    standing: QuorumState,
    seats: BTreeMap<IpAddr, VipElection>,
    /// What an earlier agent held, until the first review.
    inherited: OwnedVips,
    /// When each node's latest bid says that it was sent, and for how many ticks that has been so.
    latest: BTreeMap<NodeHash, (Term, u32)>,
    is_astir: bool,
    /// The ticks since the last [`Self::rest`].
    ticked: u32,
}

impl Election {
    pub fn new(inherited: OwnedVips) -> Self {
        Self { inherited, ..Self::default() }
    }

    pub fn holdings(&self) -> OwnedVips {
        let held = self.seats.iter().filter_map(|(&vip, seat)| Some((vip, seat.hold()?)));
        // These may have been taken over since, and must outbid nobody.
        let humble = |(&vip, &hold)| (vip, Hold { is_quorate: false, ..hold });
        held.chain(self.inherited.iter().map(humble)).collect()
    }

    /// Whether any node is known to have answered for `vip`.
    pub fn has_had_an_owner(&self, vip: IpAddr) -> bool {
        self.seats.get(&vip).is_some_and(VipElection::has_had_an_owner)
    }

    pub fn owner(&self, vip: IpAddr) -> Option<NodeHash> {
        self.seats.get(&vip)?.owner(&self.standing)
    }

    /// This node's claim to a VIP or, if it has none, its query. It has yet to be signed.
    pub fn bid(&self, vip: IpAddr) -> Claim {
        let node_hash = self.standing.node_hash;
        match self.seats.get(&vip).and_then(VipElection::hold) {
            Some(hold) => Claim::new(Purpose::CLAIM, hold.is_quorate, Term(hold.term), node_hash),
            None => Claim::new(Purpose::QUERY, false, Term::default(), node_hash),
        }
    }

    /// Takes a new view of the cluster, with an outlook for every VIP that needs an owner.
    pub fn review(&mut self, standing: QuorumState, outlooks: BTreeMap<IpAddr, ElectionInput>) {
        (self.standing, self.is_astir) = (standing, true);
        self.seats.retain(|vip, _| outlooks.contains_key(vip));
        let inherited = std::mem::take(&mut self.inherited);
        for (vip, outlook) in outlooks {
            // A node that starts cut off asks before it takes up an old claim.
            let stands = |hold: &&Hold| {
                let outbids = |lead: Rank| hold.is_quorate && Term(hold.term) > lead.term;
                standing.is_quorate && outlook.lead.is_none_or(outbids)
            };
            let new =
                || VipElection::new(inherited.get(&vip).filter(stands).map(|hold| Term(hold.term)));
            self.seats.entry(vip).or_insert_with(new).review(outlook, &standing);
        }
    }

    /// Whether a [`Self::tick`] could do anything but pass the time.
    pub fn is_astir(&self) -> bool {
        self.is_astir
    }

    /// So many ticks' time has passed since the last call. Stands in for those that were left out.
    pub fn rest(&mut self, ticks: u32) {
        let left_out = ticks.saturating_sub(std::mem::take(&mut self.ticked));
        self.age(left_out);
    }

    fn age(&mut self, by: u32) {
        self.latest.values_mut().for_each(|(_, ticks)| *ticks += by);
        self.latest.retain(|_, (_, ticks)| *ticks < FORGET_BIDDER);
    }

    pub fn tick(&mut self) -> Actions {
        self.ticked += 1;
        self.age(1);
        let distant = self.seats.values().filter(|seat| seat.waits_on_the_wire()).count() as u32;
        let (pause, mut moves) = (QUERY_PAUSE + distant / QUERIES_PER_TICK, Actions::default());
        for (&vip, seat) in &mut self.seats {
            let before = seat.hold();
            moves.queries.extend(seat.tick(&self.standing, pause).then_some(vip));
            moves.has_changed |= seat.hold() != before;
        }
        self.is_astir = self.seats.values().any(|seat| seat.counts_ticks(&self.standing));
        moves
    }

    /// Any host on the network hears a bid, and can send it again.
    fn is_replayed(&mut self, bid: &Claim) -> bool {
        let latest = self.latest.entry(bid.node_hash()).or_default();
        if bid.sent() > latest.0 {
            *latest = (bid.sent(), 0);
        }
        bid.sent() < latest.0 || latest.1 > BID_LIFE
    }

    /// Takes another node's bid from the wire.
    pub fn hear(&mut self, vip: IpAddr, bid: &Claim, moves: &mut Actions) {
        let is_news = !self.is_replayed(bid);
        let standing = &self.standing;
        let Some(seat) = self.seats.get_mut(&vip).filter(|_| is_news) else { return };
        let before = seat.hold();
        if bid.purpose == Purpose::CLAIM {
            let (is_quorate, term, node_hash) =
                (bid.is_quorate.is_set(), bid.term(), bid.node_hash());
            seat.hear(Rank { is_quorate, term, node_hash }, standing);
        }
        self.is_astir |= seat.counts_ticks(standing);
        moves.announcements.extend(seat.hold().map(|_| vip));
        moves.has_changed |= seat.hold() != before;
    }
}
