//! Remembers a frontend's earlier backends, and works out each bucket's previous node from them.

use std::{collections::BTreeSet, net::SocketAddr};

use lb_common::{maps::FAILOVER_REACH, wire::hash::Method};
use serde::{Deserialize, Serialize};

use super::maglev;
use crate::model::NodeName;

/// How many earlier sets of backends are kept. Each costs a table's building at every change.
const DEPTH: usize = 12;
/// How many changes back they reach. The older they are, the further apart.
const REACH: u32 = 256;

/// Where an entry node sends flows: a backend in the rotation or a node that chooses, and its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableEntry {
    pub backend: SocketAddr,
    pub node: NodeName,
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub weight: u16,
}

fn one() -> u16 {
    1
}

fn is_one(weight: &u16) -> bool {
    *weight == 1
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    current: Vec<TableEntry>,
    /// Newest first, each with how many changes ago it ended.
    past: Vec<(u32, Vec<TableEntry>)>,
    /// The code of the method of hashing.
    method: u8,
    /// The method before that, and its last backends.
    former: Option<(u8, Vec<TableEntry>)>,
}

impl History {
    /// The history of a frontend that node `this` sees for the first time.
    ///
    /// It may have just joined, and its backends with it. If so, the flows that its backends'
    /// buckets bring it are where they would be without those backends.
    pub fn begin(method: Method, rotation: Vec<TableEntry>, this: &str) -> Self {
        let others = rotation.iter().filter(|entry| *entry.node != *this).cloned().collect();
        let mut history = Self { current: others, method: method.0, ..Self::default() };
        history.advance(method, rotation);
        history.current.shrink_to_fit();
        history
    }

    pub fn advance(&mut self, method: Method, rotation: Vec<TableEntry>) {
        if method.0 != self.method {
            self.former =
                Some((std::mem::replace(&mut self.method, method.0), self.current.clone()));
        }
        if rotation == self.current {
            return;
        }
        let old = std::mem::replace(&mut self.current, rotation);
        self.current.shrink_to_fit();
        // A backend that flaps must not push everything else out.
        self.past.retain(|(age, earlier)| *earlier != old && *age < REACH);
        if !old.is_empty() {
            self.past.iter_mut().for_each(|(age, _)| *age += 1);
            self.past.insert(0, (1, old));
        }
        // Leaving a set out loses only the buckets that moved both to it and from it. Cutting the
        // oldest off would lose all that moved first in a long rollout.
        if self.past.len() > DEPTH {
            let gap = |&index: &usize| {
                let [newer, age, older] =
                    [index - 1, index, index + 1].map(|index| self.past[index].0);
                older.saturating_sub(newer) * REACH / age.max(1)
            };
            let closest = (1..self.past.len() - 1).min_by_key(gap);
            self.past.remove(closest.unwrap_or(DEPTH));
        }
    }

    /// Whether [`Self::advance`] would change nothing.
    pub fn is_at(&self, method: Method, rotation: &[TableEntry]) -> bool {
        method.0 == self.method && rotation == self.current
    }

    fn earlier(&self) -> impl Iterator<Item = &Vec<TableEntry>> {
        self.past.iter().map(|(_, entries)| entries)
    }

