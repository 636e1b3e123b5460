//! The maps. A size of 1 stands for one that the agent sets as it loads them.
//!
//! Look-ups return `'static` references, some of them mutable and seen by other processors too.
//! Rust's rules do not cover that; the kernel's do. A value's memory stays that of a value of the
//! same map until the program ends, every value is plain data, and a race on one can at worst
//! misdirect the packet at hand.

use aya_ebpf::{
    Global,
    bindings::{BPF_ANY, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key},
};
use lb_common::{
    maps::{
        Backend, BackendId, BackendKey, BackendState, FilterId, Frontend, FrontendId, FrontendKey,
        MAX_NODES, NodeId, Path, PathId, SchedulerCounts, Settings, Source, Uplink, Vip,
        explain::Answer,
        fragment::Datagram,
        frontend_cache::{self, CachedFrontend},
        table::{Line, Table},
        vip_bitmap,
    },
    net::{Addr, IfIndex, proxy},
    pinned::{
        counters::{BackendTraffic, Event, Reason, SLOTS, Traffic},
        flow::{Affinity, Choice, Detour, FlowEntry, ReturnPath, Side, Tuple},
    },
    wire::{
        claim::{NeighbourEvent, Sip},
        hash::FlowHash,
    },
};

use super::inherited;
use crate::packet::Packet;

/// Only an array that could be mapped begins on a cache line. With traffic over 10,000 Services, that
/// saves a tenth of the time.
const ALIGNED: u32 = BPF_F_MMAPABLE;

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map]
static SIEVE: Array<u64> = Array::with_max_entries(vip_bitmap::WORDS, 0);
#[map]
static VIPS: HashMap<Addr, Vip> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static FRONTENDS: HashMap<FrontendKey, Frontend> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static LANES: Array<CachedFrontend> = Array::with_max_entries(1, ALIGNED);
#[unsafe(no_mangle)]
static LANE_COUNT: Global<u32> = Global::new(1);
#[map]
static SOURCES: LpmTrie<Source, u8> = LpmTrie::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static BUCKETS: Array<Line> = Array::with_max_entries(1, ALIGNED);
#[map]
static BACKENDS: Array<Backend> = Array::with_max_entries(1, 0);
#[map]
static MEMBERS: HashMap<BackendKey, BackendState> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static BACKEND_HOSTS: HashMap<Addr, u8> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static NODES: HashMap<Addr, NodeId> = HashMap::with_max_entries(2 * MAX_NODES, BPF_F_NO_PREALLOC);
#[map]
static PATHS: Array<Path> = Array::with_max_entries(2 * MAX_NODES, ALIGNED);
#[map]
static NEXT_PEERS: Array<NodeId> = Array::with_max_entries(MAX_NODES, 0);
#[map]
static TALLIES: Array<SchedulerCounts> = Array::with_max_entries(1, 0);
#[map]
static BIASES: Array<u32> = Array::with_max_entries(1, 0);

#[map]
static DATAGRAMS: LruHashMap<Tuple, Datagram> = LruHashMap::with_max_entries(8192, 0);

#[map]
static DROPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(SLOTS, 0);
#[map]
static EVENTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(SLOTS, 0);
#[map]
static FRONTEND_STATS: PerCpuArray<Traffic> = PerCpuArray::with_max_entries(1, 0);
#[map]
static BACKEND_STATS: PerCpuArray<BackendTraffic> = PerCpuArray::with_max_entries(1, 0);
#[map]
static BUDGETS: PerCpuArray<Spent> = PerCpuArray::with_max_entries(5, 0);
#[map]
static HEADERS: PerCpuArray<proxy::Header> = PerCpuArray::with_max_entries(1, 0);
#[map]
static ANSWERS: PerCpuArray<(Answer, Packet)> = PerCpuArray::with_max_entries(1, 0);
#[map]
static DEFERRED: Array<u32> = Array::with_max_entries(1, 0);
#[map]
static HEARINGS: PerCpuArray<(NeighbourEvent, Sip)> = PerCpuArray::with_max_entries(1, 0);
#[map]
static HEARD: RingBuf = RingBuf::with_byte_size(1 << 18, 0);

#[inline(always)]
pub(super) fn value<T>(pointer: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel returned the pointer for a value of this type; see the module's notes.
    pointer.map(|pointer| unsafe { &mut *pointer })
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn uplink(device: IfIndex) -> Option<&'static Uplink> {
    settings()?.uplink(device)
}

#[inline(always)]
pub fn is_multihomed() -> bool {
    settings().is_some_and(|settings| settings.is_multihomed.is_set())
}

