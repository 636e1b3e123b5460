//! One run of the membership, under one identity.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use chitchat::{ChitchatConfig, ChitchatHandle, ChitchatId, FailureDetectorConfig, spawn_chitchat};
use futures_util::FutureExt;

use super::{
    Identity, Keys, MemberList, NodeState, Peer, Peers, Presence,
    agents::{Agents, SILENCE},
    failure_detector::FailureDetector,
    heartbeats::Heartbeats,
    transport::Sealed,
};

/// The library gossips with so many peers, so often. That will do while they are all there are.
const GOSSIP_PEERS: usize = 3;
const GOSSIP_INTERVAL: Duration = Duration::from_millis(400);
/// Among more, news takes several steps, so one more is picked every so many ticks.
const EXTRA_GOSSIP_TICKS: u64 = 2;
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// How many peers hear news at once; the rest hear it from them.
const FANOUT: usize = 8;
/// Silent agents are greeted in turn, one in each tick, and none more often than in this many.
const GREETING_TICKS: usize = 2;

pub struct Session {
    roster: MemberList,
    names: BTreeMap<IpAddr, String>,
    gossip: ChitchatHandle,
    transport: Sealed,
    agents: Agents,
    echoes: Heartbeats,
    liveness: FailureDetector,
    /// For how many ticks each agent has said that it forwards, while its node has not answered.
    unreachable: BTreeMap<String, u32>,
    /// For each silent agent whose gossip does not open, the tick in which some last came.
    other_keys: BTreeMap<String, u64>,
    ticks: u64,
}

pub fn config(name: &str, generation: u64, listen_addr: SocketAddr) -> ChitchatConfig {
    ChitchatConfig {
        chitchat_id: ChitchatId::new(name, generation, listen_addr),
        cluster_id: "penstock".into(),
        gossip_interval: GOSSIP_INTERVAL,
        listen_addr,
        // The roster changes, so `tick` introduces us instead.
        seed_nodes: Vec::new(),
        // It only picks whom to gossip with; see `agents`.
        failure_detector_config: FailureDetectorConfig {
            phi_threshold: 12.0,
            initial_interval: GOSSIP_INTERVAL,
            max_interval: 5 * GOSSIP_INTERVAL,
            dead_node_grace_period: FORGET_AFTER,
            ..FailureDetectorConfig::default()
        },
        marked_for_deletion_grace_period: FORGET_AFTER,
        catchup_callback: None,
        extra_liveness_predicate: None,
    }
}

impl Session {
    pub async fn start(roster: &MemberList, state: &NodeState) -> Result<Self> {
        let Identity { name, addresses, ports, timing } = &roster.identity;
        let echoes = Heartbeats::open(&roster.identity)?;
        let own = *addresses.first().context("this node has no address")?;
        let address = SocketAddr::new(own, ports.membership);
        let transport = Sealed::bind(address, roster.keys.clone())?;
        let generation = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let config = config(name, generation, address);
        let mut session = Self {
            gossip: spawn_chitchat(config, state.entries(), &transport).await?,
            roster: roster.clone(),
            names: BTreeMap::new(),
            agents: Agents::default(),
            liveness: FailureDetector::new(name, roster.peers.keys(), *timing),
            unreachable: BTreeMap::new(),
            other_keys: BTreeMap::new(),
            ticks: 0,
            transport,
            echoes,
        };
        session.adopt(roster);
        session.greet(roster.peers.values().take(FANOUT));
        Ok(session)
    }

    pub fn identity(&self) -> &Identity {
        &self.roster.identity
    }

    /// The library panics on some words, though on none that a release of ours says.
    pub fn has_failed(&self) -> bool {
        self.gossip.termination_watcher().now_or_never().is_some()
    }

    /// Takes the peers and the keys of a newer roster.
    pub fn adopt(&mut self, MemberList { keys, peers, members, .. }: &MemberList) {
        self.liveness.set_peers(peers.keys());
        members.iter().for_each(|name| self.liveness.enrol(name));
        self.set_keys(keys);
        let each = peers.iter().flat_map(|(name, all)| all.iter().map(|&one| (one, name.clone())));
        self.names = each.collect();
        self.roster.peers = peers.clone();
    }

    pub fn set_keys(&mut self, keys: &Keys) {
        self.transport.set_keys(keys.clone());
        self.roster.keys = keys.clone();
    }

    pub async fn end(self) {
        let _ = self.gossip.shutdown().await;
    }

    pub async fn say(&mut self, state: &NodeState) {
        self.gossip.with_chitchat(|gossip| state.write(gossip.self_node_state())).await;
        let heard = self.roster.peers.iter().filter(|(name, _)| self.hears(name));
        self.greet(heard.map(|(_, addresses)| addresses).take(FANOUT));
    }

