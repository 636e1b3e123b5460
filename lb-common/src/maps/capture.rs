//! What `penstock capture` asks of the programs, and what they hand it.

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    net::{Addr, IfIndex, Port, Protocol, time::Timestamp},
    pinned::flow::Tuple,
};

/// How much of a frame is kept: all the headers that it can have in the tunnel, and some payload.
pub const SNAP_LEN: usize = 256;

/// A field that is zero matches anything. If all are zero, nothing is captured.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Filter {
    /// The programs stop capturing then, in case the reader has been killed.
    pub until: Timestamp,
    pub hosts: [Addr; 2],
    pub port: Port,
    pub protocol: Protocol,
    pub only_drops: Flag,
    pub zero: u32,
}

impl Filter {
    /// Whether the filter matches a packet with these tuples before and after a program.
    pub fn takes(&self, before: &Tuple, after: &Tuple) -> bool {
        self.takes_port(before, after)
            && self.hosts.iter().all(|host| has_host(host, before, after))
    }

    #[inline(always)]
    pub fn takes_port(&self, before: &Tuple, after: &Tuple) -> bool {
        let has_port = |it: &Tuple| it.src_port == self.port || it.dst_port == self.port;
        (self.protocol == Protocol::default() || self.protocol == before.protocol)
            && (self.port == Port::default() || has_port(before) || has_port(after))
    }
}

#[inline(always)]
pub fn has_host(host: &Addr, before: &Tuple, after: &Tuple) -> bool {
    let has = |it: &Tuple| it.src == *host || it.dst == *host;
    *host == Addr::default() || has(before) || has(after)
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
    /// What became of a packet.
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

/// Comes before two frames of [`SNAP_LEN`] bytes: the packet before and after a program.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CaptureHeader {
    /// By `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// For an encapsulated packet, this is the inner tuple.
    pub before: Tuple,
    pub after: Tuple,
    /// The lengths of the two frames, before they were cut.
    pub lengths: [u32; 2],
    pub device: IfIndex,
    pub hook: Hook,
    pub disposition: Disposition,
    /// One more than the number of the reason for which it was dropped or refused.
    pub reason: u8,
    pub was_encapsulated: Flag,
}