    /// The node of every backend that it mentions.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        let former = self.former.iter().map(|(_, entries)| entries);
        let sets = self.earlier().chain(former).chain([&self.current]);
        sets.flatten().map(|entry| entry.node.as_str())
    }

    /// Each bucket's index into the present entries.
    pub fn table(&self) -> Vec<u16> {
        table_of(&self.current)
    }

    /// The present entries, and then the earlier ones from the newest on.
    pub fn backend_sets(&self) -> impl Iterator<Item = &[TableEntry]> {
        [&self.current].into_iter().chain(self.earlier()).map(Vec::as_slice)
    }

    /// The former method of hashing, and its last entries.
    pub fn former(&self) -> Option<(Method, &[TableEntry])> {
        self.former.as_ref().map(|(method, entries)| (Method(*method), &entries[..]))
    }

    /// For each bucket, the last node before its present one that `can_be_asked`. Empty if no
    /// bucket has one. `table` is [`Self::table`].
    ///
    /// Failing that, a bucket that was on a node which `is_dead` names the node that stood in for
    /// that one until the tables were rebuilt, and so may have taken some of its flows.
    pub fn previous_nodes(
        &self,
        table: &[u16],
        can_be_asked: impl Fn(&str) -> bool,
        is_dead: impl Fn(&str) -> bool,
    ) -> NodeTable<'_> {
        let askable = self.earlier().flatten().map(|entry| entry.node.as_str());
        let mut nodes = NodeTable::among(askable.filter(|node| can_be_asked(node)));
        if nodes.nodes.is_empty() {
            return nodes;
        }
        // A bucket of a smaller table is a run of buckets of a larger one.
        let sizes = self.earlier().map(|earlier| maglev::size_for(earlier.len()));
        let size = sizes.fold(table.len(), usize::max);
        let present = nodes.spread(&self.current, table, size);
        nodes.buckets = vec![NodeTable::NONE; size];
        let tables = Vec::from_iter(self.earlier().map(|earlier| (earlier, table_of(earlier))));
        let failed_over = |(earlier, table): &(&Vec<TableEntry>, Vec<u16>)| {
            let lost = Vec::from_iter(earlier.iter().map(|entry| is_dead(&entry.node)));
            lost.contains(&true).then(|| nodes.spread(earlier, &fail_over(table, &lost), size))
        };
        let all = tables.iter().map(|(earlier, table)| nodes.spread(earlier, table, size));
        for then in Vec::from_iter(all.chain(tables.iter().filter_map(failed_over))) {
            for ((previous, then), &now) in nodes.buckets.iter_mut().zip(then).zip(&present) {
                *previous =
                    if *previous == NodeTable::NONE && then != now { then } else { *previous };
            }
        }
        nodes
    }
}

fn table_of(entries: &[TableEntry]) -> Vec<u16> {
    maglev::build(&Vec::from_iter(entries.iter().map(|entry| (entry.backend, entry.weight.max(1)))))
}

/// The table as the programs read it while these of its entries are `lost`.
fn fail_over(table: &[u16], lost: &[bool]) -> Vec<u16> {
    let substitute = |(bucket, &index): (usize, &u16)| {
        let mut reach =
            (0..=FAILOVER_REACH as usize).map(|step| table[(bucket + step) % table.len()]);
        reach.find(|&index| !lost[usize::from(index)]).unwrap_or(index)
    };
    table.iter().enumerate().map(substitute).collect()
}

/// A node for each bucket, or none.
#[derive(Default)]
pub struct NodeTable<'a> {
    /// In order.
    nodes: Vec<&'a str>,
    /// Indexes into [`Self::slots`].
    pub buckets: Vec<u16>,
}

impl<'a> NodeTable<'a> {
    const NONE: u16 = 0;

    /// The node that each bucket has in a table of these.
    pub fn of(rotation: &'a [TableEntry]) -> Self {
        let nodes = Self::among(rotation.iter().map(|entry| entry.node.as_str()));
        let table = table_of(rotation);
        Self { buckets: nodes.spread(rotation, &table, table.len()), ..nodes }
    }

    fn among(nodes: impl Iterator<Item = &'a str>) -> Self {
        Self { nodes: BTreeSet::from_iter(nodes).into_iter().collect(), buckets: Vec::new() }
    }

