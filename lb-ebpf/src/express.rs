//! A short cut for the two commonest packets in XDP: one to steer by its hash, and one that is not
//! ours. Whatever it leaves alone takes the whole way, which would have ended alike for these.
//!
//! It is made of the same steps. But here the family is a constant, and the packet is handed to no
//! other subprogram, so the compiler keeps it in registers and drops what is not needed. With the
//! lane, that takes a third off the time.

use lb_common::{
    maps::frontend_cache::CachedFrontend,
    net::Family,
    wire::{hash::FlowHash, tunnel::Step},
};

use crate::{
    act::{self, Outcome, Verdict},
    decide,
    kernel::{Frame, maps, subprogram::subprogram, tap, trace},
    packet::{Ethernet, Form, IP, Packet, TcpHeader, ether_type},
};

// A call costs a fifth of the time. But IPv6 needs more stack than the whole way can spare.
subprogram!(settle_v6(frame) -> Outcome);

/// What it says of a packet that is to take the whole way.
const UNSETTLED: Outcome = Ok(Verdict::Defer);

#[inline(always)]
pub fn settle(frame: impl Frame) -> Option<Verdict> {
    // No frame on a wire is shorter.
    let headers = frame.at_least(headers_len(Family::V4)).ok()?;
    match headers.read::<Ethernet>(0).ok()?.ether_type {
        _ if trace::is_on() || tap::is_on() => None,
        other if other == ether_type(Family::V4) => settle_in(Family::V4, frame, headers),
        other if other == ether_type(Family::V6) => match settle_v6::call(frame) {
            UNSETTLED => None,
            outcome => outcome.ok(),
        },
        _ => None,
    }
}

#[inline(always)]
fn settle_v6(frame: impl Frame) -> Outcome {
    let headers = frame.at_least(headers_len(Family::V6)).ok();
    headers.and_then(|headers| settle_in(Family::V6, frame, headers)).map_or(UNSETTLED, Ok)
}

#[inline(always)]
fn headers_len(family: Family) -> u32 {
    IP + family.header_len() + TcpHeader::LEN
}

/// `headers` is the same frame, with its bounds checked once for all that is read.
#[inline(always)]
fn settle_in<F: Frame>(family: Family, frame: F, headers: F) -> Option<Verdict> {
    let mut packet = Packet::default();
    if !packet.read_at(headers, IP, family) || packet.form != Form::Whole {
        return None;
    }
    match maps::lane(&packet.tuple) {
        Some(lane) => steer(frame, headers, &packet, lane),
        None => decide::is_plainly_foreign(&packet, maps::settings()?).then_some(Verdict::Pass),
    }
}

#[inline(always)]
fn steer<F: Frame>(
    frame: F,
    headers: F,
    packet: &Packet,
    lane: &CachedFrontend,
) -> Option<Verdict> {
    let hash = FlowHash::new(lane.method, &packet.tuple);
    let table = lane.table.expand();
    let backend = maps::backend(table, hash.bucket(table.buckets))
        .filter(|backend| backend.place.is_on_a_peer())?;
    let path = maps::path(backend.path)?;
    let turns_round = path.fast_path_device == frame.device()
        && headers.read::<Ethernet>(0).ok()?.dst == path.template.own_mac;
    if !turns_round || packet.len > path.room {
        return None;
    }
    packet.count(frame, maps::frontend_traffic(lane.id)?);
    let message =
        decide::steer_to(&backend.endpoint, path, Step::CURRENT_HOME, hash, &Default::default());
    Some(act::send_back(frame, packet, &message))
}
