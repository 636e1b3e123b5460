//! Writes the tunnel's outer headers: a copy of a path's template, and the packet's own fields.
//!
//! The verifier takes a frame to begin two bytes into a `u64` (`NET_IP_ALIGN`), and all access here
//! is aligned by that reckoning. A driver may place it otherwise only where the CPU does not mind.

use core::ptr::from_ref;

use lb_common::{
    net::Family,
    wire::tunnel::{self, EncapTemplate},
};

use super::{Aligned, IP, PlainData};

pub struct EncapWriter {
    start: *mut u8,
    len: u32,
}

impl EncapWriter {
    /// The length of the headers, Ethernet's included.
    #[inline(always)]
    pub(super) fn len(outer: Family) -> u32 {
        IP + tunnel::overhead(outer)
    }

    /// # Safety
    ///
    /// `start` must have room for [`Self::len`] bytes, and be placed as a frame is.
    #[inline(always)]
    pub(super) unsafe fn new(start: *mut u8, template: &EncapTemplate, outer: Family) -> Self {
        let writer = Self { start, len: Self::len(outer) };
        let from = from_ref(template).cast::<u8>().wrapping_add(size_of_val(&template.zero));
        // SAFETY: the last word ends within the header's address, and within the template.
        unsafe {
            copy::<u16>(from, start, 0);
            copy::<u32>(from, start, 2);
            for at in (6..IP as usize + EncapTemplate::packet_len(outer)).step_by(size_of::<u64>())
            {
                copy::<u64>(from, start, at);
            }
        }
        writer
    }

    /// `at` counts from the frame's start. A value that would be out of bounds or misaligned there
    /// is left out; with constants, that check costs nothing.
    #[inline(always)]
    pub fn fill<T: PlainData>(&self, at: u32, value: T) {
        const { assert!(size_of::<T>() <= 2 || size_of::<T>().is_multiple_of(4)) };
        let value = Aligned(value);
        let from = from_ref(&value).cast();
        let is_aligned = (at as usize + 2).is_multiple_of(size_of::<T>().min(4));
        if !is_aligned || at as usize + size_of::<T>() > self.len as usize {
            return;
        }
        // SAFETY: it fits and is aligned, as just checked.
        unsafe {
            let to = self.start.add(at as usize);
            match size_of::<T>() {
                1 => copy::<u8>(from, to, 0),
                2 => copy::<u16>(from, to, 0),
                len => (0..len / 4).for_each(|word| copy::<u32>(from, to, 4 * word)),
            }
        }
    }
}

/// The write is volatile, or the compiler would take the words apart and join them on the stack.
///
/// # Safety
///
/// Both must have an aligned `T` at the offset `at`.
#[inline(always)]
unsafe fn copy<T>(from: *const u8, to: *mut u8, at: usize) {
    // SAFETY: the caller vouches for both.
    unsafe { to.add(at).cast::<T>().write_volatile(from.add(at).cast::<T>().read()) }
}
