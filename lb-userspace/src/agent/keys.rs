//! Follows the key file, and keeps the keys in use across a restart.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use tracing::info;

use super::checkpoint_writer::note_failure;
use crate::{
    cluster::{Key, Keyring, Keys, Peer, Peers, Presence, Rotation},
    private_file,
};

pub const FILE: &str = "keys.json";

pub struct KeyFile {
    path: PathBuf,
    state_dir: PathBuf,
    /// `None` until the file has been read once.
    ring: Option<Keyring>,
    /// The last that were to be stored, and why they have not been.
    stored: Option<Keys>,
    pub failure: Option<String>,
    /// The peers that hold up a rotation.
    pub behind: Vec<String>,
}

impl KeyFile {
    pub fn new(path: PathBuf, state_dir: &Path) -> Self {
        let stored = fs::read(state_dir.join(FILE)).ok();
        let stored = stored.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self {
            path,
            state_dir: state_dir.into(),
            ring: None,
            stored,
            failure: None,
            behind: Vec::new(),
        }
    }

    pub fn keys(&self) -> Option<&Keys> {
        self.ring.as_ref().map(Keyring::keys)
    }

    pub fn rotation(&self) -> Option<Rotation> {
        self.ring.as_ref().map(Keyring::rotation)
    }

    /// Returns whether the file holds another key than it did.
    pub fn read(&mut self) -> Result<bool> {
        let (before, key) = (self.rotation(), Key::read(&self.path)?);
        match &mut self.ring {
            Some(ring) => ring.offer(key),
            None => self.ring = Some(Keyring::new(key, self.stored.clone())),
        }
        self.store();
        Ok(self.rotation() != before)
    }

    /// Rotates as far as the peers allow. One that is gone has no say.
    pub fn follow(&mut self, peers: &Peers) {
        let Some(ring) = self.ring.as_mut().filter(|_| peers.settled) else { return };
        // Nor has one that does not answer, if the others have finished without this node.
        let (newest, mut others) = (ring.rotation().newest, peers.nodes.values());
        let is_done = |keys: &Rotation| keys.sending == newest && !keys.accepts_two;
        let is_late = others.any(|peer| peer.state.keys.as_ref().is_some_and(is_done));
        let has_a_say = |peer: &Peer| match peer.presence {
            Presence::Alive => true,
            presence => !is_late && (presence == Presence::Missing || peer.agent_alive),
        };
        let voices = peers.nodes.iter().filter(|(_, peer)| has_a_say(peer));
        let voices = voices.map(|(name, peer)| (name.as_str(), peer.state.keys.as_ref()));
        // On its own, a node takes both steps at once.
        for _ in 0..2 {
            self.behind = ring.follow(voices.clone()).into_iter().map(str::to_owned).collect();
        }
        self.store();
    }

    /// After a failure, each call tries again.
    fn store(&mut self) {
        let Some(keys) = self.keys() else { return };
        let is_new = Some(keys) != self.stored.as_ref();
        if !is_new && self.failure.is_none() {
            return;
        }
        match keys.both().map(Key::fingerprint) {
            _ if !is_new || self.stored.is_none() => {}
            [sending, other] if sending == other => info!("the cluster key is now {sending}"),
            [sending, other] => {
                info!("the cluster key is changing: sending with {sending}, and accepting {other}")
            }
        }
        let path = self.state_dir.join(FILE);
        let written = private_file::write(&path, |out| Ok(serde_json::to_writer(out, keys)?));
        self.stored = self.keys().cloned();
        note_failure(&mut self.failure, written);
    }
}
