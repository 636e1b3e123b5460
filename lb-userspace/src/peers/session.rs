//! One run of the membership, under one identity.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use chitchat::{
    Chitchat, ChitchatConfig, ChitchatHandle, ChitchatId, FailureDetectorConfig, Version,
    spawn_chitchat,
};
use lb_common::{
    net::{Endpoint, Family},
    tunnel::{Header, Kind, Step},
};
use tokio::net::UdpSocket;

use super::{
    Identity, Peer, Peers, Roster, TICK, Word, bind, liveness::Liveness, transport::Sealed,
};

/// An agent is dead after this many of its usual intervals without news: about two seconds.
const SUSPICION: f64 = 12.0;
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// Every peer gets an echo this often, which keeps the kernel's entry for its next hop fresh.
const KEEPALIVE_TICKS: u32 = 50;
/// How many peers hear news at once; the rest hear it from them.
const FANOUT: usize = 8;
/// How many echo replies a tick reads from a socket, so that a flood cannot hold it up.
const MAX_REPLIES: usize = 8192;

pub struct Session {
    pub identity: Identity,
    gossip: ChitchatHandle,
    /// They send echoes, and keep anyone else from taking the tunnel's port.
    tunnel: Vec<(IpAddr, UdpSocket)>,
    known: BTreeMap<String, Known>,
    ticks: u32,
}

struct Known {
    liveness: Liveness,
    agent_alive: bool,
    word: Arc<Word>,
    /// The generation and version that `word` was read from.
    read: Option<(u64, Version)>,
    ticks: u32,
}

impl Session {
    pub async fn start(roster: &Roster, word: &Word) -> Result<Self> {
        let identity = roster.identity.clone();
        let mut tunnel = Vec::new();
        for &address in &identity.addresses {
            let port = SocketAddr::new(address, identity.ports.tunnel);
            tunnel.push((
                address,
                bind(port).with_context(|| format!("cannot use the tunnel port, {port}"))?,
            ));
        }
        let listen_addr = SocketAddr::new(
            *identity.addresses.first().context("this node has no address")?,
            identity.ports.membership,
        );
        let generation = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let config = ChitchatConfig {
            chitchat_id: ChitchatId::new(identity.name.as_str(), generation, listen_addr),
            cluster_id: "penstock".into(),
            gossip_interval: TICK,
            listen_addr,
            // The roster changes, so `tick` introduces us instead.
            seed_nodes: Vec::new(),
            failure_detector_config: FailureDetectorConfig {
                phi_threshold: SUSPICION,
                initial_interval: TICK,
                max_interval: 10 * TICK,
                dead_node_grace_period: FORGET_AFTER,
                ..FailureDetectorConfig::default()
            },
            marked_for_deletion_grace_period: FORGET_AFTER,
            catchup_callback: None,
            extra_liveness_predicate: None,
        };
        let gossip = spawn_chitchat(config, word.entries(), &Sealed(identity.key.clone())).await?;
        Ok(Self { identity, gossip, tunnel, known: BTreeMap::new(), ticks: 0 })
    }

    pub async fn end(self) {
        let _ = self.gossip.shutdown().await;
    }

    pub async fn say(&self, word: &Word, roster: &Roster) {
        self.gossip.with_chitchat(|gossip| word.write(gossip.self_node_state())).await;
        roster.peers.values().take(FANOUT).for_each(|addresses| self.greet(addresses));
    }

    fn greet(&self, addresses: &[IpAddr]) {
        let own = self.gossip.chitchat_id().gossip_advertise_addr;
        if let Some(&address) = addresses.iter().find(|address| address.is_ipv4() == own.is_ipv4())
        {
            let _ = self.gossip.gossip(SocketAddr::new(address, own.port()));
        }
    }

    pub async fn tick(&mut self, roster: &Roster) -> Peers {
        self.known.retain(|name, _| roster.peers.contains_key(name));
        let liveness = if self.ticks == 0 { Liveness::PRESUMED } else { Liveness::UNPROVEN };
        for name in roster.peers.keys() {
            let new = || Known {
                liveness,
                agent_alive: false,
                word: Arc::default(),
                read: None,
                ticks: 0,
            };
            self.known.entry(name.clone()).or_insert_with(new);
        }
        self.ticks = self.ticks.saturating_add(1);
        self.read_replies(roster);
        let known = &mut self.known;
        self.gossip.with_chitchat(|gossip| listen(gossip, known)).await;

        for (name, addresses) in &roster.peers {
            let Some(peer) = self.known.get_mut(name) else { continue };
            let doubtful = peer.liveness.tick(peer.agent_alive && peer.word.forwarding);
            let (keepalive, silent) = (peer.ticks % KEEPALIVE_TICKS == 0, !peer.agent_alive);
            peer.ticks = peer.ticks.wrapping_add(1);
            if doubtful || keepalive {
                addresses.iter().for_each(|&address| self.echo(address));
            }
            if silent {
                self.greet(addresses);
            }
        }

        let view = |known: &Known| Peer {
            alive: known.liveness.is_alive(),
            agent_alive: known.agent_alive,
            word: known.word.clone(),
        };
        Peers {
            nodes: self.known.iter().map(|(name, known)| (name.clone(), view(known))).collect(),
            settled: self.ticks >= Liveness::TICKS_TO_KNOW
                || self.known.values().all(|known| known.agent_alive),
            problem: None,
        }
    }

    fn header(&self, kind: Kind) -> Header {
        Header::new(kind, Step::DONE, Family::V4, self.identity.key.cookie, &Endpoint::default())
    }

    fn echo(&self, peer: IpAddr) {
        if let Some((_, socket)) =
            self.tunnel.iter().find(|(own, _)| own.is_ipv4() == peer.is_ipv4())
        {
            // An echo that cannot be sent is one that goes unanswered.
            let _ = socket.try_send_to(
                bytemuck::bytes_of(&self.header(Kind::ECHO)),
                (peer, self.identity.ports.tunnel).into(),
            );
        }
    }

    fn read_replies(&mut self, roster: &Roster) {
        let expected = self.header(Kind::ECHO_REPLY);
        let mut buffer = [0; size_of::<Header>()];
        for (_, socket) in &self.tunnel {
            for _ in 0..MAX_REPLIES {
                let Ok((len, from)) = socket.try_recv_from(&mut buffer) else { break };
                if buffer[..len] == *bytemuck::bytes_of(&expected)
                    && let Some((name, _)) =
                        roster.peers.iter().find(|(_, addresses)| addresses.contains(&from.ip()))
                    && let Some(peer) = self.known.get_mut(name)
                {
                    peer.liveness.answered();
                }
            }
        }
    }
}

/// Takes each peer's state from its newest live agent: one that restarts is there twice for a
/// while.
fn listen(gossip: &Chitchat, known: &mut BTreeMap<String, Known>) {
    known.values_mut().for_each(|peer| peer.agent_alive = false);
    let mut live: Vec<_> = gossip.live_nodes().collect();
    live.sort_by_key(|id| std::cmp::Reverse(id.generation_id));
    for id in live {
        let Some(peer) = known.get_mut(&*id.node_id).filter(|peer| !peer.agent_alive) else {
            continue;
        };
        let Some(state) = gossip.node_state(id) else { continue };
        let version = Some((id.generation_id, state.max_version()));
        if peer.read != version {
            let Some(word) = Word::read(state) else { continue };
            (peer.word, peer.read) = (Arc::new(word), version);
        }
        peer.agent_alive = true;
    }
}
