//! What is known of fragmented datagrams, and how a frame is punted to the agent.

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    net::{
        IfIndex, Port, Protocol,
        time::{Millis, Timestamp},
    },
    pinned::flow::Tuple,
};

/// How far apart a datagram's fragments may arrive. After that its identification may be another's.
pub const LIFETIME: Millis = Millis(2000);

/// What a datagram's first fragment says, for the sake of the others.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Datagram {
    pub seen: Timestamp,
    pub seq: u32,
    pub ack: u32,
    pub src_port: Port,
    pub dst_port: Port,
    /// The datagram's length without IP headers. Zero until the last fragment has passed.
    pub len: u16,
    pub protocol: Protocol,
    pub flags: u8,
}

impl Datagram {
    #[inline(always)]
    pub fn is_fresh(&self, now: Timestamp) -> bool {
        now < self.seen + LIFETIME
    }
}

codes! {
    /// What the agent is to do with a frame before it hands it back.
    PuntAction {
        /// Cut it into fragments that fit.
        SPLIT = 0,
        /// Hold it until its datagram's first fragment has passed.
        AWAIT_FIRST = 1,
        /// Hold it until the last has.
        AWAIT_LAST = 2,
        /// As `AWAIT_FIRST`, but hand it back whatever happens: it may be none of ours.
        DELAY = 3,
    }
}

/// Comes before each frame in the agent's ring.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct PuntHeader {
    /// The key of its [`Datagram`].
    pub key: Tuple,
    pub device: IfIndex,
    /// The frame's length.
    pub len: u32,
    /// For [`PuntAction::SPLIT`], the longest packet that fits.
    pub mtu: u32,
    pub action: PuntAction,
    pub is_egress: Flag,
    pub zero: [u8; 2],
}
