//! The maps. A size of 1 stands for one that the agent sets as it loads them.
//!
//! Look-ups return `'static` references, some of them mutable and seen by other processors too.
//! Rust's rules do not cover that; the kernel's do. A value's memory stays that of a value of the
//! same map until the program ends, every value is plain data, and a race on one can at worst
//! misdirect the packet at hand.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, lpm_trie::Key},
};
use lb_common::{
    config::{
        Backend, BackendId, Frontend, FrontendId, FrontendKey, MAX_NODES, Member, MemberKey,
        NodeId, Page, Path, PathId, Settings, Source, Table, Vip,
    },
    counters::{BackendTraffic, Event, Reason, SLOTS, Traffic},
    flow::{Detour, Record, Tuple},
    hash::FlowHash,
    net::Addr,
};

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map]
static VIPS: HashMap<Addr, Vip> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static FRONTENDS: HashMap<FrontendKey, Frontend> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static SOURCES: LpmTrie<Source, u8> = LpmTrie::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static BUCKETS: Array<Page> = Array::with_max_entries(1, 0);
#[map]
static BACKENDS: Array<Backend> = Array::with_max_entries(1, 0);
#[map]
static MEMBERS: HashMap<MemberKey, Member> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static NODES: HashMap<Addr, NodeId> = HashMap::with_max_entries(2 * MAX_NODES, BPF_F_NO_PREALLOC);
#[map]
static PATHS: Array<Path> = Array::with_max_entries(2 * MAX_NODES, 0);

#[map]
static FLOWS: HashMap<Tuple, Record> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static HALF_OPEN: LruHashMap<Tuple, Record> = LruHashMap::with_max_entries(1, 0);
#[map]
static DETOURS: LruHashMap<Tuple, Detour> = LruHashMap::with_max_entries(1, 0);

#[map]
static DROPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(SLOTS, 0);
#[map]
static EVENTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(SLOTS, 0);
#[map]
static FRONTEND_STATS: PerCpuArray<Traffic> = PerCpuArray::with_max_entries(1, 0);
#[map]
static BACKEND_STATS: PerCpuArray<BackendTraffic> = PerCpuArray::with_max_entries(1, 0);
#[map]
static BUDGETS: PerCpuArray<Spent> = PerCpuArray::with_max_entries(2, 0);

#[inline(always)]
fn value<T>(pointer: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel returned the pointer for a value of this type; see the module's notes.
    pointer.map(|pointer| unsafe { &mut *pointer })
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn vip(addr: &Addr) -> Option<&'static mut Vip> {
    value(VIPS.get_ptr_mut(addr))
}

/// The frontend that a request is addressed to.
#[inline(always)]
pub fn frontend(request: &Tuple) -> Option<&'static Frontend> {
    let key = FrontendKey::new(request.protocol, &request.destination());
    value(FRONTENDS.get_ptr_mut(key)).map(|frontend| &*frontend)
}

#[inline(always)]
pub fn is_in_source_ranges(frontend: FrontendId, addr: &Addr) -> bool {
    SOURCES.get(Key::new(Source::BITS, Source { frontend, addr: *addr })).is_some()
}

#[inline(always)]
fn bucket(table: Table, hash: FlowHash) -> Option<&'static u32> {
    if table.is_empty() {
        return None;
    }
    let (page, place) = table.locate(hash);
    BUCKETS.get(page)?.get(place)
}

#[inline(always)]
pub fn backend(table: Table, hash: FlowHash) -> Option<&'static Backend> {
    BACKENDS.get(*bucket(table, hash)?)
}

#[inline(always)]
pub fn last_resort(frontend: &Frontend) -> Option<&'static Backend> {
    BACKENDS.get(frontend.last_resort.0)
}

#[inline(always)]
pub fn home(table: Table, hash: FlowHash) -> Option<&'static Path> {
    path(PathId(*bucket(table, hash)?))
}

#[inline(always)]
pub fn member(key: &MemberKey) -> Option<&'static Member> {
    value(MEMBERS.get_ptr_mut(key)).map(|member| &*member)
}

