//! Keeps a client's packets on its own network, at a node that has several.
//!
//! Routes know nothing of that. So a request is handed to the stack by the device that routes lead
//! back to, as strict `rp_filter` demands, and a reply is moved to the device that the request came
//! by. That takes no rule, table or setting.

use lb_common::{
    maps::{NodeId, Settings, Uplink},
    net::{Addr, IfIndex, Mac, mark},
    pinned::{
        counters::Reason,
        flow::{ReturnPath, Tuple},
    },
    wire::tunnel::IngressHop,
};

use super::{Outcome, Verdict, headers};
use crate::{
    kernel::{
        Frame, Tc,
        maps::{self, Memo},
        subprogram::subprogram,
    },
    packet::{Ethernet, Form, IP, Packet},
};

subprogram!(pub note_entry(frame, packet: &mut Packet, settings: &Settings));
subprogram!(pub note_way(frame, packet: &Packet, settings: &Settings));
subprogram!(pub is_astray(frame, packet: &Packet));
subprogram!(pub follow(tc, packet: &Packet) -> Outcome);
subprogram!(pub route(tc, to: &Addr) -> Outcome);

/// Notes how a request reached its entry node. Fails if only tc can go on with it.
#[inline(always)]
fn note_entry<F: Frame>(frame: F, packet: &mut Packet, settings: &Settings) -> bool {
    let device = frame.device();
    let is_off_route = settings.uplink(device).is_some_and(|uplink| uplink.network.is_secondary())
        && frame.device_toward(&packet.tuple.src) != Some(device);
    if !is_off_route {
        note(packet, IfIndex::default(), Mac::default());
    } else if let Ok(Ethernet { src, .. }) = frame.read(0)
        && !F::XDP
    {
        note(packet, device, src);
        packet.way_len = size_of::<IngressHop>() as u8;
    }
    !(is_off_route && F::XDP)
}

/// The same, for one that came through the tunnel.
#[inline(always)]
fn note_way(frame: impl Frame, packet: &Packet, settings: &Settings) {
    let at = packet.start() - size_of::<IngressHop>() as u32;
    if packet.way_len != 0
        && let Ok(IngressHop { network, sender }) = frame.read(at)
        && let Some(uplink) = settings.uplinks.iter().find(|uplink| uplink.network == network)
    {
        note(packet, uplink.device, sender);
    } else {
        note(packet, IfIndex::default(), Mac::default());
    }
}

/// With no `device`, routes lead back.
#[inline(always)]
fn note(packet: &Packet, device: IfIndex, next_hop: Mac) {
    let key = Tuple::between(&packet.tuple.dst, &packet.tuple.src);
    let way = ReturnPath { device, next_hop, reserved: 0 };
    if packet.form == Form::Error {
        // It may come from anywhere.
    } else if device == IfIndex::default() {
        ReturnPath::forget(&key);
    } else if ReturnPath::recall(&key)
        .is_none_or(|old| old.device != device || old.next_hop != next_hop)
    {
        way.remember(&key);
    }
}

/// The uplink by which the stack expects the packet at `start`, unless this device will do.
#[inline(always)]
fn entrance(frame: impl Frame, start: u32, packet: &Packet) -> Option<&'static Uplink> {
    let source = headers::source(frame, start, packet.family).ok()?;
    let device = frame.device_toward(&source).filter(|&device| device != frame.device())?;
    let expected = maps::uplink(device)?;
    // Between several default routes, the kernel takes either.
    let is_main = |uplink: &Uplink| !uplink.network.is_secondary();
    (!is_main(expected) || !maps::uplink(frame.device()).is_some_and(is_main)).then_some(expected)
}

#[inline(always)]
fn is_astray(frame: impl Frame, packet: &Packet) -> bool {
    entrance(frame, packet.start(), packet).is_some()
}

/// Moves a translated request to its [`entrance`].
#[inline(always)]
pub fn enter(frame: Tc, packet: &Packet) -> Result<Option<Verdict>, Reason> {
    let Some(uplink) = entrance(frame, IP, packet) else { return Ok(None) };
    frame.write(0, uplink.mac.octets())?;
    Ok(Some(frame.redirect_into(uplink.device)))
}

/// Moves a packet from a VIP to the network that its client came by.
#[inline(always)]
pub fn leave(frame: Tc, tuple: &Tuple) -> Option<Verdict> {
    let way = way_back(tuple).filter(|way| way.device != frame.device())?;
    // That falls to the node that relays it.
    if maps::relayed_vip(&tuple.src).is_some_and(|vip| vip.relay != NodeId::THIS) {
        return None;
    }
    leave_by(frame, way)
}

#[inline(always)]
pub fn way_back(tuple: &Tuple) -> Option<&'static mut ReturnPath> {
    ReturnPath::recall(&Tuple::between(&tuple.src, &tuple.dst))
}

#[inline(always)]
pub fn leave_by(frame: Tc, way: &ReturnPath) -> Option<Verdict> {
    let uplink = maps::uplink(way.device)?;
    frame.write(0, [way.next_hop.octets(), uplink.mac.octets()]).ok()?;
    frame.set_mark(mark::FINISHED);
    Some(frame.redirect(uplink.device))
}

/// [`leave`], for a packet that no record claims: a refusal, or the agent's reset.
#[inline(always)]
fn follow(frame: Tc, packet: &Packet) -> Outcome {
    Ok(leave(frame, &packet.tuple).unwrap_or(Verdict::Pass))
}

/// Has the kernel find the next hop of a packet that no route has brought here.
#[inline(always)]
pub fn route(frame: Tc, to: &Addr) -> Outcome {
    Ok(frame.route(frame.device_toward(to).unwrap_or(frame.device())))
}
