//! The pinned maps that the programs fill, keyed by a [`Tuple`]. They outlive the agent. While the
//! agent migrates one, the former table and the new one act as one.
//!
//! An entry is used where it is, since other hooks may still run programs that know only the former
//! table. For their sake new entries go there too, until the agent has replaced them all and sets
//! `SWITCHED`. It then moves each entry by filling before it empties, so a look-up that tries the
//! former table first cannot miss in both.
//!
//! `MOVING` and `LONGER` are constants by the time a program is verified. Both are usually empty,
//! and the kernel then removes the code for migration.

use core::{ffi::c_void, marker::PhantomData, ptr};

use aya_ebpf::{
    Global,
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::generated::{bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem},
    macros::map,
    maps::{Array, HashMap, LruHashMap, PerCpuArray},
};
use lb_common::pinned::{
    flow::{Affinity, Phase, ReturnPath},
    layout::{Kind, LONGEST_VALUE, Value},
};

use super::{maps::count_event, prelude::*};

/// The kinds that have a former table.
#[unsafe(no_mangle)]
static MOVING: Global<u32> = Global::new(0);
/// The kinds that have a table with longer values than we know.
#[unsafe(no_mangle)]
static LONGER: Global<u32> = Global::new(0);

#[map]
static SWITCHED: Array<u32> = Array::with_max_entries(1, 0);
/// A value for each kind, whose end is never written and so stays zero.
#[map]
static PADDED: PerCpuArray<Value> = PerCpuArray::with_max_entries(Kind::ALL.len() as u32, 0);

#[derive(Clone, Copy)]
struct Map(*mut c_void);

impl Map {
    #[inline(always)]
    fn of<M>(map: &'static M) -> Self {
        Self(ptr::from_ref(map).cast_mut().cast())
    }

    #[inline(always)]
    fn find(self, key: &Tuple) -> *mut c_void {
        // SAFETY: it is one of the maps below, whose keys are tuples.
        unsafe { bpf_map_lookup_elem(self.0, ptr::from_ref(key).cast()) }
    }

    #[inline(always)]
    fn has(self, key: &Tuple) -> bool {
        !self.find(key).is_null()
    }

    #[inline(always)]
    fn remove(self, key: &Tuple) -> bool {
        // SAFETY: as above.
        unsafe { bpf_map_delete_elem(self.0, ptr::from_ref(key).cast()) == 0 }
    }
}

struct PinnedTable<V> {
    kind: Kind,
    current: Map,
    former: Map,
    values: PhantomData<V>,
}

/// The agent makes the real maps. These stand in for a former table where there is none.
macro_rules! tables {
    ($($name:ident: $kind:ident, $type:ident<$value:ty>($flags:expr), $current:ident, $former:ident;)+) => {$(
        #[map]
        static $current: $type<Tuple, $value> = $type::with_max_entries(1, $flags);
        #[map]
        static $former: $type<Tuple, $value> = $type::with_max_entries(1, $flags);

        #[inline(always)]
        fn $name() -> PinnedTable<$value> {
            const { assert!(size_of::<$value>() == Kind::$kind.value_size()) };
            let (current, former) = (Map::of(&$current), Map::of(&$former));
            PinnedTable { kind: Kind::$kind, current, former, values: PhantomData }
        }
    )+};
}

tables! {
    flows: Flows, HashMap<FlowEntry>(BPF_F_NO_PREALLOC), FLOWS, FORMER_FLOWS;
    half_open: HalfOpen, LruHashMap<FlowEntry>(0), HALF_OPEN, FORMER_HALF_OPEN;
    detours: Detours, LruHashMap<Detour>(0), DETOURS, FORMER_DETOURS;
    choices: Choices, LruHashMap<Choice>(0), CHOICES, FORMER_CHOICES;
    affinities: Affinities, LruHashMap<Affinity>(0), AFFINITIES, FORMER_AFFINITIES;
    return_paths: ReturnPaths, LruHashMap<ReturnPath>(0), WAYS_BACK, FORMER_WAYS_BACK;
}

impl<V: Copy> PinnedTable<V> {
    #[inline(always)]
    fn is_among(&self, kinds: &Global<u32>) -> bool {
        kinds.load() & self.kind.bit() != 0
    }