#[inline(always)]
pub fn node(addr: &Addr) -> Option<&'static NodeId> {
    value(NODES.get_ptr_mut(addr)).map(|node| &*node)
}

#[inline(always)]
pub fn path(id: PathId) -> Option<&'static Path> {
    PATHS.get(id.0)
}

/// One of the two tables of flow records.
#[derive(Clone, Copy)]
pub enum Records {
    /// Evicts the least recently used, so that a flood of first packets costs no connection.
    HalfOpen,
    /// Evicts nothing; the agent sweeps it.
    Established,
}

impl Records {
    #[inline(always)]
    pub fn get(self, key: &Tuple) -> Option<&'static mut Record> {
        value(match self {
            Self::HalfOpen => HALF_OPEN.get_ptr_mut(key),
            Self::Established => FLOWS.get_ptr_mut(key),
        })
    }

    #[inline(always)]
    fn update(self, key: &Tuple, record: &Record, flags: u32) -> bool {
        match self {
            Self::HalfOpen => HALF_OPEN.insert(key, record, flags.into()).is_ok(),
            Self::Established => FLOWS.insert(key, record, flags.into()).is_ok(),
        }
    }

    /// Whether the record was stored, in place of any other.
    #[inline(always)]
    pub fn put(self, key: &Tuple, record: &Record) -> bool {
        self.update(key, record, BPF_ANY)
    }

    /// Whether the key was free and the record was stored.
    #[inline(always)]
    pub fn put_new(self, key: &Tuple, record: &Record) -> bool {
        self.update(key, record, BPF_NOEXIST)
    }

    #[inline(always)]
    pub fn remove(self, key: &Tuple) {
        // The only failure is that it is gone already.
        let _ = match self {
            Self::HalfOpen => HALF_OPEN.remove(key),
            Self::Established => FLOWS.remove(key),
        };
    }
}

#[inline(always)]
pub fn detour(request: &Tuple) -> Option<&'static mut Detour> {
    value(DETOURS.get_ptr_mut(request))
}

#[inline(always)]
pub fn remember_detour(request: &Tuple, detour: &Detour) {
    // Without it, the flow's next packet searches again.
    let _ = DETOURS.insert(request, detour, BPF_ANY.into());
}

#[inline(always)]
pub fn forget_detour(request: &Tuple) {
    // Removal takes a lock even when there is nothing to remove.
    if detour(request).is_some() {
        let _ = DETOURS.remove(request);
    }
}

#[inline(always)]
fn increment(counters: &PerCpuArray<u64>, slot: u32) {
    if let Some(counter) = value(counters.get_ptr_mut(slot)) {
        *counter += 1;
    }
}

#[inline(always)]
pub fn count_drop(reason: Reason) {
    increment(&DROPS, reason as u32);
}

#[inline(always)]
pub fn count_event(event: Event) {
    increment(&EVENTS, event as u32);
}

#[inline(always)]
pub fn frontend_traffic(id: FrontendId) -> Option<&'static mut Traffic> {
    value(FRONTEND_STATS.get_ptr_mut(id.0))
}

#[inline(always)]
pub fn backend_traffic(id: BackendId) -> Option<&'static mut BackendTraffic> {
    value(BACKEND_STATS.get_ptr_mut(id.0))
}

/// Work that a stranger can cause, and that each processor therefore does only so often.
#[derive(Clone, Copy)]
pub enum Budget {
    Searches,
    IcmpErrors,
}

#[repr(C)]
struct Spent {
    period: u32,
    count: u32,
}

impl Budget {
    /// A period lasts 2²⁶ ns, about a fifteenth of a second.
    const PERIOD_BITS: u32 = 26;

    /// Whether there was anything left to spend.
    #[inline(always)]
    pub fn spend(self) -> bool {
        let allowed = match self {
            Self::Searches => 4096,
            Self::IcmpErrors => 64,
        };
        let Some(spent) = value(BUDGETS.get_ptr_mut(self as u32)) else { return false };
        let period = (super::now().0 >> Self::PERIOD_BITS) as u32;
        if spent.period != period {
            *spent = Spent { period, count: 0 };
        }
        spent.count += 1;
        spent.count <= allowed
    }
}
