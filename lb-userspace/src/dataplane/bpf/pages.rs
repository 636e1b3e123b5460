//! Writes tables to free lines of the kernel's array, and shares what frontends have in common.
//!
//! Buckets depend on the backends' addresses and weights, and not on their ports. So all ports of a
//! Service, and all Services with the same pods, have one copy, which is built once.

use std::{
    collections::HashMap,
    net::IpAddr,
    rc::{Rc, Weak},
    time::Instant,
};

use anyhow::Result;
use aya::Ebpf;
use lb_common::maps::{
    Backend, PathId,
    table::{Line, Table, pack_buckets, pack_slots},
};

use super::{
    load,
    slots::{SlotRange, Slots},
    sys::Bulk,
};
use crate::plan::NodeTable;

pub struct Pages {
    lines: Bulk<u32, Line>,
    pub slots: Slots,
    shared: HashMap<Recipe, Weak<Part>>,
}

/// All that a shared part is built from.
#[derive(PartialEq, Eq, Hash)]
pub enum Recipe {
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
pub struct Part {
    /// Its backend slots count only if they are among the lines too.
    table: Table,
    _lines: Vec<SlotRange>,
}

/// The parts of one frontend's tables.
pub type Parts = Vec<Rc<Part>>;

impl Pages {
    pub fn new(ebpf: &Ebpf, len: u32) -> Result<Self> {
        let lines = load::bulk(ebpf, "BUCKETS")?;
        Ok(Self { lines, slots: Slots::new(0..len), shared: HashMap::new() })
    }

    /// Goes on with the array of `larger`, which has been filled from this one's.
    pub fn move_to(&mut self, larger: Self) {
        self.lines = larger.lines;
        self.slots.grow_to(larger.slots.len());
    }

    /// A table with backend slots of its own, and the buckets of a recipe.
    pub fn backends(
        &mut self,
        slots: &[Backend],
        recipe: Recipe,
        build: impl FnOnce() -> Vec<u16>,
        parts: &mut Parts,
    ) -> Result<Table> {
        if slots.is_empty() {
            return Ok(Table::default());
        }
        let own = self.write(pack_slots(slots))?;
        let shared = self.share(recipe, parts, |pages| {
            let buckets = build();
            let lines = pages.write(pack_buckets(slots.len(), &buckets))?;
            let table = Table::new((0, slots.len()), (lines.start(), buckets.len()));
            Ok(Part { table, _lines: vec![lines] })
        })?;
        let table = shared.with_slots(own.start());
        parts.push(Part { table, _lines: vec![own] }.into());
        Ok(table)
    }

    pub fn node_table<'a>(
        &mut self,
        recipe: Recipe,
        build: impl FnOnce() -> NodeTable<'a>,
        path: impl Fn(&str) -> PathId,
        parts: &mut Parts,
    ) -> Result<Table> {
        self.share(recipe, parts, |pages| {
            let nodes = build();
            if nodes.buckets.is_empty() {
                return Ok(Part { table: Table::default(), _lines: Vec::new() });
            }
            let paths = Vec::from_iter(nodes.slots().map(|node| node.map_or(PathId::NONE, &path)));
            let slots = pages.write(pack_slots(&paths))?;
            let buckets = pages.write(pack_buckets(paths.len(), &nodes.buckets))?;
            let table =
                Table::new((slots.start(), paths.len()), (buckets.start(), nodes.buckets.len()));
            Ok(Part { table, _lines: vec![slots, buckets] })
        })
    }

    /// Returns whether any lines have become free.
    pub fn reclaim(&mut self, now: Instant) -> bool {
        let has_freed = self.slots.reclaim(now);
        if has_freed {
            self.shared.retain(|_, part| part.strong_count() > 0);
        }
        has_freed
    }

    fn share(
        &mut self,
        recipe: Recipe,
        parts: &mut Parts,
        make: impl FnOnce(&mut Self) -> Result<Part>,
    ) -> Result<Table> {
        let part = match self.shared.get(&recipe).and_then(Weak::upgrade) {
            Some(part) => part,
            None => {
                let part = Rc::new(make(self)?);
                self.shared.insert(recipe, Rc::downgrade(&part));
                part
            }
        };
        Ok(parts.push_mut(part).table)
    }

    fn write(&mut self, lines: impl ExactSizeIterator<Item = Line>) -> Result<SlotRange> {
        let place = self.slots.take(lines.len() as u32)?;
        self.lines.write((place.start()..).zip(lines))?;
        Ok(place)
    }
}
