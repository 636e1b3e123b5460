//! Writes source ranges. Frontends that allow the same clients share one set, whatever their Service.
//!
//! A set never changes: an edit writes a new one whole, and then switches the frontend to it.

use std::{collections::BTreeMap, rc::Rc, time::Instant};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{LpmTrie, MapData, lpm_trie::Key},
};
use ipnet::IpNet;
use lb_common::maps::{FilterId, Source};

use super::{allocator::QUARANTINE, load, sys::Raw};
use crate::policy::Filter;

pub struct Filters {
    trie: LpmTrie<MapData, Raw<Source>, u8>,
    /// Each with since when no frontend has used it.
    sets: BTreeMap<Filter, (Rc<FilterId>, Option<Instant>)>,
    last: FilterId,
    /// Some set may be unused.
    is_untidy: bool,
}

impl Filters {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        let trie = load::map(ebpf, "SOURCES")?;
        Ok(Self { trie, sets: BTreeMap::new(), last: FilterId::CLOSED, is_untidy: false })
    }

    /// The set stays in the kernel for as long as the result is held.
    pub fn write(&mut self, filter: Option<&Filter>) -> Result<Rc<FilterId>> {
        let Some(filter) = filter else { return Ok(FilterId::OPEN.into()) };
        self.is_untidy = true;
        if let Some((id, unused_since)) = self.sets.get_mut(filter) {
            *unused_since = None;
            return Ok(id.clone());
        }
        let next = self.last.0.checked_add(1);
        self.last.0 = next.context("all numbers for filters are used up; restart the agent")?;
        let id = self.last;
        let written =
            filter.ranges().iter().try_for_each(|it| self.trie.insert(&key(id, it), 1, 0));
        if written.is_err() {
            remove(&mut self.trie, id, filter);
        }
        written.context("the kernel refuses its source ranges")?;
        Ok(self.sets.entry(filter.clone()).or_insert((id.into(), None)).0.clone())
    }

    /// For when a result of [`Self::write`] has been dropped.
    pub fn note_release(&mut self) {
        self.is_untidy = true;
    }

    /// Removes the sets that no packet can still be looking at.
    pub fn reclaim(&mut self, now: Instant) {
        if !std::mem::take(&mut self.is_untidy) {
            return;
        }
        self.sets.retain(|filter, (id, unused_since)| {
            if Rc::strong_count(id) > 1 {
                return true;
            }
            let rests = now < *unused_since.get_or_insert(now) + QUARANTINE;
            if !rests {
                remove(&mut self.trie, **id, filter);
            }
            self.is_untidy |= rests;
            rests
        });
    }
}

/// Removal fails only for what is not there.
fn remove(trie: &mut LpmTrie<MapData, Raw<Source>, u8>, id: FilterId, filter: &Filter) {
    filter.ranges().iter().for_each(|range| drop(trie.remove(&key(id, range))));
}

fn key(filter: FilterId, range: &IpNet) -> Key<Raw<Source>> {
    let host_bits = u32::from(range.max_prefix_len() - range.prefix_len());
    Key::new(Source::BITS - host_bits, Raw(Source { filter, addr: range.addr().into() }))
}
