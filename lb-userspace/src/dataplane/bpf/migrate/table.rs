//! A table and the one that it replaces, which act as one here as they do in the programs.

use std::{io, marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use lb_common::pinned::{flow::Tuple, layout::Value};

use super::generation::Generation;
use crate::dataplane::bpf::sys::{FlowMap, Put};

pub struct Pair {
    pub former: Option<Arc<Generation>>,
    pub current: Arc<Generation>,
}

impl Pair {
    /// In the order in which the programs look.
    pub fn both(&self) -> impl Iterator<Item = &Arc<Generation>> {
        self.former.iter().chain([&self.current])
    }

    /// Returns how many entries it found in the former table. Those that do not fit stay there.
    pub fn move_entries(&self) -> io::Result<u64> {
        let Some(former) = &self.former else { return Ok(0) };
        let (mut found, mut has_room) = (0, true);
        former.map.for_each(|key, &()| {
            found += 1;
            has_room = has_room && self.move_entry(&former.map, key).is_ok();
        })?;
        Ok(found)
    }

    /// The programs use the former entry for as long as it is there, so its value counts.
    fn move_entry(&self, from: &FlowMap, key: &Tuple) -> io::Result<()> {
        let (to, known) = (&self.current.map, ..self.current.kind.value_size());
        let Some(copy) = from.get::<Value>(key) else { return Ok(()) };
        let is_copy = |value: Value| value[known] == copy[known];
        to.put(key, &copy, Put::Any)?;
        match from.take::<Value>(key) {
            // It may be gone again by now.
            Some(last) if !is_copy(last) => drop(to.put(key, &last, Put::Existing)),
            None if to.get(key).is_some_and(is_copy) => drop(to.take::<()>(key)),
            _ => {}
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct TablePair<'a, V> {
    pub(super) pair: &'a Pair,
    pub(super) is_switched: bool,
    pub(super) values: PhantomData<V>,
}

impl<V: Pod> TablePair<'_, V> {
    /// Entries may be removed meanwhile.
    pub fn for_each(&self, mut visit: impl FnMut(&Tuple, &V)) -> io::Result<()> {
        self.pair.both().try_for_each(|table| table.map.for_each(&mut visit))
    }

    pub fn get(&self, key: &Tuple) -> Option<V> {
        self.pair.both().find_map(|table| table.map.get(key))
    }

    /// Removes an entry and returns what it held at that instant.
    pub fn take(&self, key: &Tuple) -> Option<V> {
        self.pair.both().fold(None, |taken, table| taken.or(table.map.take(key)))
    }

    /// Adds an entry, unless the key is taken.
    pub fn put_new(&self, key: &Tuple, value: &V) -> io::Result<()> {
        let Pair { former, current } = self.pair;
        if former.is_some() && self.get(key).is_some() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let table = former.as_ref().filter(|_| !self.is_switched).unwrap_or(current);
        table.map.put(key, value, Put::New)
    }
}