    #[inline(always)]
    fn get(&self, key: &Tuple) -> Option<&'static mut V> {
        let mut value = ptr::null_mut();
        if self.is_among(&MOVING) {
            value = self.former.find(key);
        }
        if value.is_null() {
            value = self.current.find(key);
        }
        // SAFETY: a value of any layout begins with a `V`; see also the notes of `maps`.
        unsafe { value.cast::<V>().as_mut() }
    }

    /// Whether the value was stored.
    #[inline(always)]
    fn update(&self, key: &Tuple, value: &V, flags: u32) -> bool {
        const { assert!(size_of::<V>() <= LONGEST_VALUE) };
        let mut value = ptr::from_ref(value);
        if self.is_among(&LONGER) {
            let Some(padded) = PADDED.get_ptr_mut(self.kind as u32) else { return false };
            // SAFETY: there is room, and the kernel aligns a value to 8 bytes.
            unsafe { padded.cast::<V>().copy_from_nonoverlapping(value, 1) };
            value = padded.cast();
        }
        let store = |map: Map| {
            // SAFETY: `value` is as long as the map's values, or longer.
            unsafe {
                bpf_map_update_elem(map.0, ptr::from_ref(key).cast(), value.cast(), flags.into())
                    == 0
            }
        };
        if self.is_among(&MOVING)
            && (self.former.has(key) || (SWITCHED.get(0) == Some(&0) && !self.current.has(key)))
        {
            return store(self.former);
        }
        store(self.current)
    }

    /// Whether there was an entry.
    #[inline(always)]
    fn remove(&self, key: &Tuple) -> bool {
        if self.is_among(&MOVING) && self.former.remove(key) {
            // The agent may have copied it.
            self.current.remove(key);
            return true;
        }
        self.current.remove(key)
    }
}

/// One of the two tables of flow entries.
#[derive(Clone, Copy)]
pub enum FlowTable {
    /// Evicts the least recently used, so that a flood of first packets costs no connection.
    HalfOpen,
    /// Evicts nothing; the agent's flow GC removes its entries.
    Established,
}

impl FlowTable {
    #[inline(always)]
    pub fn get(self, key: &Tuple) -> Option<&'static mut FlowEntry> {
        match self {
            Self::HalfOpen => half_open().get(key),
            Self::Established => flows().get(key),
        }
    }

    #[inline(always)]
    fn update(self, key: &Tuple, entry: &FlowEntry, flags: u32) -> bool {
        match self {
            Self::HalfOpen => half_open().update(key, entry, flags),
            Self::Established => flows().update(key, entry, flags),
        }
    }

    /// Whether the entry was stored, in place of any other.
    #[inline(always)]
    pub fn put(self, key: &Tuple, entry: &FlowEntry) -> bool {
        self.update(key, entry, BPF_ANY)
    }

    /// Whether the key was free and the entry was stored.
    #[inline(always)]
    pub fn put_new(self, key: &Tuple, entry: &FlowEntry) -> bool {
        self.update(key, entry, BPF_NOEXIST)
    }

    #[inline(always)]
    pub fn remove(self, key: &Tuple) {
        // The only failure is that it is gone already.
        match self {
            Self::Established => drop(flows().remove(key)),
            // The agent tells evictions by how many entries neither it nor we have removed.
            Self::HalfOpen => {
                if half_open().remove(key) && key.side == Side::REQUEST {
                    count_event(Event::Settled);
                }
            }
        }
    }
}

/// The entry of the same flow for the other direction.
#[inline(always)]
pub fn reverse_entry(entry: &FlowEntry) -> Option<&'static mut FlowEntry> {
    let key = entry.to.reversed();
    let established = if entry.phase == Phase::ESTABLISHED { flows().get(&key) } else { None };
    established.or_else(|| half_open().get(&key))
}

/// A value of an LRU map. Without it, a packet takes longer or a client meets another backend.
pub trait LruEntry: Sized + 'static {
    fn lookup(key: &Tuple) -> Option<&'static mut Self>;

    fn insert(&self, key: &Tuple);

    fn delete(key: &Tuple);
}

macro_rules! lru_entries {
    ($($type:ty => $table:ident),+) => {$(
        impl LruEntry for $type {
            #[inline(always)]
            fn lookup(key: &Tuple) -> Option<&'static mut Self> {
                $table().get(key)
            }

            #[inline(always)]
            fn insert(&self, key: &Tuple) {
                $table().update(key, self, BPF_ANY);
            }

            #[inline(always)]
            fn delete(key: &Tuple) {
                // Removal takes a lock even when there is nothing to remove.
                if Self::lookup(key).is_some() {
                    $table().remove(key);
                }
            }
        }
    )+};
}

lru_entries!(Detour => detours, Choice => choices, Affinity => affinities, ReturnPath => return_paths);
