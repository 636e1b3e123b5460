//! Hands a frame up to the agent, which brings it back to the same hook.

use core::mem::MaybeUninit;

use aya_ebpf::{macros::map, maps::RingBuf};
use lb_common::{
    maps::fragment::{PuntAction, PuntHeader},
    pinned::counters::{Event, Reason},
};

use super::{
    Frame,
    maps::{self, Budget},
    subprogram::subprogram,
};
use crate::{
    act::{Outcome, Verdict},
    packet::{Packet, datagram_key},
};

subprogram!(pub park(frame, packet: &Packet, errand: PuntAction, room: u32) -> Outcome);

#[map]
static PARCELS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// The verifier wants the size of a place in the ring known, so there are two.
const USUAL: usize = 1664;
const JUMBO: usize = 9856;

#[repr(C)]
struct Slot<const N: usize> {
    parcel: MaybeUninit<PuntHeader>,
    frame: [MaybeUninit<u8>; N],
}

#[inline(always)]
fn park(frame: impl Frame, packet: &Packet, errand: PuntAction, room: u32) -> Outcome {
    if maps::settings().is_none_or(|settings| settings.lease < super::now()) {
        return Err(Reason::NoAgent);
    }
    if !Budget::Parcels.spend() {
        return Err(Reason::FragmentLimit);
    }
    let (device, len) = (frame.device(), packet.start().wrapping_add(packet.len));
    let (key, leaving) = (datagram_key(packet), packet.leaving.into());
    let parcel = PuntHeader { key, device, len, room, errand, leaving, zero: [0; 2] };
    if len as usize <= USUAL {
        send::<USUAL>(frame, &parcel)
    } else {
        send::<JUMBO>(frame, &parcel)
    }?;
    maps::count_event(Event::Parked);
    Ok(Verdict::Parked)
}

#[inline(always)]
fn send<const N: usize>(frame: impl Frame, parcel: &PuntHeader) -> Result<(), Reason> {
    let mut entry = PARCELS.reserve::<Slot<N>>(0).ok_or(Reason::FragmentLimit)?;
    // SAFETY: no field of a `Slot` needs to be initialised.
    let slot = unsafe { entry.assume_init_mut() };
    slot.parcel.write(*parcel);
    // Counted from one, the verifier can see that it is not empty.
    let last = core::hint::black_box(parcel.len as usize - 1);
    if slot.frame.get_mut(..=last).is_some_and(|to| frame.copy_to(to).is_ok()) {
        entry.submit(0);
        Ok(())
    } else {
        entry.discard(0);
        Err(Reason::TooBig)
    }
}
