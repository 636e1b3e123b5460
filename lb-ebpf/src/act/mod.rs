//! What can be done with a packet. Every decision ends in one of these.
//!
//! They are calls rather than the variants of an enum: the compiler leaves a variant's unused
//! fields undefined, and the verifier refuses a program that so much as moves an undefined
//! register.

mod answer;
mod claims;
mod deliver;
mod headers;
pub mod neighbour;
mod proxy;
mod quote;
pub mod relay;
mod rewrite;
mod sctp;
pub mod sides;
mod wrap;

use lb_common::{
    Flag,
    maps::{Path, fragment::PuntAction},
    net::{Addr, IfIndex, Port},
    pinned::counters::Reason,
    wire::{
        hash::FlowHash,
        tunnel::{Kind, Step},
    },
};

pub use self::{
    answer::is_ping,
    deliver::{Then, translate},
    headers::source,
};
use crate::{
    kernel::{
        Frame, maps, parcel,
        trace::{self, Done},
    },
    packet::Packet,
};

/// Where a frame goes when the program ends.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Verdict {
    /// On its way.
    Pass,
    /// On its way, under other addresses.
    Translated,
    /// Into this device once more, as if it had just arrived.
    Again,
    /// It is ours, but goes on untouched to a later hook.
    Defer,
    /// The way it came.
    Back,
    /// To the device named in [`Frame::redirect`].
    Redirected,
    /// Nowhere: the agent has a copy.
    Parked,
    Drop,
}

pub type Outcome = Result<Verdict, Reason>;

/// A packet's trip through the tunnel.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub path: &'static Path,
    pub addr: &'a Addr,
    pub hash: FlowHash,
    pub port: Port,
    pub step: Step,
    pub kind: Kind,
    /// Its home may have to change its length.
    pub may_grow: Flag,
}

impl Message<'_> {
    /// A message that names no backend, and for an address the sender's own.
    #[inline(always)]
    pub fn new(kind: Kind, step: Step, path: &'static Path, hash: FlowHash) -> Self {
        Self { path, addr: &path.src, hash, port: Port::default(), step, kind, may_grow: Flag::NO }
    }

    #[inline(always)]
    fn note(&self) -> wrap::Note {
        let Self { hash, port, step, kind, may_grow, .. } = *self;
        wrap::Note { entropy: hash.0 as u16, port, step, kind, may_grow }
    }
}

/// `then`, if the frame could be rewritten.
#[inline(always)]
fn done<T>(rewritten: bool, then: T) -> Result<T, Reason> {
    if rewritten { Ok(then) } else { Err(Reason::Rewrite) }
}

/// The only way to a dropped packet, so that none goes uncounted.
#[inline(always)]
pub fn or_drop(packet: &Packet, outcome: Outcome) -> Verdict {
    outcome.unwrap_or_else(|reason| {
        count(packet, reason);
        Verdict::Drop
    })
}

#[inline(always)]
fn count(packet: &Packet, reason: Reason) {
    trace::dropped(&packet.tuple, reason);
    maps::count_drop(reason);
}

/// [`send`] by the device that it came in on, for a bare packet that is known to fit.
#[inline(always)]
pub fn send_back(frame: impl Frame, packet: &Packet, message: &Message) -> Verdict {
    match wrap::send(frame, packet, message.path, message.addr, &message.note()) {
        Ok(()) => Verdict::Back,
        Err(_) => {
            maps::count_drop(Reason::Rewrite);
            Verdict::Drop
        }
    }
}

#[inline(always)]
fn room(packet: &Packet, path: &Path) -> u32 {
    path.room.wrapping_sub(packet.way_len.into())
}

#[inline(always)]
pub fn fits(frame: impl Frame, packet: &Packet, path: &Path) -> bool {
    packet.wire_len(frame) <= room(packet, path)
}