    pub fn slots(&self) -> impl Iterator<Item = Option<&'a str>> {
        std::iter::once(None).chain(self.nodes.iter().copied().map(Some))
    }

    /// The nodes that a `table` of these `entries` names, stretched to `size` buckets.
    fn spread(&self, entries: &[TableEntry], table: &[u16], size: usize) -> Vec<u16> {
        let number = |entry: &TableEntry| {
            self.nodes.binary_search(&&*entry.node).map_or(Self::NONE, |index| index as u16 + 1)
        };
        let numbers = Vec::from_iter(entries.iter().map(number));
        let mut buckets = vec![Self::NONE; size];
        let run_len = size.checked_div(table.len()).unwrap_or(1);
        for (run, &index) in buckets.chunks_mut(run_len).zip(table) {
            run.fill(numbers[usize::from(index)]);
        }
        buckets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const METHOD: Method = Method::FIVE_TUPLE;

    fn pods(count: u8) -> Vec<TableEntry> {
        let entry = |n| TableEntry {
            backend: ([10, 244, n % 3, n], 80).into(),
            node: format!("n{}", n % 3).into(),
            weight: 1,
        };
        (0..count).map(entry).collect()
    }

    fn previous_nodes(history: &History, can_be_asked: impl Fn(&str) -> bool) -> Vec<Option<&str>> {
        let nodes = history.previous_nodes(&history.table(), can_be_asked, |_| false);
        let slots = Vec::from_iter(nodes.slots());
        nodes.buckets.iter().map(|&index| slots[usize::from(index)]).collect()
    }

    /// Every bucket that `history` gives to `node`, and `before` to another, names that other.
    fn assert_finds(history: &History, node: &str, before: &[TableEntry]) {
        let previous = previous_nodes(history, |other| other != node);
        let size = previous.len();
        let [now, before] = [&history.current, before].map(|entries| {
            let table = table_of(entries);
            let entry = |bucket| &entries[usize::from(table[bucket * table.len() / size])];
            Vec::from_iter((0..size).map(|bucket| entry(bucket).node.as_str()))
        });
        let moved = |&bucket: &usize| now[bucket] == node && before[bucket] != node;
        let moved: Vec<_> = (0..size).filter(moved).collect();
        assert!(!moved.is_empty());
        assert!(moved.into_iter().all(|bucket| previous[bucket] == Some(before[bucket])));
    }

    #[test]
    fn a_moved_bucket_names_its_old_node_across_steps_in_size() {
        for (from, to) in [(3, 6), (6, 4), (16, 17), (17, 16), (128, 129)] {
            let mut history = History::begin(METHOD, pods(from), "n1");
            history.advance(METHOD, pods(to));
            assert_finds(&history, "n1", &pods(from));
        }
    }

    #[test]
    fn a_node_that_joins_knows_where_its_buckets_were() {
        assert_finds(&History::begin(METHOD, pods(3), "n2"), "n2", &pods(2));
    }

    #[test]
    fn with_no_backend_left_every_bucket_still_names_its_old_node() {
        let mut history = History::begin(METHOD, pods(1), "n2");
        history.advance(METHOD, Vec::new());
        assert_eq!(previous_nodes(&history, |_| true), [Some("n0"); 2048]);
        assert_eq!(previous_nodes(&history, |node| node != "n0"), []);
    }

    #[test]
    fn a_dead_previous_backend_node_gives_way_to_the_one_before() {
        let [a, b, c] = [0, 1, 2].map(|n| vec![pods(3).remove(n)]);
        let mut history = History::begin(METHOD, a, "n2");
        history.advance(METHOD, b);
        history.advance(METHOD, c);
        assert_eq!(previous_nodes(&history, |_| true), [Some("n1"); 2048]);
        assert_eq!(previous_nodes(&history, |node| node != "n1"), [Some("n0"); 2048]);
    }

    #[test]
    fn a_dead_nodes_bucket_names_the_node_that_stood_in_for_it() {
        let mut history = History::begin(METHOD, pods(3), "n9");
        history.advance(METHOD, pods(2));
        let (before, now) = (table_of(&pods(3)), history.table());
        let nodes = history.previous_nodes(&now, |node| node != "n2", |node| node == "n2");
        let slots = Vec::from_iter(nodes.slots());
        let mut moved = 0;
        for bucket in (0..2048).filter(|&bucket| before[bucket] == 2) {
            let stand_in = (bucket..).map(|next| before[next % 2048]).find(|&it| it != 2).unwrap();
            let expected = (stand_in != now[bucket]).then(|| ["n0", "n1"][usize::from(stand_in)]);
            assert_eq!(slots[usize::from(nodes.buckets[bucket])], expected);
            moved += usize::from(expected.is_some());
        }
        assert!(moved > 200);
    }

    #[test]
    fn a_bucket_that_moved_first_is_found_after_a_long_scale_out() {
        // The first pod is on n0, and all the others on n1.
        let scaled = |count| {
            pods(count)
                .into_iter()
                .zip(0..)
                .map(|(entry, n)| TableEntry { node: format!("n{}", n.min(1)).into(), ..entry })
                .collect::<Vec<_>>()
        };
        let mut history = History::begin(METHOD, scaled(1), "n1");
        (2..=60).for_each(|count| history.advance(METHOD, scaled(count)));
        assert_eq!(history.past.len(), DEPTH);
        assert!(history.past.iter().map(|(age, _)| *age).take(2).eq([1, 2]));
        assert_finds(&history, "n1", &scaled(1));
    }
}
