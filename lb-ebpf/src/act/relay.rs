//! The two legs of a reply that goes back through its entry node.

use lb_common::{
    Flag,
    maps::{NodeId, Path},
    net::mark,
    pinned::counters::Event,
    wire::{
        hash::{FlowHash, Method},
        tunnel::{Kind, Step},
    },
};

use super::{Message, Outcome, Verdict, headers, send, sides};
use crate::{
    kernel::{Frame, Tc, maps},
    packet::Packet,
};

/// From the home node, through the tunnel.
#[inline(always)]
pub fn send_to_relay(frame: Tc, packet: &Packet, path: &'static Path) -> Outcome {
    let hash = FlowHash::new(Method::FIVE_TUPLE, &packet.tuple);
    // A refusal is made of a tunnel's packet. Behind a veth the kernel still knows it as one, and
    // will not be told so again.
    let message =
        Message { may_grow: Flag::YES, ..Message::new(Kind::RELAY, Step::DONE, path, hash) };
    let verdict = send(frame, packet, &message)?;
    if verdict == Verdict::Back {
        // It has become a "too big", which the ingress hook is to know for this node's own.
        frame.set_mark(mark::REPLAY);
    }
    Ok(verdict)
}

/// From the relay to the client. It bypasses netfilter, which has seen no request and would take it
/// for invalid, unless the client is on this node.
#[inline(always)]
pub fn send_on(frame: Tc, packet: &Packet) -> Outcome {
    headers::unwrap(frame, packet)?;
    maps::count_event(Event::Relayed);
    if maps::is_multihomed()
        && let Some(way) = sides::way_back(&packet.tuple)
        && let Some(verdict) = sides::leave_by(frame, way)
    {
        return Ok(verdict);
    }
    let client = packet.tuple.dst;
    let device = match frame.device_toward(&client) {
        Some(device) if maps::uplink(device).is_some() => device,
        None if maps::node(&client) != Some(&NodeId::THIS) && !frame.ends_here(&client) => {
            frame.device()
        }
        _ => return Ok(Verdict::Translated),
    };
    // Two nodes may each take the other for the relay, for a moment.
    frame.set_mark(mark::FINISHED);
    Ok(frame.route(device))
}
