//! Decides which listeners hold the replicas of a session, from the list of listeners alone.

use std::{cmp::Reverse, net::SocketAddr};

use lb_common::wire::hash::Hasher;

use super::message::Digest;

/// A session outlives the loss of all but one of them at once.
const COPIES: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SessionReplicas(Vec<Replica>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replica {
    name: u64,
    run: u32,
    /// `None` for this node.
    pub address: Option<SocketAddr>,
}

impl SessionReplicas {
    pub fn add(&mut self, node: &str, run: u32, address: Option<SocketAddr>) {
        let name =
            node.bytes().fold(Hasher::default(), |hash, byte| hash.word(byte.into())).finish();
        self.0.push(Replica { name, run, address });
    }

    /// By rendezvous hashing, so that a node which comes or goes replaces one at most.
    pub(super) fn of(&self, Digest(digest): Digest) -> Vec<&Replica> {
        let start = Hasher::default().word(u128::from_be_bytes(digest) as u64);
        let mut ranked = Vec::from_iter(&self.0);
        if ranked.len() > COPIES {
            ranked.select_nth_unstable_by_key(COPIES, |it| Reverse(start.word(it.name).finish()));
            ranked.truncate(COPIES);
        }
        ranked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change here has releases look for a session in different places.
    #[test]
    fn golden() {
        let mut replicas = SessionReplicas::default();
        (1..=9).for_each(|number| replicas.add(&format!("n{number}"), number, None));
        let of = |byte| {
            let mut numbers =
                Vec::from_iter(replicas.of(Digest([byte; 16])).iter().map(|it| it.run));
            numbers.sort();
            numbers
        };
        assert_eq!([1, 2].map(of), [[3, 7, 8], [2, 3, 6]]);
    }
}
