//! Rotates the cluster key, as far as the peers allow.

use crate::{
    cluster::{Key, Keyring, Keys, Peer, Peers, Presence, Rotation},
    model::NodeName,
};

pub struct KeyRotation {
    /// Or why the key file has not been read yet.
    ring: Result<Keyring, String>,
    /// Those that an earlier agent had in use.
    inherited: Option<Keys>,
    /// The peers that hold up a rotation.
    pub behind: Vec<NodeName>,
}

impl KeyRotation {
    pub fn new(key: Result<Key, String>, inherited: Option<Keys>) -> Self {
        let ring = key.map(|key| Keyring::new(key, inherited.clone()));
        Self { ring, inherited, behind: Vec::new() }
    }

    /// A node on its own may well have none.
    pub fn get(&self) -> Result<&Keys, &str> {
        self.ring.as_ref().map(Keyring::keys).map_err(String::as_str)
    }

    pub fn rotation(&self) -> Option<Rotation> {
        self.ring.as_ref().ok().map(Keyring::rotation)
    }

    /// Takes what the key file holds, and returns whether that is new.
    pub fn offer(&mut self, key: Result<Key, String>) -> bool {
        let before = self.rotation();
        match (&mut self.ring, key) {
            (Ok(ring), Ok(key)) => ring.offer(key),
            // One that cannot be read just now is no reason to give up the last.
            (Ok(_), Err(_)) => {}
            (Err(_), key) => *self = Self::new(key, self.inherited.take()),
        }
        self.rotation() != before
    }

    /// A peer that is gone has no say.
    pub fn follow(&mut self, peers: &Peers) {
        let Some(ring) = self.ring.as_mut().ok().filter(|_| peers.settled) else { return };
        // Nor has one that does not answer, if the others have finished without this node.
        let (newest, mut others) = (ring.rotation().newest, peers.nodes.values());
        let is_done = |keys: &Rotation| keys.sending == newest && !keys.accepts_two;
        let is_late = others.any(|peer| peer.state.keys.as_ref().is_some_and(is_done));
        let has_a_say = |peer: &Peer| match peer.presence {
            Presence::Alive => true,
            presence => !is_late && (presence == Presence::Missing || peer.agent_alive),
        };
        let voters = peers.nodes.iter().filter(|(_, peer)| has_a_say(peer));
        let voters = voters.map(|(name, peer)| (name.as_str(), peer.state.keys.as_ref()));
        // On its own, a node takes both steps at once.
        for _ in 0..2 {
            self.behind = ring.follow(voters.clone()).into_iter().map(NodeName::from).collect();
        }
    }
}