#[inline(always)]
pub fn may_be_a_vip(addr: &Addr) -> bool {
    let (word, bit) = vip_bitmap::locate(addr);
    SIEVE.get(word).is_some_and(|word| word & bit != 0)
}

#[inline(always)]
pub fn vip(addr: &Addr) -> Option<&'static mut Vip> {
    value(VIPS.get_ptr_mut(addr))
}

/// A VIP that only some nodes may send from.
#[inline(always)]
pub fn relayed_vip(addr: &Addr) -> Option<&'static Vip> {
    settings().filter(|settings| settings.has_relays.is_set())?;
    let key = *addr;
    vip(&key).map(|vip| &*vip).filter(|vip| vip.is_relayed.is_set())
}

/// Room to check a claim in, which would not fit on the stack.
#[inline(always)]
pub fn hearing() -> Option<&'static mut (NeighbourEvent, Sip)> {
    value(HEARINGS.get_ptr_mut(0))
}

/// What does not fit is lost: claims and queries are repeated.
#[inline(always)]
pub fn tell(heard: &NeighbourEvent) {
    let _ = HEARD.output::<NeighbourEvent>(heard, 0);
}

/// Whether all that is sent to an address is ours, and not just what matches a frontend.
#[inline(always)]
pub fn is_wholly_ours(addr: &Addr) -> bool {
    vip(addr).is_some_and(|vip| !vip.is_node_address.is_set())
}

/// The frontend that a request is addressed to.
#[inline(always)]
pub fn frontend(request: &Tuple) -> Option<&'static Frontend> {
    let key = FrontendKey::new(request.protocol, &request.destination());
    value(FRONTENDS.get_ptr_mut(key)).map(|frontend| &*frontend)
}

/// One that is being rewritten may send a packet to the wrong node, which passes it on.
#[inline(always)]
pub fn lane(request: &Tuple) -> Option<&'static CachedFrontend> {
    let place =
        frontend_cache::place(&request.dst, request.dst_port, request.protocol, LANE_COUNT.load());
    LANES.get(place).filter(|lane| lane.takes(request))
}

#[inline(always)]
pub fn admits(filter: FilterId, addr: &Addr) -> bool {
    filter == FilterId::OPEN
        || SOURCES.get(Key::new(Source::BITS, Source { filter, addr: *addr })).is_some()
}

#[inline(always)]
fn line(index: u32) -> Option<&'static Line> {
    BUCKETS.get(index)
}

#[inline(always)]
pub fn backend(table: Table, bucket: u32) -> Option<&'static Backend> {
    table.get(bucket, line)
}

#[inline(always)]
pub fn backend_by(id: BackendId) -> Option<&'static Backend> {
    BACKENDS.get(id.0)
}

#[inline(always)]
pub fn tally(id: BackendId) -> Option<&'static mut SchedulerCounts> {
    value(TALLIES.get_ptr_mut(id.0))
}

/// The live flows in the whole cluster, as far as this node can tell.
#[inline(always)]
pub fn load(id: BackendId) -> Option<u32> {
    Some((tally(id)?.net.wrapping_add(*BIASES.get(id.0)?) as i32).max(0) as u32)
}

#[inline(always)]
pub fn home(table: Table, hash: FlowHash) -> Option<&'static Path> {
    path(*table.get(hash.bucket(table.buckets), line)?)
}

#[inline(always)]
pub fn member(key: &BackendKey) -> Option<&'static BackendState> {
    value(MEMBERS.get_ptr_mut(key)).map(|member| &*member)
}

#[inline(always)]
pub fn has_a_backend_at(addr: &Addr) -> bool {
    BACKEND_HOSTS.get_ptr(addr).is_some()
}

#[inline(always)]
pub fn node(addr: &Addr) -> Option<&'static NodeId> {
    value(NODES.get_ptr_mut(addr)).map(|node| &*node)
}

#[inline(always)]
pub fn path(id: PathId) -> Option<&'static Path> {
    PATHS.get(id.0)
}

/// The live peer with the next higher number.
#[inline(always)]
pub fn peer_after(node: NodeId) -> Option<NodeId> {
    NEXT_PEERS.get(node.0).copied().filter(|&next| next != NodeId::THIS)
}

/// Room for a PROXY header, which would not fit on the stack.
#[inline(always)]
pub fn proxy_header() -> Option<&'static mut proxy::Header> {
    value(HEADERS.get_ptr_mut(0))
}

