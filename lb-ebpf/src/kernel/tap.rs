//! Hands `penstock capture` each packet that is ours, as it came and as it left.
//!
//! It works around the hooks and takes nothing from them but the verdict, or the verifier would have
//! to keep all their ways apart. Even a drop's reason is read from the counter that has moved. While nobody captures, all that is left is the look at one word.

use core::mem::MaybeUninit;

use aya_ebpf::{
    helpers::generated::bpf_ktime_get_ns,
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use lb_common::{
    maps::capture::{CaptureHeader, Disposition, Filter, Hook, SNAP_LEN, is_among},
    net::{Addr, Family, Protocol, time::Timestamp},
    pinned::{counters::Reason, flow::Tuple},
    wire::tunnel::{Header, Kind},
};

use super::{
    Frame,
    maps::{self, value},
    subprogram::subprogram,
};
use crate::{
    act::Verdict,
    packet::{IP, Packet, UDP_LEN},
};

subprogram!(expose(frame, hook: u32));
subprogram!(develop(frame, hook: u32, fate: u32));
subprogram!(new_drop(drops: &Drops) -> u32);
subprogram!(read(frame, tuple: &mut Tuple));
subprogram!(read_inner(frame, tuple: &mut Tuple));
subprogram!(is_among(host: &Addr, came: &Tuple, left: &Tuple));

#[map]
static TAP: Array<Filter> = Array::with_max_entries(1, 0);
#[map]
static TAPPED: RingBuf = RingBuf::with_byte_size(1 << 19, 0);
#[map]
static TAP_LOSSES: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
/// One for each hook, since one may run within another.
#[map]
static FILMS: PerCpuArray<Film> = PerCpuArray::with_max_entries(Hook::COUNT, 0);

#[repr(C)]
struct Print {
    shot: CaptureHeader,
    frames: [[u8; SNAP_LEN]; 2],
}

#[repr(C)]
struct Film {
    print: Print,
    drops: Drops,
}

/// The low byte of each of this processor's counters.
#[repr(C)]
pub struct Drops([u8; Reason::ALL.len()]);

#[inline(always)]
pub fn is_on() -> bool {
    TAP.get(0).is_some_and(|filter| filter.until != Timestamp::default())
}

#[inline(always)]
pub fn before(frame: impl Frame, hook: Hook) {
    if is_on() {
        expose::call(frame, hook.0.into());
    }
}

#[inline(always)]
pub fn after(frame: impl Frame, hook: Hook, verdict: Verdict) {
    if !matches!(verdict, Verdict::Pass | Verdict::Defer) && is_on() {
        let fate = match verdict {
            Verdict::Back | Verdict::Redirected => Disposition::SENT,
            Verdict::Parked => Disposition::PUNTED,
            Verdict::Drop => Disposition::DROPPED,
            _ => Disposition::TRANSLATED,
        };
        develop::call(frame, hook.0.into(), fate.0.into());
    }
}

#[inline(always)]
fn expose(frame: impl Frame, hook: u32) {
    let Some(filter) = value(TAP.get_ptr_mut(0)) else { return };
    if filter.until < super::now() {
        filter.until = Timestamp::default();
    } else if let Some(film) = value(FILMS.get_ptr_mut(hook)) {
        (0..).zip(&mut film.drops.0).for_each(|(reason, it)| *it = maps::drops(reason) as u8);
        let Print { shot, frames: [came, _] } = &mut film.print;
        // SAFETY: the helper takes no argument.
        shot.time = unsafe { bpf_ktime_get_ns() };
        shot.lengths = [copy(frame, came), 0];
        read::call(frame, &mut shot.came);
        shot.was_encapsulated =
            (is_tunnelled(&shot.came) && read_inner::call(frame, &mut shot.came)).into();
    }
}

#[inline(always)]
fn develop(frame: impl Frame, hook: u32, fate: u32) {
    let Some(filter) = TAP.get(0) else { return };
    let Some(film) = value(FILMS.get_ptr_mut(hook)) else { return };
    let reason = new_drop::call(&film.drops) as u8;
    let Print { shot, frames: [_, after] } = &mut film.print;
    read::call(frame, &mut shot.left);

    let CaptureHeader { came, left, .. } = &*shot;
    // Of the tunnel's packets, only an echo has nothing inside.
    let is_wanted = reason != 0 || !(is_tunnelled(came) || filter.only_drops.is_set());
    // As `Filter::takes`, but in calls, which the verifier goes through only once.
    let [first, second] = &filter.hosts;
    let is_taken = is_among::call(first, came, left)
        && is_among::call(second, came, left)
        && filter.takes_port(came, left);
    // With no length, it came before the capture began.
    if shot.lengths[0] != 0 && is_wanted && is_taken {
        (shot.hook, shot.fate, shot.reason) = (Hook(hook as u8), Disposition(fate as u8), reason);
        (shot.device, shot.lengths[1]) = (frame.device(), copy(frame, after));
        if TAPPED.output::<Print>(&film.print, 0).is_err() {
            maps::increment(&TAP_LOSSES, 0);
        }
    }
    film.print.shot.lengths[0] = 0;
}

#[inline(always)]
fn is_tunnelled(tuple: &Tuple) -> bool {
    tuple.protocol == Protocol::UDP
        && maps::settings().is_some_and(|settings| settings.tunnel_port == tuple.dst_port)
}

/// That of a frame which is not IP is all zero.
#[inline(always)]
fn read(frame: impl Frame, tuple: &mut Tuple) {
    let mut packet = Packet::default();
    let _ = frame.read(0).map(|ethernet| packet.read(frame, &ethernet));
    *tuple = packet.tuple;
}

/// Replaces a tunnel packet's tuple by that of the packet inside, if there is one.
#[inline(always)]
fn read_inner(frame: impl Frame, tuple: &mut Tuple) -> bool {
    let mut packet = Packet::default();
    packet.family = if tuple.dst.is_v4() { Family::V4 } else { Family::V6 };
    let Ok(header) = frame.read::<Header>(IP + packet.family.header_len() + UDP_LEN) else {
        return false;
    };
    let inner = if header.family.is_v4() { Family::V4 } else { Family::V6 };
    let is_there = !matches!(header.kind, Kind::ECHO | Kind::ECHO_REPLY)
        && packet.read_inner(frame, inner, header.has_ingress_hop.is_set());
    if is_there {
        *tuple = packet.tuple;
    }
    is_there
}

/// One more than the number of a reason that has been counted since, or zero.
#[inline(always)]
fn new_drop(Drops(before): &Drops) -> u32 {
    let moved = (0..).zip(before).find(|&(reason, &it)| maps::drops(reason) as u8 != it);
    moved.map_or(0, |(reason, _)| reason + 1)
}

/// Returns the frame's whole length.
#[inline(always)]
fn copy(frame: impl Frame, to: &mut [u8; SNAP_LEN]) -> u32 {
    let len = frame.len();
    // Counted from one, the verifier can see that it is not empty.
    let last = core::hint::black_box((len as usize).min(SNAP_LEN).wrapping_sub(1));
    // SAFETY: only bytes of the frame are written there.
    let to = unsafe { &mut *core::ptr::from_mut(to).cast::<[MaybeUninit<u8>; SNAP_LEN]>() };
    if to.get_mut(..=last).is_some_and(|to| frame.copy_to(to).is_ok()) { len } else { 0 }
}
