//! Nodes that run the real [`FailureDetector`] and [`Election`] on a network that loses, delays and splits.
//!
//! Gossip is modelled by what it does: a node's state arrives some ticks late, and an agent that cannot be
//! heard falls silent after [`SILENCE`].

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use fastrand::Rng;
use lb_common::wire::claim::{Claim, Purpose, SigningKey, Term};

use crate::{
    cluster::{Presence, Timing, agents::SILENCE, failure_detector::FailureDetector},
    election::{Actions, Election, ElectionInput, OwnedVips, QuorumState, leader},
    model::NodeName,
    plan::{Candidate, Cluster, NodeView, Placement, candidates},
};

pub const SECOND: u64 = 20;
const TIMING: Timing =
    Timing { node_timeout: Duration::from_millis(500), node_grace: Duration::from_secs(30) };
const GOSSIP_ROUND: u64 = 4;
/// The ticks after a claim, or a change among the nodes, at which a VIP is announced.
const BURST: [u64; 5] = [1, 22, 44, 84, 164];

/// What a partition cuts, each also cutting those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Plane {
    Gossip,
    Tunnel,
    Wire,
}

#[derive(Default)]
pub struct Node {
    agent: Option<Agent>,
    pub is_on: bool,
    pub is_draining: bool,
    pub stalled_until: u64,
    /// What its datapath answers for.
    pub answers: BTreeMap<IpAddr, Claim>,
    saved: OwnedVips,
    /// Heartbeats and suspicions.
    pub sent: u64,
}

struct Agent {
    detector: FailureDetector,
    election: Election,
    /// It does nothing about VIPs until then.
    ready_at: u64,
    view: View,
    claims: BTreeMap<usize, OwnedVips>,
    is_stale: bool,
}

/// The peers that are not as they should be.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct View {
    dead: BTreeSet<usize>,
    silent: BTreeSet<usize>,
    draining: BTreeSet<usize>,
}

/// Most nodes have the same view, and share what follows from it.
struct Lines {
    cluster: &'static Cluster,
    of: Vec<Vec<Candidate<'static>>>,
}

pub enum Event {
    Reply { from: usize },
    Suspicion(Vec<NodeName>),
    Gossip { from: usize },
    Silence { of: usize },
    Claim(IpAddr, Claim),
    Announce(IpAddr),
}

pub struct World {
    pub random: Rng,
    pub now: u64,
    pub nodes: Vec<Node>,
    pub vips: Vec<IpAddr>,
    /// Of every datagram and frame.
    pub loss: f32,
    names: Vec<NodeName>,
    cut: Option<(BTreeSet<usize>, Plane)>,
    events: BTreeMap<u64, Vec<(usize, Event)>>,
    lines: BTreeMap<View, Lines>,
}

fn index(name: &str) -> usize {
    name[1..].parse().unwrap()
}

impl World {
    pub fn new(seed: u64, nodes: usize, vips: u8) -> Self {
        let mut world = Self {
            random: Rng::with_seed(seed),
            now: 0,
            nodes: (0..nodes).map(|_| Node { is_on: true, ..Node::default() }).collect(),
            vips: (0..vips).map(|number| [192, 0, 2, 100 + number].into()).collect(),
            loss: 0.0,
            names: (0..nodes).map(|number| format!("n{number:03}").into()).collect(),
            cut: None,
            events: BTreeMap::new(),
            lines: BTreeMap::new(),
        };
        for node in 0..nodes {
            let mut agent = world.agent(node, View::default());
            world.names.iter().for_each(|peer| agent.detector.agent_changed(peer, true));
            world.nodes[node].agent = Some(agent);
        }
        world.run(SECOND);
        world
    }

    fn agent(&self, node: usize, view: View) -> Agent {
        let peers = self.names.iter().filter(|name| index(name) != node);
        Agent {
            detector: FailureDetector::new(&self.names[node], peers, TIMING),
            election: Election::new(self.nodes[node].saved.clone()),
            ready_at: self.now + if view.silent.is_empty() { 0 } else { SILENCE.into() },
            claims: BTreeMap::new(),
            is_stale: true,
            view,
        }
    }

    pub fn has_agent(&self, node: usize) -> bool {
        self.nodes[node].agent.is_some()
    }

    pub fn start_agent(&mut self, node: usize) {
        let silent = self.others(node).collect();
        let agent = self.agent(node, View { silent, ..View::default() });
        let this = &mut self.nodes[node];
        (this.saved, this.agent, this.is_on) = (agent.election.owned(), Some(agent), true);
        self.others(node).for_each(|other| self.link(node, other));
    }

    pub fn kill_agent(&mut self, node: usize) {
        self.nodes[node].agent = None;
        self.others(node).for_each(|other| self.link(node, other));
    }

    pub fn power_off(&mut self, node: usize) {
        self.nodes[node].is_on = false;
        self.nodes[node].answers.clear();
        self.kill_agent(node);
    }

    pub fn set_draining(&mut self, node: usize, is_draining: bool) {
        self.nodes[node].is_draining = is_draining;
        self.publish(node);
    }

