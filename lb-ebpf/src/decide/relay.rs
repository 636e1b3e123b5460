//! Replies through the entry node, for a network that lets only some nodes send from a VIP.
//!
//! The agent names one relay for each such VIP, so no flow remembers one, and all of them follow a
//! failover at once.

use lb_common::{
    maps::{Frontend, NodeId},
    pinned::counters::Reason,
};

use crate::{
    act::{self, Outcome, Verdict},
    kernel::{Frame, Tc, maps, subprogram::subprogram},
    packet::{Form, IP, Packet},
};

subprogram!(pub accept(tc, packet: &Packet) -> Outcome);

/// The last step before an uplink, so that it catches refusals and the agent's resets too. The
/// frame may have been translated since `packet` was read.
#[inline(always)]
pub fn divert(frame: Tc, packet: &mut Packet) -> Outcome {
    const PASS: Outcome = Ok(Verdict::Pass);

    let Ok(source) = act::source(frame, IP, packet.family) else { return PASS };
    let Some(vip) = maps::relayed_vip(&source) else { return PASS };
    if vip.relay == NodeId::THIS && !vip.is_stand_in.is_set() {
        return PASS;
    }
    (*packet, packet.leaving, packet.replayed) = (Packet::default(), true, packet.replayed);
    if !frame.read(0).is_ok_and(|ethernet| packet.read(frame, &ethernet)) {
        return PASS;
    }
    if packet.form == Form::Unread {
        packet.read_rest(frame);
    }
    if frontend_of(packet).is_none() {
        return PASS;
    }
    // A client that is a node needs no third one, if it has a datapath.
    let takes_it = |node: &&NodeId| {
        **node == NodeId::THIS
            || maps::path(node.path(packet.family)).is_some_and(|it| it.alive.is_set())
    };
    let node = *maps::node(&packet.tuple.dst).filter(takes_it).unwrap_or(&vip.relay);
    if node == NodeId::THIS {
        return PASS;
    }
    let path = maps::path(node.path(packet.family)).ok_or(Reason::NoNextHop)?;
    act::relay::send_to_relay(frame, packet, path)
}

/// Sends on only what a frontend that asks for it may say to one of its clients.
#[inline(always)]
fn accept(frame: Tc, packet: &Packet) -> Outcome {
    let (vip, client) = (&packet.tuple.src, &packet.tuple.dst);
    let frontend = frontend_of(packet).ok_or(Reason::TunnelFrontend)?;
    // An error has the tuple of its quote, whoever sent it.
    let is_from_the_vip = act::source(frame, packet.start(), packet.family)? == *vip;
    if !is_from_the_vip || maps::relayed_vip(vip).is_none() || !client.names_one_host() {
        return Err(Reason::TunnelFrontend);
    }
    if !maps::admits(frontend.filter, client) {
        return Err(Reason::SourceRange);
    }
    act::relay::send_on(frame, packet)
}

#[inline(always)]
fn frontend_of(reply: &Packet) -> Option<&'static Frontend> {
    maps::frontend(&reply.tuple.reversed())
}
