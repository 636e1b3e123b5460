//! XDP's short cut for its two commonest packets: a request to steer by its hash, and a packet that
//! is not ours. All others go on to [`super::ingress`], which would treat these two alike.
//!
//! The fast path is made of the same steps. But here the family is a constant, and the packet is
//! handed to no subprogram, so the compiler keeps it in registers and drops what is not needed.
//! With the frontend cache, that takes a third off the time.

use lb_common::maps::frontend_cache::CachedFrontend;

use super::ingress::is_plainly_not_ours;
use crate::{
    packet::{Form, Packet},
    rewrite::encap::{self, Message},
    sys::{capture, prelude::*, trace},
};

// A call costs a fifth of the time. But inlined, IPv6 needs more stack than the program can spare.
subprogram!(fast_path_v6(frame) -> Outcome);

/// Stands for `None` in the subprogram's result.
const MISS: Outcome = Ok(Verdict::PassToTc);

/// Returns `None`, and leaves the frame untouched, if the packet needs the full decision.
#[inline(always)]
pub fn run(frame: impl Frame) -> Option<Verdict> {
    // No frame on a wire is shorter.
    let headers = frame.at_least(headers_len(Family::V4)).ok()?;
    match headers.read::<Ethernet>(0).ok()?.ether_type {
        _ if trace::is_on() || capture::is_on() => None,
        other if other == ether_type(Family::V4) => run_for(Family::V4, frame, headers),
        other if other == ether_type(Family::V6) => match fast_path_v6::call(frame) {
            MISS => None,
            outcome => outcome.ok(),
        },
        _ => None,
    }
}

#[inline(always)]
fn fast_path_v6(frame: impl Frame) -> Outcome {
    let headers = frame.at_least(headers_len(Family::V6)).ok();
    headers.and_then(|headers| run_for(Family::V6, frame, headers)).map_or(MISS, Ok)
}

#[inline(always)]
fn headers_len(family: Family) -> u32 {
    IP + family.header_len() + TcpHeader::LEN
}

/// `headers` is the same frame, with its bounds checked once for all that is read.
#[inline(always)]
fn run_for<F: Frame>(family: Family, frame: F, headers: F) -> Option<Verdict> {
    let mut packet = Packet::default();
    if !packet.parse_at(headers, IP, family) || packet.form != Form::Whole {
        return None;
    }
    match maps::cached_frontend(&packet.tuple) {
        Some(frontend) => steer(frame, headers, &packet, frontend),
        None => is_plainly_not_ours(&packet, maps::settings()?).then_some(Verdict::Pass),
    }
}

#[inline(always)]
fn steer<F: Frame>(
    frame: F,
    headers: F,
    packet: &Packet,
    frontend: &CachedFrontend,
) -> Option<Verdict> {
    let hash = FlowHash::new(frontend.method, &packet.tuple);
    let table = frontend.table.expand();
    let backend = maps::backend(table, hash.bucket(table.buckets))
        .filter(|backend| backend.locality.is_on_a_peer())?;
    let path = maps::path(backend.path)?;
    let can_tx = path.fast_path_device == frame.device()
        && headers.read::<Ethernet>(0).ok()?.dst == path.template.own_mac;
    if !can_tx || packet.len > path.mtu {
        return None;
    }
    packet.count(frame, maps::frontend_traffic(frontend.id)?);
    let message =
        Message::steer(&backend.endpoint, path, LookupStep::FIRST, hash, &Default::default());
    if encap::encapsulate(frame, packet, path, message.addr, &message.fields()).is_err() {
        maps::count_drop(Reason::Rewrite);
        return Some(Verdict::Drop);
    }
    Some(Verdict::Tx)
}