    /// Replaces the partition.
    pub fn cut(&mut self, cut: Option<(BTreeSet<usize>, Plane)>) {
        let old = std::mem::replace(&mut self.cut, cut);
        for node in Vec::from_iter(old.into_iter().chain(self.cut.clone()).flat_map(|it| it.0)) {
            self.others(node).for_each(|other| self.link(node, other));
        }
    }

    pub fn responders(&self, vip: IpAddr) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].answers.contains_key(&vip)).collect()
    }

    /// What each agent makes of a node.
    pub fn presences(&self, node: usize) -> impl Iterator<Item = Presence> {
        let agents = self.others(node).filter_map(|other| self.nodes[other].agent.as_ref());
        agents.map(move |agent| agent.detector.presence(&self.names[node]))
    }

    pub fn joins(&self, plane: Plane, a: usize, b: usize) -> bool {
        let is_cut = |(side, deepest): &(BTreeSet<usize>, Plane)| {
            plane <= *deepest && side.contains(&a) != side.contains(&b)
        };
        self.nodes[a].is_on && self.nodes[b].is_on && !self.cut.as_ref().is_some_and(is_cut)
    }

    fn others(&self, node: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.nodes.len()).filter(move |&other| other != node)
    }

    fn gossips(&self, a: usize, b: usize) -> bool {
        self.joins(Plane::Gossip, a, b) && self.has_agent(a) && self.has_agent(b)
    }

    /// Lets two nodes find out whether they can gossip.
    fn link(&mut self, a: usize, b: usize) {
        for (to, from) in [(a, b), (b, a)] {
            let (delay, event) = match self.gossips(a, b) {
                true => (1, Event::Gossip { from }),
                false => (SILENCE.into(), Event::Silence { of: from }),
            };
            let delay = delay + self.random.u64(..6);
            self.post(to, delay, event);
        }
    }

    fn publish(&mut self, from: usize) {
        for to in 0..self.nodes.len() {
            // Each round of gossip brings all that the earlier ones lost.
            let lost = (0..).take_while(|_| self.random.f32() < self.loss).count() as u64;
            let delay = self.random.u64(1..6) + lost * GOSSIP_ROUND;
            self.post(to, delay, Event::Gossip { from });
        }
    }

    pub fn post(&mut self, to: usize, delay: u64, event: Event) {
        self.events.entry(self.now + delay).or_default().push((to, event));
    }

    /// Most arrive before the next tick.
    fn send(&mut self, plane: Plane, (from, to): (usize, usize), trips: u8, event: Event) {
        if self.joins(plane, from, to) && (0..trips).all(|_| self.random.f32() >= self.loss) {
            let delay = 1 + u64::from(self.random.f32() < self.loss);
            self.post(to, delay, event);
        }
    }

    fn announce(&mut self, node: usize, vip: IpAddr) {
        BURST.into_iter().for_each(|delay| self.post(node, delay, Event::Announce(vip)));
    }

    fn broadcast(&mut self, from: usize, vip: IpAddr, claim: Claim) {
        let claim =
            claim.signed(&vip.into(), Term((self.now / SECOND) as u32), &SigningKey::default());
        self.others(from)
            .for_each(|to| self.send(Plane::Wire, (from, to), 1, Event::Claim(vip, claim)));
    }

    pub fn run(&mut self, ticks: u64) {
        for _ in 0..ticks {
            self.now += 1;
            for (to, event) in self.events.remove(&self.now).unwrap_or_default() {
                match self.nodes[to].stalled_until.checked_sub(self.now) {
                    Some(delay @ 1..) => self.post(to, delay, event),
                    _ => self.deliver(to, event),
                }
            }
            for node in 0..self.nodes.len() {
                if self.has_agent(node) && self.nodes[node].stalled_until <= self.now {
                    self.watch(node);
                    self.elect(node);
                }
            }
        }
    }

    fn deliver(&mut self, to: usize, event: Event) {
        let gossip = match event {
            Event::Gossip { from } | Event::Silence { of: from } if self.gossips(to, from) => {
                Some((self.nodes[from].saved.clone(), self.nodes[from].is_draining))
            }
            _ => None,
        };
        let Node { agent, answers, .. } = &mut self.nodes[to];
        let Some(agent) = agent.as_mut() else {
            if let Event::Claim(vip, heard) = event {
                answers.retain(|own, claim| {
                    *own != vip || heard.purpose != Purpose::CLAIM || !heard.follows(claim.term())
                });
            }
            return;
        };
        match (event, gossip) {
            (Event::Reply { from }, _) => agent.detector.answered(&self.names[from]),
            (Event::Suspicion(names), _) => {
                names.iter().for_each(|name| agent.detector.suspect(name))
            }
            (Event::Gossip { from }, Some((owned, is_draining))) => {
                agent.claims.insert(from, owned);
                agent.claims.retain(|&node, held| node != to && !held.is_empty());
                agent.view.silent.remove(&from);
                agent.view.draining.retain(|&node| node != from);
                agent.view.draining.extend(is_draining.then_some(from));
                agent.detector.agent_changed(&self.names[from], true);
                agent.is_stale = true;
            }
            (Event::Silence { of }, None) => {
                agent.is_stale |= agent.view.silent.insert(of);
                agent.detector.agent_changed(&self.names[of], false);
            }
            (Event::Claim(vip, claim), _) => {
                let mut actions = Actions::default();
                agent.election.hear(vip, &claim, &mut actions);
                self.make(to, actions);
            }
            (Event::Announce(vip), _) => {
                answers.get(&vip).copied().inspect(|&claim| self.broadcast(to, vip, claim));
            }
            (Event::Gossip { .. } | Event::Silence { .. }, _) => {}
        }
    }

    fn watch(&mut self, node: usize) {
        let agent = self.nodes[node].agent.as_mut().unwrap();
        let round = agent.detector.tick();
        let heartbeats = Vec::from_iter(round.heartbeats.iter().map(|(name, _)| index(name)));
        let suspects = Vec::from_iter(round.suspects.iter().map(|&name| NodeName::from(name)));
        let has_news = agent.detector.take_changed();
        if has_news {
            (agent.view.dead, agent.is_stale) = (agent.detector.dead().map(index).collect(), true);
        }
        for vip in Vec::from_iter(self.nodes[node].answers.keys().copied().filter(|_| has_news)) {
            self.announce(node, vip);
        }
        for from in heartbeats {
            self.nodes[node].sent += 1;
            self.send(Plane::Tunnel, (from, node), 2, Event::Reply { from });
        }
        for to in self.others(node).take(if suspects.is_empty() { 0 } else { usize::MAX }) {
            self.nodes[node].sent += 1;
            self.send(Plane::Gossip, (node, to), 1, Event::Suspicion(suspects.clone()));
        }
    }

    fn elect(&mut self, node: usize) {
        let Self { nodes, names, vips, lines, now, .. } = self;
        let agent = nodes[node].agent.as_mut().unwrap();
        if *now < agent.ready_at {
            return;
        }
        let has_reviewed = std::mem::take(&mut agent.is_stale);
        if has_reviewed {
            let new = || Lines::new(names, vips, &agent.view);
            let Lines { cluster, of } = lines.entry(agent.view.clone()).or_insert_with(new);
            let this = &names[node];
            let quorum = QuorumState::of(
                this,
                cluster,
                agent.detector.is_isolated(),
                Term((*now / SECOND) as u32),
            );
            let peers = || agent.claims.iter().map(|(&peer, held)| (&names[peer], held));
            let input = |(&vip, candidates): (&IpAddr, &Vec<Candidate>)| {
                let is_new = !agent.election.has_had_an_owner(vip);
                (
                    vip,
                    Some(ElectionInput::of(
                        this,
                        candidates,
                        leader(vip, cluster, peers()),
                        is_new,
                    )),
                )
            };
            let inputs = Vec::from_iter(vips.iter().zip(&*of).map(input));
            agent.election.review(quorum, inputs);
        }
        agent.election.rest(1);
        let mut actions =
            if agent.election.has_timers() { agent.election.tick() } else { Actions::default() };
        actions.changed.extend(vips.iter().filter(|_| has_reviewed));
        self.make(node, actions);
    }

    fn make(&mut self, node: usize, actions: Actions) {
        let Node { agent, saved, answers, .. } = &mut self.nodes[node];
        let election = &agent.as_ref().unwrap().election;
        let spoken = Vec::from_iter(actions.arp_probes.into_iter().chain(actions.answers));
        let (mut claimed, mut has_news) = (Vec::new(), false);
        if !actions.changed.is_empty() {
            has_news = std::mem::replace(saved, election.owned()) != *saved;
            let old = std::mem::replace(
                answers,
                saved.keys().map(|&vip| (vip, election.claim(vip))).collect(),
            );
            claimed.extend(answers.keys().filter(|vip| old.get(vip) != answers.get(vip)));
        }
        for (vip, claim) in Vec::from_iter(spoken.into_iter().map(|vip| (vip, election.claim(vip))))
        {
            self.broadcast(node, vip, claim);
        }
        claimed.into_iter().for_each(|vip| self.announce(node, vip));
        if has_news {
            self.publish(node);
        }
    }
}

impl Lines {
    fn new(names: &[NodeName], vips: &[IpAddr], view: &View) -> Self {
        let usual = Cluster::example(1).nodes.remove("n1").unwrap();
        let node = |(node, name): (usize, &NodeName)| {
            let (alive, agent_alive) = (!view.dead.contains(&node), !view.silent.contains(&node));
            let is_draining = view.draining.contains(&node);
            (name.clone(), NodeView { alive, agent_alive, is_draining, ..usual.clone() })
        };
        let nodes = names.iter().enumerate().map(node).collect();
        let cluster = Box::leak(Box::new(Cluster { nodes, ..Cluster::default() }));
        let of =
            vips.iter().map(|&vip| candidates(vip, &[&Placement::default()], cluster)).collect();
        Self { cluster, of }
    }
}
