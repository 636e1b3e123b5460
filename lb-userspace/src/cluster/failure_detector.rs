//! Which nodes' datapaths answer, as a state machine that is handed its ticks.
//!
//! The nodes form a ring, and each sends echoes to the next few, so the traffic does not grow with
//! their number. One that gets no answers tells all, and each then tries for itself: nobody is taken
//! for dead on another's word. Unanswered echoes are counted rather than time, so a stall of our own
//! condemns nobody either.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::{TICK, Timing};
use crate::plan::node_hash;

/// How many agents watch each node.
const WATCHERS: usize = 3;
/// How many dead nodes get an echo in each tick.
const DEAD_PER_TICK: usize = 2;
/// The ticks between two turns of one node, where all are watched anyway.
const IDLE_ROUND: usize = 20;
/// How often an alarm is sent.
const ALARMS: u32 = 2;

pub struct FailureDetector {
    this: String,
    /// From the node after this one, round to the one before.
    ring: Vec<Peer>,
    places: BTreeMap<String, usize>,
    /// Those that live, and owe an answer.
    doubted: BTreeSet<usize>,
    dead: BTreeSet<usize>,
    /// Those of the dead that are to get an echo out of turn.
    stirring: BTreeSet<usize>,
    /// The last of the dead that got one in turn.
    last_dead: usize,
    /// How many unanswered echoes make a node dead, and for how many ticks it is then missing.
    limit: u32,
    grace: u64,
    ticks: u64,
    /// It stands while most nodes are gone, since the fault is then likelier this node's.
    grace_clock: u64,
    /// The tick of the last answer from anyone.
    last_answer: u64,
    is_isolated: bool,
    has_changed: bool,
}

#[derive(Clone)]
struct Peer {
    name: String,
    unanswered: u32,
    /// It has an agent, which watches as this one does.
    is_watching: bool,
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
    pub echoes: Vec<(&'a str, bool)>,
    /// To be named to every peer.
    pub suspects: Vec<&'a str>,
}

impl FailureDetector {
    /// The `peers` that an agent finds as it starts are most likely forwarding already.
    pub fn new<'a>(this: &str, peers: impl Iterator<Item = &'a String>, timing: Timing) -> Self {
        let ticks = |span: Duration| span.div_duration_f32(TICK).round();
        let mut liveness = Self {
            this: this.into(),
            ring: Vec::new(),
            places: BTreeMap::new(),
            doubted: BTreeSet::new(),
            dead: BTreeSet::new(),
            stirring: BTreeSet::new(),
            last_dead: 0,
            limit: (ticks(timing.node_timeout) as u32).max(2),
            grace: ticks(timing.node_grace) as u64,
            ticks: 0,
            grace_clock: 0,
            last_answer: 0,
            is_isolated: false,
            has_changed: true,
        };
        liveness.arrange(peers, None);
        liveness
    }

