//! Listens to what others say of a VIP in ARP and neighbour discovery.
//!
//! The agent decides who answers. Once its lease has lapsed, the node gives an address up as soon
//! as it hears another node claim it.

use lb_common::{
    maps::Settings,
    net::{Addr, IfIndex, Mac},
    wire::claim::{Claim, NeighbourEvent, Purpose, SigningKey, Sip},
};

use crate::{
    kernel::{
        self, Frame,
        maps::{self, Budget},
        subprogram::subprogram,
    },
    packet::Ethernet,
};

subprogram!(pub hear(frame, settings: &Settings, vip: &Addr, at: u32, purpose: Purpose));
subprogram!(absorb(sip: &mut Sip, word: u64));

/// Takes a frame that claims `vip` or asks after it, and may have a bid `at` some place. Returns
/// whether it is a node's.
#[inline(always)]
pub fn hear(frame: impl Frame, settings: &Settings, vip: &Addr, at: u32, purpose: Purpose) -> bool {
    let Some((heard, sip)) = maps::hearing() else { return false };
    heard.vip = *vip;
    let Some(vip) = maps::vip(&heard.vip) else { return false };
    heard.sender = frame.read(0).map_or(Mac::default(), |ethernet: Ethernet| ethernet.src);
    // The mask is for the verifier, which knows nothing of an argument.
    heard.bid = frame.read(at & 0xff).unwrap_or_default();

    let is_a_peers = heard.bid.purpose == purpose
        && heard.bid.node_hash() != settings.node_hash
        && (is_signed(heard, &settings.signing_keys[0], sip)
            || is_signed(heard, &settings.signing_keys[1], sip));
    if !is_a_peers {
        heard.bid = Claim::default();
    }
    let is_contested = purpose == Purpose::CLAIM && vip.answer_on == frame.device();
    if is_a_peers || (is_contested && Budget::Strangers.spend()) {
        maps::tell(heard);
    }
    if is_contested && heard.bid.follows(vip.term) && kernel::now() > settings.lease {
        vip.answer_on = IfIndex::default();
    }
    is_a_peers
}

#[inline(always)]
fn is_signed(heard: &NeighbourEvent, signing_key: &SigningKey, sip: &mut Sip) -> bool {
    heard.bid.is_signed(&heard.vip, signing_key, sip, |sip, word| _ = absorb::call(sip, word))
}

#[inline(always)]
fn absorb(sip: &mut Sip, word: u64) {
    sip.absorb(word);
}