    /// Returns the peers as they are now, if that may be news.
    pub async fn tick(&mut self) -> Option<Peers> {
        self.ticks += 1;
        let mut has_news = self.listen().await | (self.ticks == u64::from(SILENCE));
        self.take_answers();
        self.send_echoes();
        has_news |= self.liveness.take_news() | self.count_unreachable() | self.note_other_keys();

        let silent = self.roster.peers.iter().filter(|(name, _)| !self.hears(name));
        let silent: Vec<_> = silent.map(|(_, addresses)| addresses).collect();
        let turn = self.ticks as usize % silent.len().max(GREETING_TICKS);
        self.greet(silent.get(turn).copied());
        let peers = &self.roster.peers;
        if peers.len() > GOSSIP_PEERS && self.ticks.is_multiple_of(EXTRA_GOSSIP_TICKS) {
            self.greet(peers.values().nth(getrandom::u32().unwrap_or(0) as usize % peers.len()));
        }

        let settled = self.ticks >= SILENCE.into() || silent.is_empty();
        let is_isolated = self.liveness.is_isolated();
        has_news.then(|| Peers { nodes: self.view(), settled, is_isolated, problem: None })
    }

    async fn listen(&mut self) -> bool {
        let Self { gossip, agents, roster, .. } = self;
        let is_listed = |name: &str| roster.peers.contains_key(name);
        let news = gossip.with_chitchat(|gossip| agents.listen(gossip, is_listed)).await;
        for name in &news {
            self.liveness.hear_of(name, self.hears(name));
        }
        !news.is_empty()
    }

    fn take_answers(&mut self) {
        self.transport.alarms().for_each(|name| self.liveness.suspect(&name));
        let replies = self.echoes.replies(&self.roster.keys);
        for name in replies.iter().filter_map(|address| self.names.get(address)) {
            // A node that has booted is back only with its word on which of its backends are.
            let is_booting = self.liveness.presence(name) != Presence::Alive
                && self.agents.get(name).is_some_and(|it| it.is_heard && !it.state.forwarding);
            if !is_booting {
                self.liveness.answered(name);
            }
        }
    }

    fn send_echoes(&mut self) {
        let MemberList { identity, keys, peers, .. } = &self.roster;
        let round = self.liveness.tick();
        for (addresses, all) in
            round.echoes.iter().flat_map(|&(to, all)| Some((peers.get(to)?, all)))
        {
            self.echoes.send(addresses, all, keys);
        }
        if !round.suspects.is_empty() {
            let everyone = peers.values().filter_map(|addresses| identity.post_of(addresses));
            self.transport.raise_alarm(&round.suspects, everyone);
        }
    }

    /// Returns whether that has changed for any.
    fn count_unreachable(&mut self) -> bool {
        let old = std::mem::take(&mut self.unreachable);
        for name in self.liveness.dead() {
            if self.agents.get(name).is_some_and(|it| it.is_heard && it.state.forwarding) {
                self.unreachable.insert(name.into(), old.get(name).map_or(0, |ticks| ticks + 1));
            }
        }
        // Any later change is news of the agent or of the node.
        self.unreachable.values().any(|&ticks| ticks == SILENCE)
    }

    /// Returns whether there is news of those.
    fn note_other_keys(&mut self) -> bool {
        let senders = Vec::from_iter(self.transport.unopened());
        let senders = senders.iter().filter_map(|address| self.names.get(address));
        let mut others = std::mem::take(&mut self.other_keys);
        let before = Vec::from_iter(others.keys().cloned());
        for name in senders.filter(|name| !self.hears(name)) {
            // So that it knows too, however many others it has to greet.
            if others.insert(name.clone(), self.ticks).is_none() {
                self.greet(self.roster.peers.get(name));
            }
        }
        // An agent greets its silent peers in turn.
        let patience = u64::from(SILENCE) + 2 * self.roster.peers.len() as u64;
        others.retain(|name, last| !self.hears(name) && self.ticks < *last + patience);
        self.other_keys = others;
        self.other_keys.keys().ne(&before)
    }

    fn hears(&self, name: &str) -> bool {
        self.agents.get(name).is_some_and(|known| known.is_heard)
    }

    fn greet<'a>(&self, peers: impl IntoIterator<Item = &'a Vec<IpAddr>>) {
        for post in peers.into_iter().filter_map(|addresses| self.identity().post_of(addresses)) {
            let _ = self.gossip.gossip(post);
        }
    }

    fn view(&self) -> BTreeMap<String, Peer> {
        let peer = |name: &str| Peer {
            presence: self.liveness.presence(name),
            agent_alive: self.hears(name),
            is_unreachable: self.unreachable.get(name).is_some_and(|&ticks| ticks >= SILENCE),
            has_another_key: self.other_keys.contains_key(name),
            state: self.agents.get(name).map(|known| known.state.clone()).unwrap_or_default(),
        };
        self.roster.peers.keys().map(|name| (name.clone(), peer(name))).collect()
    }
}

impl Identity {
    /// Where the agent of a peer with these addresses listens.
    fn post_of(&self, addresses: &[IpAddr]) -> Option<SocketAddr> {
        let own = self.addresses.first()?;
        let address = addresses.iter().find(|address| address.is_ipv4() == own.is_ipv4())?;
        Some(SocketAddr::new(*address, self.ports.membership))
    }
}