/// Sends a packet through the tunnel.
#[inline(always)]
pub fn send<F: Frame>(frame: F, packet: &Packet, message: &Message) -> Outcome {
    let path = message.path;
    if path.device == IfIndex::default() {
        return Err(Reason::NoNextHop);
    }
    if !fits(frame, packet, path) {
        let room = room(packet, path);
        let may_split = packet.may_fragment || packet.is_fragment();
        return if may_split && packet.wrapping == 0 && frame.segment_size() == 0 {
            parcel::park::call(frame, packet, PuntAction::SPLIT, room)
        } else {
            refuse_with(frame, packet, Reason::TooBig, room)
        };
    }
    if F::XDP && path.device != frame.device() && !path.native.is_set() {
        return Ok(Verdict::Defer);
    }
    // A packet that is in the tunnel stays in it: tc cannot wrap the same packet twice.
    if packet.wrapping != 0 && packet.outer() != path.family {
        return Err(Reason::TunnelFamily);
    }
    trace::done(&packet.tuple, Done::Tunnelled);
    done(wrap::send::call(frame, packet, path, message.addr, &message.note()), ())?;
    Ok(frame.redirect(path.device))
}

/// Drops a packet, and tells its sender.
#[inline(always)]
pub fn refuse(frame: impl Frame, packet: &Packet, reason: Reason) -> Outcome {
    refuse_with(frame, packet, reason, 0)
}

#[inline(always)]
fn refuse_with<F: Frame>(frame: F, packet: &Packet, reason: Reason, room: u32) -> Outcome {
    // Behind the tunnel the client's next hop is unknown, and only tc can have the kernel find it.
    let wrapped = packet.wrapping != 0;
    if F::XDP && wrapped {
        return Ok(Verdict::Defer);
    }
    if !answer::refusal::call(frame, packet, reason, room) {
        return Err(reason);
    }
    count(packet, reason);
    match frame.tc() {
        Some(frame) if wrapped => sides::route::call(frame, &packet.tuple.src),
        _ => Ok(Verdict::Back),
    }
}

/// Drops a packet that cannot be read, unless all that it lacks is its first fragment.
#[inline(always)]
pub fn give_up(frame: impl Frame, packet: &Packet, defect: Reason) -> Outcome {
    if defect == Reason::Fragment {
        parcel::park::call(frame, packet, PuntAction::AWAIT_FIRST, 0)
    } else {
        Err(defect)
    }
}

/// Lets a packet go that no record claims. A backend's fragment waits for its first, which alone
/// tells whether it is a reply, and without which its receiver could do nothing with it.
#[inline(always)]
pub fn release(frame: impl Frame, packet: &Packet) -> Verdict {
    let waits = packet.defect == Some(Reason::Fragment)
        && !packet.replayed
        && maps::has_a_backend_at(&packet.tuple.src);
    if waits {
        parcel::park::call(frame, packet, PuntAction::DELAY, 0).unwrap_or(Verdict::Pass)
    } else {
        Verdict::Pass
    }
}

/// Makes a SYN or a SYN-ACK ask for segments that fit in the tunnel.
#[inline(always)]
pub fn clamp_mss(frame: impl Frame, packet: &Packet) -> Result<(), Reason> {
    let [v4, v6] = maps::settings().ok_or(Reason::Rewrite)?.mss;
    let limit = if packet.family.is_v4() { v4 } else { v6 };
    done(rewrite::clamp_mss::call(frame, packet, limit.into()), ())
}

#[inline(always)]
pub fn pong(frame: impl Frame, packet: &Packet) -> Outcome {
    trace::done(&packet.tuple, Done::Answered);
    done(answer::pong::call(frame, packet), Verdict::Back)
}

/// Answers a peer that asks whether this datapath is alive.
#[inline(always)]
pub fn echo(frame: impl Frame, packet: &Packet) -> Outcome {
    done(wrap::echo::call(frame, packet), Verdict::Back)
}
