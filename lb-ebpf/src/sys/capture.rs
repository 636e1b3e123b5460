//! The maps of `penstock capture`: its filter, its per-CPU buffers and its ring.

use core::mem::MaybeUninit;

use aya_ebpf::{
    helpers::generated::bpf_ktime_get_ns,
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use lb_common::{
    maps::capture::{CaptureHeader, Filter, Hook, SNAP_LEN},
    net::time::Timestamp,
    pinned::counters::Reason,
};

use super::maps::{increment, value};

#[map(name = "TAP")]
static FILTER: Array<Filter> = Array::with_max_entries(1, 0);
#[map(name = "TAPPED")]
static SAMPLES: RingBuf = RingBuf::with_byte_size(1 << 19, 0);
#[map(name = "TAP_LOSSES")]
static LOSSES: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
/// There is a buffer for each hook, since one hook may run within another.
#[map(name = "FILMS")]
static BUFFERS: PerCpuArray<Buffer> = PerCpuArray::with_max_entries(Hook::COUNT, 0);

/// An item of the ring: one frame before and after a program.
#[repr(C)]
pub struct Sample {
    pub header: CaptureHeader,
    pub frames: [[MaybeUninit<u8>; SNAP_LEN]; 2],
}

#[repr(C)]
pub struct Buffer {
    pub sample: Sample,
    pub drops: DropCounts,
}

/// The low byte of each of this CPU's drop counters.
#[repr(C)]
pub struct DropCounts(pub [u8; Reason::ALL.len()]);

#[inline(always)]
pub fn filter() -> Option<&'static mut Filter> {
    value(FILTER.get_ptr_mut(0))
}

#[inline(always)]
pub fn is_on() -> bool {
    filter().is_some_and(|filter| filter.until != Timestamp::default())
}

#[inline(always)]
pub fn buffer(hook: u32) -> Option<&'static mut Buffer> {
    value(BUFFERS.get_ptr_mut(hook))
}

#[inline(always)]
pub fn submit(sample: &Sample) {
    if SAMPLES.output::<Sample>(sample, 0).is_err() {
        increment(&LOSSES, 0);
    }
}

#[inline(always)]
pub fn precise_time() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_ns() }
}
