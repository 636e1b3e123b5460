//! Decides which nodes' datapaths are alive, as a state machine that is handed its ticks.
//!
//! The nodes form a ring, and each sends heartbeats to the next few, so the traffic does not grow with
//! their number. A node that gets no replies broadcasts a suspicion, and each other then checks for
//! itself. Unanswered heartbeats are counted rather than time, so a stall of this process marks no
//! peer dead.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::{TICK, Timing};
use crate::{model::NodeName, plan::node_hash};

/// How many agents monitor each node.
const MONITORS: usize = 3;
/// How many dead nodes get a heartbeat in each tick.
const DEAD_PER_TICK: usize = 2;
/// The ticks between two turns of one node, where all are monitored anyway.
const IDLE_ROUND: usize = 20;
/// How often a suspicion is broadcast.
const SUSPICION_REPEATS: u32 = 2;

#[derive(Default)]
pub struct FailureDetector {
    this: NodeName,
    /// From the node after this one, round to the one before.
    ring: Vec<Peer>,
    indices: BTreeMap<NodeName, usize>,
    /// The live peers with an unanswered heartbeat.
    awaited: BTreeSet<usize>,
    dead: BTreeSet<usize>,
    /// The dead peers that are to get a heartbeat out of turn.
    recheck: BTreeSet<usize>,
    /// The last dead peer that got a heartbeat in turn.
    last_dead: usize,
    /// How many unanswered heartbeats make a node dead, and for how many ticks it is then missing.
    limit: u32,
    grace: u64,
    ticks: u64,
    /// This clock stops while most nodes are gone, since the fault is then likelier this node's.
    grace_clock: u64,
    /// The tick of the last answer from anyone.
    last_answer: u64,
    is_isolated: bool,
    has_changed: bool,
}

#[derive(Clone, Default)]
struct Peer {
    name: NodeName,
    unanswered: u32,
    /// It has an agent, which monitors peers as this one does.
    is_monitoring: bool,
    /// It has answered, or an earlier agent knew it.
    is_member: bool,
    /// On the grace clock.
    died: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Presence {
    Alive,
    /// Dead, but so lately that it may well be back with its flows.
    Missing,
    #[default]
    Gone,
}

/// What to send in one tick.
#[derive(Default)]
pub struct Round<'a> {
    /// Each with whether to try all of its addresses.
    pub heartbeats: Vec<(&'a str, bool)>,
    /// To be broadcast to every peer.
    pub suspects: Vec<&'a str>,
}

impl FailureDetector {
    /// The `peers` that an agent finds as it starts are most likely forwarding already.
    pub fn new<'a>(this: &str, peers: impl Iterator<Item = &'a NodeName>, timing: Timing) -> Self {
        let ticks = |span: Duration| span.div_duration_f32(TICK).round();
        let mut detector = Self {
            this: this.into(),
            limit: (ticks(timing.node_timeout) as u32).max(2),
            grace: ticks(timing.node_grace) as u64,
            ..Self::default()
        };
        detector.build_ring(peers, None);
        detector
    }

