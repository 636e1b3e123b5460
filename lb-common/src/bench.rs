//! What the benchmark tells its feeder program.

use bytemuck::{Pod, Zeroable};

/// Of the IPv4 source address in a frame.
pub const SOURCE_OFFSET: usize = 26;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Feed {
    /// A 64-byte IPv4 frame.
    pub frame: [u64; 8],
    /// How many runs left the frame longer than they found it, as wrapping it does.
    pub grown: u64,
    pub first_source: u32,
    pub flows: u32,
    pub next: u32,
    pub zero: u32,
}
