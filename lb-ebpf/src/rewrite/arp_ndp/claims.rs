//! Reports other hosts' ARP and NDP packets about a VIP to the agent, with their signed claims.
//!
//! The agent decides who answers. Once its lease has lapsed, the node gives an address up as soon
//! as it hears another node claim it.

use lb_common::wire::claim::{Claim, NeighbourEvent, SigningKey, Sip};

use crate::sys::prelude::*;

subprogram!(pub observe_claim(frame, settings: &Settings, vip: &Addr, at: u32, purpose: Purpose) -> bool);
subprogram!(absorb(sip: &mut Sip, word: u64));

/// Takes a frame that claims `vip` or queries for its owner, and may hold a [`Claim`] `at` an
/// offset. Returns whether a peer has signed that claim.
#[inline(always)]
pub fn observe_claim(
    frame: impl Frame,
    settings: &Settings,
    vip: &Addr,
    at: u32,
    purpose: Purpose,
) -> bool {
    let Some((event, sip)) = maps::claim_scratch() else { return false };
    event.vip = *vip;
    let Some(vip) = maps::vip(&event.vip) else { return false };
    event.sender = frame.read(0).map_or(Mac::default(), |ethernet: Ethernet| ethernet.src);
    // The mask is for the verifier, which knows nothing of an argument.
    event.claim = frame.read(at & 0xff).unwrap_or_default();

    let is_a_peers = event.claim.purpose == purpose
        && event.claim.node_hash() != settings.node_hash
        && (is_signed(event, &settings.signing_keys[0], sip)
            || is_signed(event, &settings.signing_keys[1], sip));
    if !is_a_peers {
        event.claim = Claim::default();
    }
    let is_contested = purpose == Purpose::CLAIM && vip.answer_on == frame.device();
    // An unsigned answer may be that of a node with another key, so those that do not own the VIP
    // report it too. The owner's other uplinks do not, since they may hear its own announcements.
    let is_unowned = purpose == Purpose::CLAIM && vip.answer_on == IfIndex::default();
    if is_a_peers || ((is_contested || is_unowned) && RateLimit::AddressConflicts.allows()) {
        maps::report_neighbour(event);
    }
    if is_contested && event.claim.follows(vip.term) && sys::now() > settings.lease {
        vip.answer_on = IfIndex::default();
    }
    is_a_peers
}

#[inline(always)]
fn is_signed(event: &NeighbourEvent, signing_key: &SigningKey, sip: &mut Sip) -> bool {
    event.claim.is_signed(&event.vip, signing_key, sip, absorb::call)
}

#[inline(always)]
fn absorb(sip: &mut Sip, word: u64) {
    sip.absorb(word);
}