    /// One that is added later must first answer.
    pub fn set_peers<'a>(&mut self, peers: impl Iterator<Item = &'a String> + Clone) {
        if !peers.clone().eq(self.places.keys()) {
            self.arrange(peers, Some(self.grace_clock));
        }
    }

    fn arrange<'a>(&mut self, peers: impl Iterator<Item = &'a String>, died: Option<u64>) {
        let peer = |name: &String| match self.places.get(name) {
            Some(&place) => self.ring[place].clone(),
            None => {
                let name = name.clone();
                Peer { name, unanswered: 1, is_watching: false, is_member: false, died }
            }
        };
        let mut ring: Vec<_> = peers.map(peer).collect();
        // By a hash, so that a rack does not watch only itself.
        let own = node_hash(&self.this).0;
        ring.sort_by_cached_key(|peer| node_hash(&peer.name).0.wrapping_sub(own));
        let those = |are: fn(&Peer) -> bool| (0..ring.len()).filter(|&at| are(&ring[at])).collect();
        self.doubted = those(|peer| peer.died.is_none() && peer.unanswered > 0);
        self.dead = those(|peer| peer.died.is_some());
        self.stirring = self.dead.clone();
        self.places =
            ring.iter().zip(0..).map(|(peer, place)| (peer.name.clone(), place)).collect();
        (self.ring, self.has_changed) = (ring, true);
    }

    pub fn presence(&self, name: &str) -> Presence {
        match self.places.get(name).map(|&place| self.ring[place].died) {
            Some(None) => Presence::Alive,
            Some(Some(died)) if self.grace_clock < died + self.grace => Presence::Missing,
            _ => Presence::Gone,
        }
    }

    pub fn dead(&self) -> impl Iterator<Item = &str> {
        self.dead.iter().map(|&place| self.ring[place].name.as_str())
    }

    /// Whether nobody at all was answering when a node was last found dead, nor has since.
    pub fn is_isolated(&self) -> bool {
        self.is_isolated
    }

    /// Whether any presence has changed since this was last called.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn answered(&mut self, name: &str) {
        let Some(&place) = self.places.get(name) else { return };
        let peer = &mut self.ring[place];
        (peer.unanswered, peer.is_member) = (0, true);
        (peer.died, self.last_answer) = (None, self.ticks);
        self.doubted.remove(&place);
        let was_isolated = std::mem::take(&mut self.is_isolated);
        if self.dead.remove(&place) || was_isolated {
            // A partition may have healed. If this node was alone, it cannot know who is gone.
            (self.stirring, self.has_changed) = (self.dead.clone(), true);
            for &other in self.dead.iter().filter(|_| was_isolated) {
                self.ring[other].died = Some(self.grace_clock);
            }
        }
    }

    /// Notes that an agent has come, gone or changed its word. Each is a reason to look at its node.
    pub fn hear_of(&mut self, name: &str, is_watching: bool) {
        let Some(&place) = self.places.get(name) else { return };
        let was_watching = std::mem::replace(&mut self.ring[place].is_watching, is_watching);
        if self.dead.contains(&place) {
            self.stirring.insert(place);
        } else if was_watching && !is_watching {
            self.doubt(place, 1);
        }
    }

    /// Notes a node that has had an agent, so that its silence counts even after our own restart.
    pub fn enrol(&mut self, name: &str) {
        self.places.get(name).inspect(|&&place| self.ring[place].is_member = true);
    }

    /// Takes a watcher's alarm. That has done half of the waiting.
    pub fn suspect(&mut self, name: &str) {
        if let Some(&place) = self.places.get(name).filter(|place| !self.dead.contains(place)) {
            self.doubt(place, self.limit / 2);
        }
    }

    fn doubt(&mut self, place: usize, unanswered: u32) {
        let peer = &mut self.ring[place];
        peer.unanswered = peer.unanswered.max(unanswered);
        self.doubted.insert(place);
    }

    pub fn tick(&mut self) -> Round<'_> {
        self.ticks += 1;
        self.bury();
        let watched = self.watched();
        let alarms = self.limit / 2..self.limit / 2 + ALARMS;
        let is_suspect = |&&place: &&usize| alarms.contains(&self.ring[place].unanswered);
        let suspects =
            Vec::from_iter(self.doubted.range(watched.clone()).filter(is_suspect).copied());

        let mut echoes: BTreeMap<_, _> = watched
            .filter(|place| !self.dead.contains(place))
            .map(|place| (place, false))
            .collect();
        // Each gets one in turn, which also keeps the kernel's entry for its next hop fresh.
        let round = if self.ring.len() > WATCHERS { self.ring.len() } else { IDLE_ROUND };
        let turn = Some(self.ticks as usize % round).filter(|&place| place < self.ring.len());
        let dead = self.dead.range(self.last_dead + 1..).chain(&self.dead).take(DEAD_PER_TICK);
        let dead: Vec<_> = dead.copied().collect();
        self.last_dead = dead.last().copied().unwrap_or(0);
        let thorough = (self.doubted.iter().copied().chain(turn).chain(dead))
            .chain(std::mem::take(&mut self.stirring));
        echoes.extend(thorough.map(|place| (place, true)));
        for &place in echoes.keys().filter(|place| !self.dead.contains(place)) {
            self.ring[place].unanswered += 1;
            self.doubted.insert(place);
        }

        let name = |place: usize| self.ring[place].name.as_str();
        Round {
            echoes: echoes.into_iter().map(|(place, all)| (name(place), all)).collect(),
            suspects: suspects.into_iter().map(name).collect(),
        }
    }

    fn bury(&mut self) {
        let ring = &mut self.ring;
        let overdue = self.doubted.extract_if(.., |&place| ring[place].unanswered >= self.limit);
        for place in Vec::from_iter(overdue) {
            (ring[place].died, self.has_changed) = (Some(self.grace_clock), true);
            self.dead.insert(place);
            self.is_isolated = self.ticks - self.last_answer > u64::from(self.limit / 2);
        }
        // Many a Node never has an agent.
        let lost = self.dead.iter().filter(|&&place| ring[place].is_member).count();
        if lost <= ring.len() + 1 - self.dead.len() {
            self.grace_clock += 1;
            let due = self.grace_clock.checked_sub(self.grace);
            self.has_changed |= self.dead.iter().any(|&place| ring[place].died == due);
        }
    }

    /// As far round as it takes for others to be watching the rest.
    fn watched(&self) -> Range<usize> {
        let watches = |(_, peer): &(usize, &Peer)| {
            peer.is_watching && peer.unanswered == 0 && peer.died.is_none()
        };
        let last = self.ring.iter().enumerate().filter(watches).nth(WATCHERS - 1);
        0..last.map_or(self.ring.len(), |(place, _)| place + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::{Presence::*, *};

    const TIMING: Timing =
        Timing { node_timeout: Duration::from_millis(500), node_grace: Duration::from_secs(1) };

    fn among(count: usize) -> (FailureDetector, Vec<String>) {
        let names: Vec<_> = (0..count).map(|number| format!("n{number:02}")).collect();
        let mut liveness = FailureDetector::new("this", names.iter(), TIMING);
        names.iter().for_each(|name| liveness.hear_of(name, true));
        run(&mut liveness, 1, &[]);
        (liveness, names)
    }

    fn run(liveness: &mut FailureDetector, ticks: u32, silent: &[String]) {
        for _ in 0..ticks {
            let echoes = liveness.tick().echoes;
            let asked: Vec<_> = echoes.into_iter().map(|(name, _)| name.to_owned()).collect();
            asked.iter().filter(|name| !silent.contains(name)).for_each(|it| liveness.answered(it));
        }
    }

    #[test]
    fn a_silent_node_is_missing_and_then_gone() {
        let (mut liveness, names) = among(2);
        for (ticks, presence) in [(10, Alive), (1, Missing), (18, Missing), (1, Gone)] {
            run(&mut liveness, ticks, &names[..1]);
            assert_eq!([liveness.presence("n00"), liveness.presence("n01")], [presence, Alive]);
        }
        run(&mut liveness, 1, &[]);
        assert_eq!(liveness.presence("n00"), Alive);
    }

    #[test]
    fn a_node_that_is_cut_off_gives_nobody_up() {
        let (mut liveness, names) = among(2);
        run(&mut liveness, 1_000, &names);
        assert_eq!(liveness.presence("n00"), Missing);

        for (are_members, presence) in [(true, Missing), (false, Gone)] {
            let mut restarted = FailureDetector::new("this", names.iter(), TIMING);
            names.iter().filter(|_| are_members).for_each(|name| restarted.enrol(name));
            run(&mut restarted, 1_000, &names);
            assert_eq!(restarted.presence("n00"), presence);
        }
    }

    #[test]
    fn an_alarm_condemns_only_a_node_that_does_not_answer() {
        let (mut liveness, names) = among(50);
        names.iter().for_each(|name| liveness.suspect(name));
        run(&mut liveness, 6, &names[..1]);
        let dead = names.iter().filter(|name| liveness.presence(name) != Alive);
        assert!(dead.eq(&names[..1]));
    }
}
