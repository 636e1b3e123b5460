//! Writes tables to free lines of the kernel's array, and shares what frontends have in common.
//!
//! Buckets depend on the backends' addresses and weights, and not on their ports. So all ports of a
//! Service, and all Services with the same pods, have one copy, which is built once.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    rc::{Rc, Weak},
    time::Instant,
};

use anyhow::Result;
use aya::Ebpf;
use lb_common::maps::{
    Algorithm, Backend, BackendSet, PathId,
    table::{Line, Table, pack_buckets, pack_slots},
};

use super::{
    allocator::{AllocatedRange, RangeAllocator},
    load,
    sys::Bulk,
};
use crate::plan::{
    NodeTable,
    maglev::{self, Weighted},
};

pub struct TableStore {
    pub lines: Bulk<u32, Line>,
    pub allocator: RangeAllocator,
    shared: HashMap<TableKey, Weak<TableLines>>,
}

/// All that a shared table is built from.
#[derive(PartialEq, Eq, Hash)]
pub enum TableKey {
    /// The buckets of a consistent table of these addresses and weights.
    Hashed(Box<[(IpAddr, u16)]>),
    /// Those of one round of turns with these weights.
    Round(Box<[u16]>),
    /// A whole table of previous nodes. For each set of backends, it has their addresses and weights,
    /// the numbers of their live paths, and whether their nodes are dead.
    PreviousNodes(Box<[Box<[EntryKey]>]>),
    /// The same, for the one set under a former method of hashing.
    FormerNodes(Box<[EntryKey]>),
}

pub type EntryKey = (IpAddr, u16, u32, bool);

/// Lines that stay taken for as long as this is held.
pub struct TableLines {
    /// Its backend slots count only if they are among the lines too.
    table: Table,
    _lines: Vec<AllocatedRange>,
}

impl TableStore {
    pub fn new(ebpf: &Ebpf, len: u32) -> Result<Self> {
        let lines = load::bulk(ebpf, "BUCKETS")?;
        Ok(Self { lines, allocator: RangeAllocator::new(0..len), shared: HashMap::new() })
    }

    /// Returns whether any lines have become free.
    pub fn reclaim(&mut self, now: Instant) -> bool {
        let has_freed = self.allocator.reclaim(now);
        if has_freed {
            self.shared.retain(|_, shared| shared.strong_count() > 0);
        }
        has_freed
    }

    fn write(&mut self, lines: impl ExactSizeIterator<Item = Line>) -> Result<AllocatedRange> {
        let range = self.allocator.take(lines.len() as u32)?;
        self.lines.write((range.start()..).zip(lines))?;
        Ok(range)
    }
}

/// Writes the tables of one frontend, and holds their lines.
pub struct Writer<'a, F> {
    pub store: &'a mut TableStore,
    pub held: Vec<Rc<TableLines>>,
    pub slot_of: F,
}

impl<F: Fn(SocketAddr) -> Backend> Writer<'_, F> {
    pub fn backend_set(
        &mut self,
        weighted: &[Weighted],
        algorithm: Algorithm,
    ) -> Result<BackendSet> {
        let weight =
            |&(_, weight): &Weighted| if algorithm == Algorithm::ROUND_ROBIN { weight } else { 1 };
        let listed = if matches!(algorithm, Algorithm::ROUND_ROBIN | Algorithm::LEAST) {
            let table_key = TableKey::Round(weighted.iter().map(weight).collect());
            self.backends(weighted, table_key, || maglev::round(weighted.iter().map(weight)))?
        } else {
            Table::default()
        };
        Ok(BackendSet { hashed: self.hashed(weighted)?, listed })
    }

    pub fn hashed(&mut self, weighted: &[Weighted]) -> Result<Table> {
        self.hashed_with(weighted, || maglev::build(weighted))
    }

    /// `build` gives what [`maglev::build`] does.
    pub fn hashed_with<B: AsRef<[u16]>>(
        &mut self,
        weighted: &[Weighted],
        build: impl FnOnce() -> B,
    ) -> Result<Table> {
        let table_key = weighted.iter().map(|&(address, weight)| (address.ip(), weight));
        self.backends(weighted, TableKey::Hashed(table_key.collect()), build)
    }

    /// A table with backend slots of its own, and the buckets of a key.
    fn backends<B: AsRef<[u16]>>(
        &mut self,
        weighted: &[Weighted],
        table_key: TableKey,
        build: impl FnOnce() -> B,
    ) -> Result<Table> {
        let slots = Vec::from_iter(weighted.iter().map(|&(address, _)| (self.slot_of)(address)));
        if slots.is_empty() {
            return Ok(Table::default());
        }
        let own = self.store.write(pack_slots(&slots))?;
        let shared = self.share(table_key, |store| {
            let built = build();
            let buckets = built.as_ref();
            let lines = store.write(pack_buckets(slots.len(), buckets))?;
            let table = Table::new((0, slots.len()), (lines.start(), buckets.len()));
            Ok(TableLines { table, _lines: vec![lines] })
        })?;
        let table = shared.with_slots(own.start());
        self.held.push(TableLines { table, _lines: vec![own] }.into());
        Ok(table)
    }

    pub fn node_table<'a>(
        &mut self,
        table_key: TableKey,
        build: impl FnOnce() -> NodeTable<'a>,
        path: impl Fn(&str) -> PathId,
    ) -> Result<Table> {
        self.share(table_key, |store| {
            let nodes = build();
            if nodes.buckets.is_empty() {
                return Ok(TableLines { table: Table::default(), _lines: Vec::new() });
            }
            let paths = Vec::from_iter(nodes.slots().map(|node| node.map_or(PathId::NONE, &path)));
            let slots = store.write(pack_slots(&paths))?;
            let buckets = store.write(pack_buckets(paths.len(), &nodes.buckets))?;
            let table =
                Table::new((slots.start(), paths.len()), (buckets.start(), nodes.buckets.len()));
            Ok(TableLines { table, _lines: vec![slots, buckets] })
        })
    }

    fn share(
        &mut self,
        table_key: TableKey,
        make: impl FnOnce(&mut TableStore) -> Result<TableLines>,
    ) -> Result<Table> {
        let shared = match self.store.shared.get(&table_key).and_then(Weak::upgrade) {
            Some(shared) => shared,
            None => {
                let shared = Rc::new(make(self.store)?);
                self.store.shared.insert(table_key, Rc::downgrade(&shared));
                shared
            }
        };
        Ok(self.held.push_mut(shared).table)
    }
}
