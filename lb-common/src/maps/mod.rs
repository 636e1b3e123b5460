//! What the agent tells its programs. Each agent fills maps of its own before it attaches anything,
//! so these layouts are free to change between releases.

pub mod bench;
pub mod capture;
pub mod explain;
pub mod fragment;
pub mod frontend_cache;
pub mod table;
pub mod vip_bitmap;

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    maps::table::Table,
    net::{
        Addr, Endpoint, Family, IfIndex, Mac, Port, Protocol,
        mark::Nat,
        proxy,
        time::{Millis, Timestamp},
    },
    wire::{
        claim::{NodeHash, SigningKey, Term},
        hash::Method,
        tunnel::{Cookie, EncapTemplate, NetworkId},
    },
};

pub const MAX_UPLINKS: usize = 16;
pub const MAX_NODES: u32 = 4096;
/// How many of the following buckets are tried in place of one whose backend is on a dead node.
pub const FAILOVER_REACH: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FrontendKey {
    vip: Addr,
    port: Port,
    protocol: Protocol,
    zero: u8,
}

impl FrontendKey {
    #[inline(always)]
    pub fn new(protocol: Protocol, vip: &Endpoint) -> Self {
        Self { vip: vip.addr, port: vip.port, protocol, zero: 0 }
    }
}

/// Indexes a frontend's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct FrontendId(pub u32);

/// Prefixes a set of source ranges, which any number of frontends may share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct FilterId(pub u32);

impl FilterId {
    /// Admits everyone, with no look-up.
    pub const OPEN: Self = Self(0);
    /// Has no range, and so admits nobody.
    pub const CLOSED: Self = Self(1);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frontend {
    pub id: FrontendId,
    pub method: Method,
    /// While it is unsettled, a UDP flow may be on any node: entry nodes used to prefer their own
    /// backends.
    pub is_scattered: Flag,
    /// The entry node may hold flows that `table` sends elsewhere: new ones go to `local`, unless
    /// that is empty.
    pub prefers_local: Flag,
    pub former_method: Method,
    pub idle: Millis,
    /// One of this node's own backends, for a new flow that nodes cannot agree on.
    pub last_resort: BackendId,
    /// Each bucket's [`Backend`]. With [`Scheduler`], they stand for the nodes that choose, and have
    /// port zero.
    pub table: Table,
    /// The same, over this node's backends alone.
    pub local: Table,
    /// Each bucket's previous home, as a [`PathId`].
    pub previous: Table,
    /// The same, for the buckets of `former_method`; empty unless the method has changed.
    pub former: Table,
    /// Until then, an unknown UDP flow may be one that a change of table has moved.
    pub unsettled_until: Timestamp,
    /// This node takes none of its traffic from outside.
    pub excluded: Flag,
    pub keeps_destination: Flag,
    pub proxy: proxy::Version,
    /// A backend's node cannot tell from `table` whether a flow from inside belongs there.
    pub trusts_inside: Flag,
    pub memory: Scheduler,
    pub outside: BackendSet,
    pub inside: BackendSet,
    /// It is at a node's own address, so it may be a backend's socket too.
    pub is_node_address: Flag,
    /// That node is this one, so the kernel may use its port for a flow of its own.
    pub is_at_this_node: Flag,
    pub zero: [u8; 6],
    pub filter: FilterId,
}

/// The backends that new flows of some clients go to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BackendSet {
    pub hashed: Table,
    /// For [`Algorithm::TURN`], one round; for [`Algorithm::LEAST`], each backend once.
    pub listed: Table,
}

codes! {
    /// How the node that chooses does so, for a client that it does not remember.
    Algorithm {
        /// No node chooses: the entry node's hash decides.
        NONE = 0,
        HASH = 1,
        TURN = 2,
        LEAST = 3,
    }
}

/// A policy with memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Scheduler {
    pub pick: Algorithm,
    /// For [`Algorithm::HASH`].
    pub method: Method,
    pub zero: [u8; 2],
    /// Zero for none.
    pub affinity: Millis,
    pub limit: u32,
    /// No backend's: it indexes the [`SchedulerCounts`] of them all together.
    pub total: BackendId,
}

impl Scheduler {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.pick != Algorithm::NONE
    }
}

/// What a node has counted of its own choices. Both numbers wrap round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SchedulerCounts {
    /// Flows begun, less those seen to end. The agent's bias makes that the cluster's live flows.
    pub net: u32,
    pub turn: u32,
}

/// The data of a key in the trie of source ranges.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Source {
    pub filter: FilterId,
    pub addr: Addr,
}

impl Source {
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}

/// Indexes one backend of one frontend, and its counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct BackendId(pub u32);

impl BackendId {
    /// Lies outside the array of backends, so looking it up finds nothing.
    pub const NONE: Self = Self(u32::MAX);
}