    /// A peer that is added later counts as dead until it answers.
    pub fn set_peers<'a>(&mut self, peers: impl Iterator<Item = &'a NodeName> + Clone) {
        if !peers.clone().eq(self.indices.keys()) {
            self.build_ring(peers, Some(self.grace_clock));
        }
    }

    fn build_ring<'a>(&mut self, peers: impl Iterator<Item = &'a NodeName>, died: Option<u64>) {
        let peer = |name: &NodeName| match self.indices.get(name) {
            Some(&index) => self.ring[index].clone(),
            None => Peer { name: name.clone(), unanswered: 1, died, ..Peer::default() },
        };
        let mut ring: Vec<_> = peers.map(peer).collect();
        // By a hash, so that a rack does not monitor only itself.
        let own = node_hash(&self.this).0;
        ring.sort_by_cached_key(|peer| node_hash(&peer.name).0.wrapping_sub(own));
        let those = |are: fn(&Peer) -> bool| (0..ring.len()).filter(|&at| are(&ring[at])).collect();
        self.awaited = those(|peer| peer.died.is_none() && peer.unanswered > 0);
        self.dead = those(|peer| peer.died.is_some());
        self.recheck = self.dead.clone();
        self.indices =
            ring.iter().zip(0..).map(|(peer, index)| (peer.name.clone(), index)).collect();
        (self.ring, self.has_changed) = (ring, true);
    }

    pub fn presence(&self, name: &str) -> Presence {
        match self.indices.get(name).map(|&index| self.ring[index].died) {
            Some(None) => Presence::Alive,
            Some(Some(died)) if self.grace_clock < died + self.grace => Presence::Missing,
            _ => Presence::Gone,
        }
    }

    pub fn dead(&self) -> impl Iterator<Item = &str> {
        self.dead.iter().map(|&index| self.ring[index].name.as_str())
    }

    /// Whether nobody at all was answering when a node was last found dead, nor has since.
    pub fn is_isolated(&self) -> bool {
        self.is_isolated
    }

    /// Whether any presence has changed since this was last called.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn answered(&mut self, name: &str) {
        let Some(&index) = self.indices.get(name) else { return };
        let peer = &mut self.ring[index];
        (peer.unanswered, peer.is_member) = (0, true);
        (peer.died, self.last_answer) = (None, self.ticks);
        self.awaited.remove(&index);
        let was_isolated = std::mem::take(&mut self.is_isolated);
        if self.dead.remove(&index) || was_isolated {
            // A partition may have healed. If this node was alone, it cannot know who is gone.
            (self.recheck, self.has_changed) = (self.dead.clone(), true);
            for &other in self.dead.iter().filter(|_| was_isolated) {
                self.ring[other].died = Some(self.grace_clock);
            }
        }
    }

    /// Notes that an agent has come, gone or changed its state. Each is a reason to check its node.
    pub fn agent_changed(&mut self, name: &str, is_monitoring: bool) {
        let Some(&index) = self.indices.get(name) else { return };
        let was_monitoring = std::mem::replace(&mut self.ring[index].is_monitoring, is_monitoring);
        if self.dead.contains(&index) {
            self.recheck.insert(index);
        } else if was_monitoring && !is_monitoring {
            self.await_reply(index, 1);
        }
    }

    /// Notes a node that has had an agent, so that its silence counts even after our own restart.
    pub fn add_member(&mut self, name: &str) {
        self.indices.get(name).inspect(|&&index| self.ring[index].is_member = true);
    }

    /// Takes another node's suspicion. That node has done half of the waiting.
    pub fn suspect(&mut self, name: &str) {
        if let Some(&index) = self.indices.get(name).filter(|index| !self.dead.contains(index)) {
            self.await_reply(index, self.limit / 2);
        }
    }

    fn await_reply(&mut self, index: usize, unanswered: u32) {
        let peer = &mut self.ring[index];
        peer.unanswered = peer.unanswered.max(unanswered);
        self.awaited.insert(index);
    }

    pub fn tick(&mut self) -> Round<'_> {
        self.ticks += 1;
        self.expire();
        let monitored = self.monitored();
        let suspicious = self.limit / 2..self.limit / 2 + SUSPICION_REPEATS;
        let is_suspect = |&&index: &&usize| suspicious.contains(&self.ring[index].unanswered);
        let suspects =
            Vec::from_iter(self.awaited.range(monitored.clone()).filter(is_suspect).copied());

        let live = monitored.filter(|index| !self.dead.contains(index));
        let mut heartbeats = BTreeMap::from_iter(live.map(|index| (index, false)));
        // Each peer gets one in turn, which also keeps the kernel's entry for its next hop fresh.
        let round = if self.ring.len() > MONITORS { self.ring.len() } else { IDLE_ROUND };
        let turn = Some(self.ticks as usize % round).filter(|&index| index < self.ring.len());
        let dead = self.dead.range(self.last_dead + 1..).chain(&self.dead).take(DEAD_PER_TICK);
        let dead: Vec<_> = dead.copied().collect();
        self.last_dead = dead.last().copied().unwrap_or(0);
        let by_all_addresses = (self.awaited.iter().copied().chain(turn).chain(dead))
            .chain(std::mem::take(&mut self.recheck));
        heartbeats.extend(by_all_addresses.map(|index| (index, true)));
        for &index in heartbeats.keys().filter(|index| !self.dead.contains(index)) {
            self.ring[index].unanswered += 1;
            self.awaited.insert(index);
        }

        let name = |index: usize| self.ring[index].name.as_str();
        Round {
            heartbeats: heartbeats.into_iter().map(|(index, all)| (name(index), all)).collect(),
            suspects: suspects.into_iter().map(name).collect(),
        }
    }

    fn expire(&mut self) {
        let ring = &mut self.ring;
        let overdue = self.awaited.extract_if(.., |&index| ring[index].unanswered >= self.limit);
        for index in Vec::from_iter(overdue) {
            (ring[index].died, self.has_changed) = (Some(self.grace_clock), true);
            self.dead.insert(index);
            self.is_isolated = self.ticks - self.last_answer > u64::from(self.limit / 2);
        }
        // Many a Node never has an agent.
        let lost = self.dead.iter().filter(|&&index| ring[index].is_member).count();
        if lost <= ring.len() + 1 - self.dead.len() {
            self.grace_clock += 1;
            let due = self.grace_clock.checked_sub(self.grace);
            self.has_changed |= self.dead.iter().any(|&index| ring[index].died == due);
        }
    }

    /// The start of the ring, up to where enough other agents monitor the rest.
    fn monitored(&self) -> Range<usize> {
        let monitors = |(_, peer): &(usize, &Peer)| {
            peer.is_monitoring && peer.unanswered == 0 && peer.died.is_none()
        };
        let last = self.ring.iter().enumerate().filter(monitors).nth(MONITORS - 1);
        0..last.map_or(self.ring.len(), |(index, _)| index + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::{Presence::*, *};

    const TIMING: Timing =
        Timing { node_timeout: Duration::from_millis(500), node_grace: Duration::from_secs(1) };

    fn with_peers(count: usize) -> (FailureDetector, Vec<NodeName>) {
        let names: Vec<_> =
            (0..count).map(|number| NodeName::from(format!("n{number:02}"))).collect();
        let mut detector = FailureDetector::new("this", names.iter(), TIMING);
        names.iter().for_each(|name| detector.agent_changed(name, true));
        run(&mut detector, 1, &[]);
        (detector, names)
    }

    fn run(detector: &mut FailureDetector, ticks: u32, silent: &[NodeName]) {
        for _ in 0..ticks {
            let heartbeats = detector.tick().heartbeats;
            let asked: Vec<_> =
                heartbeats.into_iter().map(|(name, _)| NodeName::from(name)).collect();
            asked.iter().filter(|name| !silent.contains(name)).for_each(|it| detector.answered(it));
        }
    }

    #[test]
    fn a_silent_node_is_missing_and_then_gone() {
        let (mut detector, names) = with_peers(2);
        for (ticks, presence) in [(10, Alive), (1, Missing), (18, Missing), (1, Gone)] {
            run(&mut detector, ticks, &names[..1]);
            assert_eq!([detector.presence("n00"), detector.presence("n01")], [presence, Alive]);
        }
        run(&mut detector, 1, &[]);
        assert_eq!(detector.presence("n00"), Alive);
    }

    #[test]
    fn a_node_that_is_cut_off_gives_nobody_up() {
        let (mut detector, names) = with_peers(2);
        run(&mut detector, 1_000, &names);
        assert_eq!(detector.presence("n00"), Missing);

        for (are_members, presence) in [(true, Missing), (false, Gone)] {
            let mut restarted = FailureDetector::new("this", names.iter(), TIMING);
            names.iter().filter(|_| are_members).for_each(|name| restarted.add_member(name));
            run(&mut restarted, 1_000, &names);
            assert_eq!(restarted.presence("n00"), presence);
        }
    }

    #[test]
    fn a_suspicion_kills_only_a_node_that_does_not_answer() {
        let (mut detector, names) = with_peers(50);
        names.iter().for_each(|name| detector.suspect(name));
        run(&mut detector, 6, &names[..1]);
        let dead = names.iter().filter(|name| detector.presence(name) != Alive);
        assert!(dead.eq(&names[..1]));
    }
}