/// Likewise, with the packet that is asked about. Only its tuple and family are ever written.
#[inline(always)]
pub fn answer() -> Option<&'static mut (Answer, Packet)> {
    value(ANSWERS.get_ptr_mut(0))
}

/// Whether XDP has ever left tc a packet that was not in the tunnel.
#[inline(always)]
pub fn has_deferred() -> bool {
    DEFERRED.get(0).is_some_and(|&deferred| deferred != 0)
}

#[inline(always)]
pub fn note_deferral() {
    // Written once, so that processors do not fight over it.
    if let Some(deferred) = value(DEFERRED.get_ptr_mut(0)).filter(|deferred| **deferred == 0) {
        *deferred = 1;
    }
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
    pub fn get(self, key: &Tuple) -> Option<&'static mut FlowEntry> {
        match self {
            Self::HalfOpen => inherited::half_open().get(key),
            Self::Established => inherited::flows().get(key),
        }
    }

    #[inline(always)]
    fn update(self, key: &Tuple, record: &FlowEntry, flags: u32) -> bool {
        match self {
            Self::HalfOpen => inherited::half_open().update(key, record, flags),
            Self::Established => inherited::flows().update(key, record, flags),
        }
    }

    /// Whether the record was stored, in place of any other.
    #[inline(always)]
    pub fn put(self, key: &Tuple, record: &FlowEntry) -> bool {
        self.update(key, record, BPF_ANY)
    }

    /// Whether the key was free and the record was stored.
    #[inline(always)]
    pub fn put_new(self, key: &Tuple, record: &FlowEntry) -> bool {
        self.update(key, record, BPF_NOEXIST)
    }

    #[inline(always)]
    pub fn remove(self, key: &Tuple) {
        // The only failure is that it is gone already.
        match self {
            Self::Established => drop(inherited::flows().remove(key)),
            // What else leaves this table, the agent has swept or the kernel has evicted.
            Self::HalfOpen => {
                if inherited::half_open().remove(key) && key.side == Side::REQUEST {
                    count_event(Event::Settled);
                }
            }
        }
    }
}

/// What a node may forget: without it, a packet takes longer or a client meets another backend.
pub trait Memo: Sized + 'static {
    fn recall(key: &Tuple) -> Option<&'static mut Self>;

    fn remember(&self, key: &Tuple);

    fn remove(key: &Tuple);

    #[inline(always)]
    fn forget(key: &Tuple) {
        // Removal takes a lock even when there is nothing to remove.
        if Self::recall(key).is_some() {
            Self::remove(key);
        }
    }
}

macro_rules! memos {
    ($($type:ty => $table:ident),+) => {$(
        impl Memo for $type {
            #[inline(always)]
            fn recall(key: &Tuple) -> Option<&'static mut Self> {
                inherited::$table().get(key)
            }

            #[inline(always)]
            fn remember(&self, key: &Tuple) {
                inherited::$table().update(key, self, BPF_ANY);
            }

            #[inline(always)]
            fn remove(key: &Tuple) {
                inherited::$table().remove(key);
            }
        }
    )+};
}

memos!(Detour => detours, Choice => choices, Affinity => affinities, ReturnPath => ways_back);

/// Too short-lived to be worth handing to the next agent.
impl Memo for Datagram {
    #[inline(always)]
    fn recall(key: &Tuple) -> Option<&'static mut Self> {
        value(DATAGRAMS.get_ptr_mut(key))
    }

    #[inline(always)]
    fn remember(&self, key: &Tuple) {
        let _ = DATAGRAMS.insert(key, self, BPF_ANY.into());
    }

    #[inline(always)]
    fn remove(key: &Tuple) {
        let _ = DATAGRAMS.remove(key);
    }
}

#[inline(always)]
pub(super) fn increment(counters: &PerCpuArray<u64>, slot: u32) {
    if let Some(counter) = value(counters.get_ptr_mut(slot)) {
        *counter += 1;
    }
}

#[inline(always)]
pub fn count_drop(reason: Reason) {
    increment(&DROPS, reason as u32);
}

/// How many this processor has counted for the reason with this number.
#[inline(always)]
pub fn drops(reason: u32) -> u64 {
    DROPS.get(reason).copied().unwrap_or(0)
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
    /// Questions to the nodes that a flow most likely is on.
    Searches,
    /// Questions to all the others.
    Canvassing,
    Parcels,
    IcmpErrors,
    /// Reports of others that claim a VIP.
    Strangers,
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
            Self::Searches | Self::Canvassing | Self::Parcels => 4096,
            Self::IcmpErrors | Self::Strangers => 64,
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
