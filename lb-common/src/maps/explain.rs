//! The question that `penstock explain` puts to the programs, and their answer.

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    maps::{Algorithm, Path},
    net::Endpoint,
    pinned::flow::{FlowEntry, Tuple},
    wire::hash::Method,
};

/// Where both lie in the frame that the program is run on.
pub const OFFSET: usize = 16;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    pub request: Tuple,
    /// The backend that another node has named.
    pub named: Endpoint,
    /// It comes through the tunnel, rather than from a client.
    pub is_steered: Flag,
    pub zero: [u8; 3],
}

codes! {
    /// What decides a packet's next step.
    Basis {
        /// It has none, for a reason.
        REFUSAL = 0,
        /// The bucket that its hash picks.
        TABLE = 1,
        /// The record of its flow.
        FLOW = 2,
        /// What this node has chosen for its flow.
        CHOICE = 3,
        /// Where this node has found its flow.
        DETOUR = 4,
        /// What this node has chosen for its client.
        AFFINITY = 5,
        /// The turn or the load, at the moment that it comes.
        OPEN = 6,
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Answer {
    /// With [`Basis::FLOW`].
    pub record: FlowEntry,
    /// All zero if the packet stays on this node.
    pub path: Path,
    /// Port zero stands for a node that chooses.
    pub backend: Endpoint,
    pub hash: u32,
    pub buckets: u32,
    pub basis: Basis,
    /// With [`Basis::REFUSAL`], its number.
    pub reason: u8,
    pub method: Method,
    pub pick: Algorithm,
}
