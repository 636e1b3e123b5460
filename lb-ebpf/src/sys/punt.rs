//! The ring through which frames go up to the agent's slow path.

use core::mem::MaybeUninit;

use aya_ebpf::{macros::map, maps::RingBuf};
use lb_common::{maps::fragment::PuntHeader, pinned::counters::Reason};

use super::{Frame, Result};

#[map(name = "PARCELS")]
static PUNTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// The verifier wants the size of a reservation in the ring known, so there are two fixed sizes.
const USUAL: usize = 1664;
const JUMBO: usize = 9856;

#[repr(C)]
struct Slot<const N: usize> {
    header: MaybeUninit<PuntHeader>,
    frame: [MaybeUninit<u8>; N],
}

#[inline(always)]
pub fn submit(frame: impl Frame, header: &PuntHeader) -> Result {
    let is_usual = header.len as usize <= USUAL;
    if is_usual { submit_in::<USUAL>(frame, header) } else { submit_in::<JUMBO>(frame, header) }
}

#[inline(always)]
fn submit_in<const N: usize>(frame: impl Frame, header: &PuntHeader) -> Result {
    let mut entry = PUNTS.reserve::<Slot<N>>(0).ok_or(Reason::FragmentLimit)?;
    // SAFETY: no field of a `Slot` needs to be initialised.
    let slot = unsafe { entry.assume_init_mut() };
    slot.header.write(*header);
    // With an inclusive range, the verifier can see that the copy is not empty.
    let last = core::hint::black_box(header.len as usize - 1);
    if slot.frame.get_mut(..=last).is_some_and(|to| frame.copy_to(to).is_ok()) {
        entry.submit(0);
        Ok(())
    } else {
        entry.discard(0);
        Err(Reason::TooBig)
    }
}
