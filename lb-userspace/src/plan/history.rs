//! Remembers a frontend's earlier backends, and works out each bucket's previous home from them.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::table;

/// How many changes back a bucket's previous home is looked for.
const DEPTH: usize = 8;

/// A backend in the rotation, and its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    pub backend: SocketAddr,
    pub node: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    current: Vec<Home>,
    /// Newest first.
    past: Vec<Vec<Home>>,
}

impl History {
    /// The history of a frontend that node `this` sees for the first time.
    ///
    /// It may have just joined, and its backends with it. If so, the flows that its backends'
    /// buckets bring it are where they would be without those backends.
    pub fn begin(rotation: Vec<Home>, this: &str) -> Self {
        let others = rotation.iter().filter(|home| home.node != this).cloned().collect();
        let mut history = Self { current: others, past: Vec::new() };
        history.advance(rotation);
        history
    }

    pub fn advance(&mut self, rotation: Vec<Home>) {
        if rotation != self.current {
            let old = std::mem::replace(&mut self.current, rotation);
            // A backend that flaps must not push everything else out.
            self.past.retain(|earlier| *earlier != old);
            if !old.is_empty() {
                self.past.insert(0, old);
                self.past.truncate(DEPTH);
            }
        }
    }

    /// The node of every backend that it mentions.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.current.iter().chain(self.past.iter().flatten()).map(|home| home.node.as_str())
    }

    /// For each bucket, the node that had it before its present one, unless that is `this`. Empty
    /// if no bucket has one.
    pub fn previous_homes(&self, this: &str) -> Vec<Option<&str>> {
        if self.past.iter().flatten().all(|home| home.node == this) {
            return Vec::new();
        }
        let generations: Vec<_> =
            std::iter::once(&self.current).chain(&self.past).map(Generation::new).collect();
        // A bucket of a smaller table is a run of buckets of a larger one.
        let size = generations.iter().map(|generation| generation.table.len()).max().unwrap_or(0);
        let previous = |bucket| {
            let mut homes = generations.iter().map(|generation| generation.node(bucket, size));
            let current = homes.next().flatten();
            homes.flatten().find(|&node| Some(node) != current && node != this)
        };
        (0..size).map(previous).collect()
    }
}

struct Generation<'a> {
    homes: &'a [Home],
    table: Vec<u16>,
}

impl<'a> Generation<'a> {
    fn new(homes: &'a Vec<Home>) -> Self {
        let backends: Vec<_> = homes.iter().map(|home| home.backend).collect();
        Self { homes, table: table::build(&backends) }
    }

    fn node(&self, bucket: usize, of: usize) -> Option<&'a str> {
        let index = *self.table.get(bucket / (of / self.table.len().max(1)))?;
        Some(&self.homes[usize::from(index)].node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pods(count: u8) -> Vec<Home> {
        let home =
            |n| Home { backend: ([10, 244, n % 3, n], 80).into(), node: format!("n{}", n % 3) };
        (0..count).map(home).collect()
    }

    /// Every bucket that `history` gives to `node`, and `before` to another, names that other.
    fn assert_finds(history: &History, node: &str, before: &Vec<Home>) {
        let (previous, now, before) = (
            history.previous_homes(node),
            Generation::new(&history.current),
            Generation::new(before),
        );
        let size = previous.len();
        let moved = |&bucket: &usize| {
            now.node(bucket, size) == Some(node) && before.node(bucket, size) != Some(node)
        };
        let moved: Vec<_> = (0..size).filter(moved).collect();
        assert!(!moved.is_empty());
        assert!(moved.into_iter().all(|bucket| previous[bucket] == before.node(bucket, size)));
    }

    #[test]
    fn a_moved_bucket_names_its_old_node_across_steps_in_size() {
        for (from, to) in [(3, 6), (6, 4), (16, 17), (17, 16), (128, 129)] {
            let mut history = History::begin(pods(from), "n1");
            history.advance(pods(to));
            assert_finds(&history, "n1", &pods(from));
        }
    }

    #[test]
    fn a_node_that_joins_knows_where_its_buckets_were() {
        assert_finds(&History::begin(pods(3), "n2"), "n2", &pods(2));
    }

    #[test]
    fn with_no_backend_left_every_bucket_still_names_its_old_node() {
        let mut history = History::begin(pods(1), "n2");
        history.advance(Vec::new());
        assert_eq!(history.previous_homes("n2"), [Some("n0"); 2048]);
        assert_eq!(history.previous_homes("n0"), []);
    }
}
