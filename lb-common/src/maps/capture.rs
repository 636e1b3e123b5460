//! What `penstock capture` asks of the programs, and what they hand it.

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    net::{Addr, IfIndex, Port, Protocol, time::Timestamp},
    pinned::flow::Tuple,
};

/// How much of a frame is kept: all the headers that it can have in the tunnel, and some payload.
pub const SNAP_LEN: usize = 256;

/// Zero stands for anything. All zero is off.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Filter {
    /// Then the programs turn it off, should its reader have been killed.
    pub until: Timestamp,
    pub hosts: [Addr; 2],
    pub port: Port,
    pub protocol: Protocol,
    pub only_drops: Flag,
    pub zero: u32,
}

impl Filter {
    /// Whether it takes a packet that came with one tuple and left with the other.
    pub fn takes(&self, came: &Tuple, left: &Tuple) -> bool {
        self.takes_port(came, left) && self.hosts.iter().all(|host| is_among(host, came, left))
    }

    #[inline(always)]
    pub fn takes_port(&self, came: &Tuple, left: &Tuple) -> bool {
        let has_port = |it: &Tuple| it.src_port == self.port || it.dst_port == self.port;
        (self.protocol == Protocol::default() || self.protocol == came.protocol)
            && (self.port == Port::default() || has_port(came) || has_port(left))
    }
}

#[inline(always)]
pub fn is_among(host: &Addr, came: &Tuple, left: &Tuple) -> bool {
    let has_host = |it: &Tuple| it.src == *host || it.dst == *host;
    *host == Addr::default() || has_host(came) || has_host(left)
}

codes! {
    /// Which program saw a packet.
    Hook {
        XDP = 0,
        UPLINK_IN = 1,
        UPLINK_OUT = 2,
        POD_IN = 3,
        POD_OUT = 4,
    }
}

impl Hook {
    pub const COUNT: u32 = 5;
}

codes! {
    /// What became of it.
    Disposition {
        /// It went on to the host, a pod or the network, under other addresses.
        TRANSLATED = 0,
        /// The program sent it, or an answer to it.
        SENT = 1,
        /// The agent has it.
        PUNTED = 2,
        DROPPED = 3,
    }
}

/// Comes before two frames of [`SNAP_LEN`] bytes: the packet as it came, and as it left.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CaptureHeader {
    /// By `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// If it came in the tunnel, that of the packet inside.
    pub came: Tuple,
    pub left: Tuple,
    /// Of the two frames, before they were cut.
    pub lengths: [u32; 2],
    pub device: IfIndex,
    pub hook: Hook,
    pub fate: Disposition,
    /// One more than the number of the reason for which it was dropped or refused.
    pub reason: u8,
    pub was_encapsulated: Flag,
}