codes! {
    /// Where a backend is.
    Locality {
        /// On this node, in a pod or not.
        HERE = 0,
        /// A plain server, on no agent's node. Any node can be the home of its flows.
        PLAIN = 1,
        /// In a pod on another node.
        PEER_POD = 2,
        /// At another node's own address.
        PEER_HOST = 3,
    }
}

impl Locality {
    #[inline(always)]
    pub fn is_on_a_peer(self) -> bool {
        self >= Self::PEER_POD
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Backend {
    pub endpoint: Endpoint,
    /// The way to its node, unless that is this one.
    pub path: PathId,
    pub place: Locality,
    /// What this node does to the source of the flows that it translates for it.
    pub nat: Nat,
    pub weight: u16,
    pub id: BackendId,
}

/// Finds a backend by the addresses that flow records and the tunnel header hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BackendKey {
    pub frontend: FrontendKey,
    pub backend: Endpoint,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct BackendState {
    pub id: BackendId,
    pub place: Locality,
    /// It may keep its UDP flows, whether or not it gets new ones.
    pub serving: Flag,
    /// It gets new flows from outside, and from inside.
    pub open_outside: Flag,
    pub open_inside: Flag,
    /// When it began to serve. A UDP flow last seen before that has been elsewhere since.
    pub since: Timestamp,
}

/// Indexes the way to one node for packets of one family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct PathId(pub u32);

impl PathId {
    /// Lies outside the array of paths, so looking it up finds nothing.
    pub const NONE: Self = Self(u32::MAX);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct NodeId(pub u32);

impl NodeId {
    /// The node that the programs run on.
    pub const THIS: Self = Self(0);

    #[inline(always)]
    pub fn path(self, inner: Family) -> PathId {
        PathId(self.0.wrapping_mul(2) | inner.index() as u32)
    }
}

/// All that wrapping a packet for a peer takes, so that it needs no route look-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Path {
    /// Zero while the route or the next hop is unknown.
    pub device: IfIndex,
    /// The same, or zero if steering takes more: the peer is down, or this node has a side network
    /// and so must note how a packet came.
    pub fast_path_device: IfIndex,
    /// The longest packet that fits in the tunnel.
    pub room: u32,
    pub family: Family,
    /// The device runs native XDP, so XDP may redirect to it.
    pub native: Flag,
    pub alive: Flag,
    /// The device is a veth, so the peer gets this very buffer rather than its bytes.
    pub is_veth: Flag,
    pub template: EncapTemplate,
    pub src: Addr,
    pub dst: Addr,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Vip {
    /// Where this node answers ARP or NDP for the address; zero if it does not.
    pub answer_on: IfIndex,
    /// Under which it does.
    pub term: Term,
    /// The host has it as an address of its own, and would answer ARP for it.
    pub is_local: Flag,
    /// It is a node's own address, so only its frontends are ours.
    pub is_node_address: Flag,
    /// It stands for whichever address of its own a host has dialled.
    pub is_stand_in: Flag,
    /// The network lets only some nodes send from it.
    pub is_relayed: Flag,
    /// One of its frontends has a filter.
    pub is_filtered: Flag,
    pub zero: [u8; 3],
    /// The node that sends from it on this one's behalf, which may be this one.
    pub relay: NodeId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Uplink {
    pub device: IfIndex,
    pub mac: Mac,
    pub is_bridge: Flag,
    /// XDP runs on every uplink, and so leaves little to tc.
    pub behind_xdp: Flag,
    /// Its IPv4 address, or zero.
    pub address: [u8; 4],
    pub network: NetworkId,
    pub zero: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// The first is sent and either is accepted, so that the cluster key can rotate.
    pub cookies: [Cookie; 2],
    pub tunnel_port: Port,
    /// By family, the largest TCP segment that fits in the tunnel.
    pub mss: [u16; 2],
    /// Some uplink is on a side network.
    pub is_multihomed: Flag,
    /// A peer is down. Only the agent would notice its return.
    pub has_dead_peer: Flag,
    /// Until then the agent counts as alive, and it alone gives an address up.
    pub lease: Timestamp,
    /// Until then, a node that cannot be asked may hold a flow, and be back for it.
    pub grace_until: Timestamp,
    /// Of the same keys as the cookies.
    pub signing_keys: [SigningKey; 2],
    /// Some VIP may be [`Vip::is_relayed`].
    pub has_relays: Flag,
    pub unused: [u8; 3],
    /// This node.
    pub node_hash: NodeHash,
    pub uplinks: [Uplink; MAX_UPLINKS],
}

impl Settings {
    #[inline(always)]
    pub fn uplink(&self, device: IfIndex) -> Option<&Uplink> {
        self.uplinks.iter().find(|uplink| uplink.device == device)
    }
}
