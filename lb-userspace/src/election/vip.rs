//! One node's part in the election for one VIP.

use lb_common::wire::claim::{NodeHash, Term};

use super::{ElectionInput, Ownership, QuorumState, Rank};

/// How many ticks each candidate leaves those before it. They may lack the Service, or see
/// another order. There is haste only if an owner has been lost.
const STAGGER: u32 = 40;
const FAILOVER_STAGGER: u32 = 3;
/// For how many ticks a node that is in doubt asks on the wire before it takes a VIP, and for how
/// many if an owner has answered before.
const QUERIES: u32 = 3;
const QUERIES_AFTER_AN_ANSWER: u32 = 10;
/// For how many ticks a node must reach most others before its claim says so. One that took every
/// VIP while it was cut off has heard of their real owners by then.
const PROBATION: u32 = 60;

#[derive(Default)]
pub struct VipElection {
    input: ElectionInput,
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

    pub fn hold(&self) -> Option<Ownership> {
        let (is_quorate, is_offered) = (self.probation == 0, self.input.is_outranked);
        self.held.map(|term| Ownership { term: term.0, is_quorate, is_offered })
    }

    pub fn has_had_an_owner(&self) -> bool {
        self.highest != Term::default()
    }

    pub fn owner(&self, quorum: &QuorumState) -> Option<NodeHash> {
        self.own(quorum).or(self.best_other_claim()).map(|claim| claim.node_hash)
    }

    pub fn waits_on_the_wire(&self) -> bool {
        self.overheard.is_some() && self.is_open() && self.input.position == Some(0)
    }

    fn own(&self, quorum: &QuorumState) -> Option<Rank> {
        self.hold().map(|hold| hold.rank(quorum.node_hash))
    }

    /// One that beats this node's. It names no node, so the gossip of any owner outdates it.
    pub fn winning_claim(&self) -> Rank {
        let term = Term(self.highest.0.saturating_add(self.held.is_some().into()));
        Rank { is_quorate: true, term, node_hash: NodeHash::default() }
    }

    fn best_other_claim(&self) -> Option<Rank> {
        self.input.leader.max(self.overheard)
    }

    /// For all that gossip says, this node may take the VIP when its turn comes.
    fn is_open(&self) -> bool {
        self.held.is_none() && (self.input.leader.is_none() || self.input.may_take_over)
    }

    pub fn review(&mut self, input: ElectionInput, quorum: &QuorumState) {
        if std::mem::replace(&mut self.input, input).position != input.position {
            self.silence = 0;
        }
        if !quorum.is_quorate {
            self.probation = PROBATION;
        }
        self.settle(quorum);
    }

    pub fn hear(&mut self, claim: Rank, quorum: &QuorumState) {
        let is_same = |old: Rank| old.node_hash == claim.node_hash;
        if self.overheard.is_none_or(|old| is_same(old) || old < claim) {
            self.overheard = Some(claim);
        }
        // The announcements of an owner that has offered it are no reason to wait.
        if !(self.input.may_take_over && self.input.leader.is_some_and(is_same)) {
            self.silence = 0;
        }
        self.settle(quorum);
    }

    fn settle(&mut self, quorum: &QuorumState) {
        let ElectionInput { leader, position, .. } = self.input;
        let terms = leader.into_iter().chain(self.overheard).map(|claim| claim.term);
        self.highest = terms.fold(self.highest, Term::max);

        // Gossip may still bring the claim of an owner that this node has succeeded.
        let later = leader.filter(|leader| Some(leader.term) >= self.held);
        if position.is_none() || later.max(self.overheard) > self.own(quorum) {
            self.held = None;
        }
        let is_old = |claim: &Rank| {
            leader.is_some_and(|it| it.term >= claim.term || claim.node_hash == NodeHash::default())
        };
        self.overheard.take_if(|claim| self.held.is_some() || is_old(claim));
        if !self.is_open() {
            self.silence = 0;
            return;
        }
        // One that reaches few nodes gives way to one that reaches most.
        let is_free = self.overheard.map_or(quorum.hears_all, |claim| !claim.is_quorate);
        if position == Some(0) && quorum.is_quorate && is_free {
            self.take(quorum);
        }
    }

    /// Its place among the candidates, while it waits for its turn.
    fn turn(&self) -> Option<u32> {
        self.input.position.filter(|_| self.is_open())
    }

    pub fn counts_ticks(&self, quorum: &QuorumState) -> bool {
        (self.probation > 0 && quorum.is_quorate) || self.turn().is_some()
    }

    /// Returns whether to ask on the wire. An owner that has answered is left alone for a `pause`.
    pub fn tick(&mut self, quorum: &QuorumState, pause: u32) -> bool {
        self.probation = self.probation.saturating_sub(quorum.is_quorate.into());
        let Some(position) = self.turn() else { return false };
        self.silence += 1;
        let (pause, queries) =
            if self.overheard.is_some() { (pause, QUERIES_AFTER_AN_ANSWER) } else { (0, QUERIES) };
        let is_lost = self.has_had_an_owner() && self.input.leader.is_none();
        let stagger = if is_lost { FAILOVER_STAGGER } else { STAGGER };
        let asked = self.silence.saturating_sub(position * stagger + pause);
        if asked > queries {
            self.take(quorum);
        }
        (1..=queries).contains(&asked)
    }

    fn take(&mut self, quorum: &QuorumState) {
        self.highest = quorum.floor.max(Term(self.highest.0.saturating_add(1)));
        (self.held, self.overheard, self.silence) = (Some(self.highest), None, 0);
        self.probation = if quorum.is_quorate { 0 } else { PROBATION };
    }
}
