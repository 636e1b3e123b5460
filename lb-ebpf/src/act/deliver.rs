//! Takes a packet of a recorded flow through all that its record asks for.

use lb_common::{
    maps::fragment::PuntAction,
    net::{
        mark::{self, Nat},
        proxy::Version,
    },
    pinned::flow::{FlowEntry, Origin},
};

use super::{Outcome, Verdict, clamp_mss, done, headers, proxy, quote, rewrite, sctp, sides};
use crate::{
    flows,
    kernel::{
        Frame, Tc, maps, parcel,
        subprogram::subprogram,
        trace::{self, Done},
    },
    packet::{Form, Packet},
};

subprogram!(dispatch(tc, packet: &Packet, record: &FlowEntry) -> Outcome);

/// Where a packet goes once it is translated.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Onward,
    Back,
}

#[inline(always)]
pub fn translate<F: Frame>(
    frame: F,
    packet: &Packet,
    record: &mut FlowEntry,
    then: Then,
) -> Outcome {
    let is_special = record.needs_tc() || maps::is_multihomed();
    if F::XDP && is_special && (record.needs_tc() || sides::is_astray::call(frame, packet)) {
        return Ok(Verdict::Defer);
    }
    if packet.is_sctp() && !sctp::update::call(frame, packet, &record.to) {
        return parcel::park::call(frame, packet, PuntAction::AWAIT_LAST, 0);
    }
    let owes_header = frame.tc().filter(|_| record.header != Version::NONE);
    if let Some(frame) = owes_header {
        proxy::prepare::call(frame, packet, record)?;
    }

    trace::done(&packet.tuple, Done::Translated);
    if packet.form == Form::Error {
        done(quote::translate::call(frame, packet, record), ())?;
    } else {
        flows::track(record, packet);
        done(rewrite::apply::call(frame, packet, &record.to), ())?;
        // Also on the node that relays for the others: that may change.
        if packet.is_syn()
            && packet.is_tcp()
            && record.origin == Origin::OUTSIDE
            && maps::relayed_vip(&packet.tuple.dst).is_some()
        {
            clamp_mss(frame, packet)?;
        }
    }
    if let Some(frame) = owes_header {
        done(proxy::adjust::call(frame, packet, record), ())?;
    }

    if let Some(frame) = frame.tc().filter(|_| is_special) {
        set_mark(frame, packet, record);
        if then == Then::Onward {
            return dispatch::call(frame, packet, record);
        }
    }
    if then == Then::Onward {
        return Ok(Verdict::Translated);
    }
    headers::turn_round(frame, packet.family).map(|()| Verdict::Back)
}

#[inline(always)]
fn set_mark(frame: Tc, packet: &Packet, record: &FlowEntry) {
    if packet.is_reply() {
        return;
    }
    if comes_in_again(record) {
        frame.set_mark(mark::FINISHED);
    } else if matches!(record.nat, Nat::MASQUERADE | Nat::EXEMPT) {
        frame.set_mark(frame.mark() & !Nat::MASK | u32::from(record.nat.0));
    }
}

/// A request that still has the VIP as destination must not be caught twice. It is marked, and sent
/// through the uplink's hook once more to have the mark taken off.
#[inline(always)]
fn comes_in_again(record: &FlowEntry) -> bool {
    record.keeps_destination.is_set() && record.origin != Origin::POD
}

/// Sends a translated packet on its way, which may not be the one that it is on.
#[inline(always)]
fn dispatch(frame: Tc, packet: &Packet, record: &FlowEntry) -> Outcome {
    let from_outside = record.origin == Origin::OUTSIDE;
    let detour = if !packet.is_reply() {
        if from_outside || record.nat == Nat::VIP { sides::enter(frame, packet)? } else { None }
    } else if record.nat == Nat::VIP {
        // It was routed toward the VIP, and not toward the client.
        return sides::route(frame, &record.to.dst);
    } else if from_outside {
        sides::leave(frame, &record.to)
    } else {
        None
    };
    let again = !packet.is_reply() && comes_in_again(record);
    Ok(detour.unwrap_or(if again { Verdict::Again } else { Verdict::Translated }))
}
