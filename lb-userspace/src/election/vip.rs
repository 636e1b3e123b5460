//! One node's part in the election for one VIP.

use lb_common::wire::claim::{NodeHash, Term};

use super::{ElectionInput, Hold, QuorumState, Rank};

/// How many ticks each node in line leaves those before it. They may lack the Service, or see
/// another line. There is haste only if an owner has been lost.
const STAGGER: u32 = 40;
const HASTY_STAGGER: u32 = 3;
/// For how many ticks a node that is in doubt asks on the wire before it takes a VIP, and for how
/// many if an owner has answered before.
const SOUNDING: u32 = 3;
const PATIENCE: u32 = 10;
/// For how many ticks a node must reach most others before its claim says so. One that took every
/// VIP while it was cut off has heard of their real owners by then.
const PROBATION: u32 = 60;

#[derive(Default)]
pub struct VipElection {
    outlook: ElectionInput,
    held: Option<Term>,
    /// The ticks until this node's claim counts as quorate.
    probation: u32,
    /// A claim from the wire that gossip has not brought.
    overheard: Option<Rank>,
    highest: Term,
    /// The ticks since there was last a sign of an owner.
    silence: u32,
}

impl VipElection {
    pub fn new(held: Option<Term>) -> Self {
        Self { held, highest: held.unwrap_or_default(), ..Self::default() }
    }

    pub fn hold(&self) -> Option<Hold> {
        let (is_quorate, is_offered) = (self.probation == 0, self.outlook.is_outclassed);
        self.held.map(|term| Hold { term: term.0, is_quorate, is_offered })
    }

    pub fn has_had_an_owner(&self) -> bool {
        self.highest != Term::default()
    }

    pub fn owner(&self, standing: &QuorumState) -> Option<NodeHash> {
        self.own(standing).or(self.rival()).map(|claim| claim.node_hash)
    }

    pub fn waits_on_the_wire(&self) -> bool {
        self.overheard.is_some() && self.is_open() && self.outlook.place == Some(0)
    }

    fn own(&self, standing: &QuorumState) -> Option<Rank> {
        self.hold().map(|hold| hold.claim(standing.node_hash))
    }

    fn rival(&self) -> Option<Rank> {
        self.outlook.lead.max(self.overheard)
    }

    /// For all that gossip says, this node may take the VIP when its turn comes.
    fn is_open(&self) -> bool {
        self.held.is_none() && (self.outlook.lead.is_none() || self.outlook.may_succeed)
    }

    pub fn review(&mut self, outlook: ElectionInput, standing: &QuorumState) {
        if std::mem::replace(&mut self.outlook, outlook).place != outlook.place {
            self.silence = 0;
        }
        if !standing.is_quorate {
            self.probation = PROBATION;
        }
        self.settle(standing);
    }

    pub fn hear(&mut self, claim: Rank, standing: &QuorumState) {
        let is_same = |old: Rank| old.node_hash == claim.node_hash;
        if self.overheard.is_none_or(|old| is_same(old) || old < claim) {
            self.overheard = Some(claim);
        }
        // The announcements of an owner that has offered it are no reason to wait.
        if !(self.outlook.may_succeed && self.outlook.lead.is_some_and(is_same)) {
            self.silence = 0;
        }
        self.settle(standing);
    }

    fn settle(&mut self, standing: &QuorumState) {
        let ElectionInput { lead, place, .. } = self.outlook;
        let terms = lead.into_iter().chain(self.overheard).map(|claim| claim.term);
        self.highest = terms.fold(self.highest, Term::max);

        // Gossip may still bring the word of an owner that this node has succeeded.
        let later = lead.filter(|lead| Some(lead.term) >= self.held);
        if place.is_none() || later.max(self.overheard) > self.own(standing) {
            self.held = None;
        }
        let is_old = |claim: &mut Rank| lead.is_some_and(|lead| lead.term >= claim.term);
        self.overheard.take_if(|claim| self.held.is_some() || is_old(claim));
        if !self.is_open() {
            self.silence = 0;
            return;
        }
        // One that reaches few nodes gives way to one that reaches most.
        let is_free = self.overheard.map_or(standing.hears_all, |claim| !claim.is_quorate);
        if place == Some(0) && standing.is_quorate && is_free {
            self.take(standing);
        }
    }

    /// Its place in line, while it waits for its turn.
    fn turn(&self) -> Option<u32> {
        self.outlook.place.filter(|_| self.is_open())
    }

    pub fn counts_ticks(&self, standing: &QuorumState) -> bool {
        (self.probation > 0 && standing.is_quorate) || self.turn().is_some()
    }

    /// Returns whether to ask on the wire. An owner that has answered is left alone for a `pause`.
    pub fn tick(&mut self, standing: &QuorumState, pause: u32) -> bool {
        self.probation = self.probation.saturating_sub(standing.is_quorate.into());
        let Some(place) = self.turn() else { return false };
        self.silence += 1;
        let (pause, sounding) =
            if self.overheard.is_some() { (pause, PATIENCE) } else { (0, SOUNDING) };
        let is_lost = self.has_had_an_owner() && self.outlook.lead.is_none();
        let stagger = if is_lost { HASTY_STAGGER } else { STAGGER };
        let asked = self.silence.saturating_sub(place * stagger + pause);
        if asked > sounding {
            self.take(standing);
        }
        (1..=sounding).contains(&asked)
    }

    fn take(&mut self, standing: &QuorumState) {
        self.highest = standing.floor.max(Term(self.highest.0.saturating_add(1)));
        (self.held, self.overheard, self.silence) = (Some(self.highest), None, 0);
        self.probation = if standing.is_quorate { 0 } else { PROBATION };
    }
}
