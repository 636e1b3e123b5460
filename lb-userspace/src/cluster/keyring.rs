//! Changes the cluster key without a moment in which two nodes do not understand each other.
//!
//! A node that is given a new key accepts it at once, sends with it once all accept it, and stops
//! accepting the old one once all send with the new.

use serde::{Deserialize, Serialize};

use super::Key;

/// The keys in use at one moment, as `keys.json` stores them.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub sending: Key,
    /// This key is accepted too. It differs only during a rotation.
    pub other: Key,
}

impl Keys {
    pub fn both(&self) -> [&Key; 2] {
        [&self.sending, &self.other]
    }
}

impl From<Key> for Keys {
    fn from(key: Key) -> Self {
        Self { sending: key.clone(), other: key }
    }
}

/// How far a node has come in a rotation, with keys as their fingerprints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rotation {
    /// What its key file holds.
    pub newest: String,
    pub sending: String,
    /// It accepts a second key.
    pub accepts_two: bool,
}

pub struct Keyring {
    newest: Key,
    keys: Keys,
}

impl Keyring {
    /// `in_use` is what an earlier agent had.
    pub fn new(newest: Key, in_use: Option<Keys>) -> Self {
        let mut ring =
            Self { keys: in_use.unwrap_or(newest.clone().into()), newest: newest.clone() };
        ring.offer(newest);
        ring
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn rotation(&self) -> Rotation {
        let Keys { sending, other } = &self.keys;
        let (newest, accepts_two) = (self.newest.fingerprint(), sending != other);
        Rotation { newest, sending: sending.fingerprint(), accepts_two }
    }

    /// Takes what the key file holds now.
    pub fn offer(&mut self, key: Key) {
        // If the old key has been put back, some node may be sending with the other already.
        if key != self.keys.sending {
            self.keys.other = key.clone();
        }
        self.newest = key;
    }

    /// Takes the next step if the `peers` allow it, and otherwise returns those that do not.
    pub fn follow<'a>(
        &mut self,
        peers: impl Iterator<Item = (&'a str, Option<&'a Rotation>)>,
    ) -> Vec<&'a str> {
        if self.keys.sending == self.keys.other {
            return Vec::new();
        }
        let (newest, has_switched) = (self.newest.fingerprint(), self.keys.sending == self.newest);
        let has_caught_up =
            |peer: &Rotation| peer.newest == newest && (!has_switched || peer.sending == newest);
        let behind = peers.filter(|(_, peer)| !peer.is_some_and(has_caught_up));
        let behind: Vec<_> = behind.map(|(name, _)| name).collect();
        if behind.is_empty() {
            self.keys.other = std::mem::replace(&mut self.keys.sending, self.newest.clone());
        }
        behind
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In any order, with each node hearing of the others late, and with restarts on the way.
    #[test]
    fn every_node_always_accepts_what_every_other_sends() {
        let [old, new] = [1, 2].map(|byte| Key::derive(&[byte; 32]));
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut rings = [(); 4].map(|()| Keyring::new(old.clone(), None));
            let mut heard = [(); 4].map(|()| rings.each_ref().map(Keyring::rotation));
            for _ in 0..600 {
                let (node, peer) = (rng.usize(..4), rng.usize(..4));
                match rng.u8(..10) {
                    0 => rings[node].offer(new.clone()),
                    1 => rings[node] = restarted(&rings[node]),
                    2..6 => heard[node][peer] = rings[peer].rotation(),
                    _ => drop(rings[node].follow(heard[node].iter().map(|it| ("", Some(it))))),
                }
                let all_accept = |key| rings.iter().all(|ring| ring.keys.both().contains(&key));
                assert!(rings.iter().all(|ring| all_accept(&ring.keys.sending)), "seed {seed}");
            }
            assert!(rings.iter().all(|ring| ring.keys == new.clone().into()), "seed {seed}");
        }
    }

    fn restarted(ring: &Keyring) -> Keyring {
        Keyring::new(ring.newest.clone(), Some(ring.keys.clone()))
    }

    /// An agent that cannot read `keys.json` in the middle of a rotation is cut off from its peers.
    #[test]
    fn golden() {
        let stored = include_str!("../../tests/fixtures/keys-0.1.0.json");
        let keys: Keys = serde_json::from_str(stored).unwrap();
        assert!(keys.both() == [&Key::derive(&[7; 32]), &Key::derive(&[8; 32])]);
        assert_eq!(serde_json::to_string(&keys).unwrap(), stored);
    }
}
