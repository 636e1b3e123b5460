//! The four places where Penstock sees packets, and which packets are ours at each.

use core::mem::offset_of;

use lb_common::{
    maps::{Frontend, Settings},
    net::{Protocol, mark},
    pinned::{
        counters::Reason,
        flow::{Origin, Side, Tuple},
    },
    wire::{hash::FlowHash, tunnel::Step},
};
use network_types::{
    eth::EtherType,
    ip::{Ipv4Hdr, Ipv6Hdr},
};

use crate::{
    act::{self, Outcome, Verdict, neighbour, sides},
    decide::{
        self,
        home::{self, Arrival},
        inside::Client,
        relay, tunnel, unclaimed,
    },
    flows,
    kernel::{Direction, Frame, Tc, maps, subprogram::subprogram},
    packet::{Ethernet, Form, IP, Packet},
};

subprogram!(look_beneath_tags(tc, is_leaving: bool) -> Outcome);

const ARP: u16 = EtherType::Arp as u16;
/// No network stacks so many.
const MAX_PRIORITY_TAGS: usize = 8;

/// What every tc hook does first. Gives a verdict if that is all there is to do.
#[inline(always)]
pub fn at_tc(frame: Tc, packet: &mut Packet, direction: Direction) -> Option<Verdict> {
    packet.leaving = direction == Direction::Egress;
    if frame.vlan().is_some() {
        match look_beneath_tags::call(frame, packet.leaving) {
            Ok(Verdict::Defer) => {}
            outcome => return Some(act::or_drop(packet, outcome)),
        }
    }
    match frame.mark() {
        mark::INWARD => {
            frame.set_mark(mark::REPLAY);
            Some(Verdict::Again)
        }
        mark::FINISHED => {
            frame.set_mark(0);
            Some(Verdict::Pass)
        }
        mark::REPLAY => {
            frame.set_mark(0);
            frame.take_for_this_host();
            packet.replayed = true;
            None
        }
        _ => None,
    }
}

/// Passes a VLAN's frame, whose device has hooks of its own if it is ours. One with a priority tag is
/// deferred to the rest of the hook, as if it had none.
///
/// The kernel would take off a whole stack of such tags, and show no hook what lies beneath. So all
/// but the last come off here.
#[inline(always)]
fn look_beneath_tags(frame: Tc, is_leaving: bool) -> Outcome {
    const TAGS: [u16; 2] = [EtherType::Ieee8021q as u16, EtherType::Ieee8021ad as u16];

    for _ in 0..MAX_PRIORITY_TAGS {
        let inner = frame.ether_type();
        if frame.vlan().is_some_and(|vlan| vlan != 0) {
            return Ok(Verdict::Pass);
        }
        if is_leaving || (inner != TAGS[0] && inner != TAGS[1]) {
            return Ok(Verdict::Defer);
        }
        frame.pop_tag();
    }
    Err(Reason::Malformed)
}

/// From the network: clients' requests, the tunnel, ARP and neighbour discovery.
#[inline(always)]
pub fn uplink_ingress(frame: impl Frame, packet: &mut Packet) -> Verdict {
    let Some(settings) = maps::settings() else { return Verdict::Pass };
    let Ok(ethernet) = frame.read::<Ethernet>(0) else { return Verdict::Pass };
    if ethernet.ether_type == ARP {
        return act::or_drop(packet, neighbour::arp(frame, settings));
    }
    if !packet.read(frame, &ethernet) || decide::is_plainly_foreign(packet, settings) {
        return Verdict::Pass;
    }
    if packet.form == Form::Unread && (packet.is_icmp() || maps::vip(&packet.tuple.dst).is_some()) {
        packet.read_rest(frame);
    }
    // A switch floods a frame whose address it has not learnt. Only one node may act on it.
    let is_for_us = || {
        settings.uplink(frame.device()).is_some_and(|uplink| uplink.mac == ethernet.dst)
            || frame.tc().is_some_and(Tc::is_for_this_host)
    };

    let outcome = if maps::may_be_a_vip(&packet.tuple.dst)
        && let Some(frontend) = maps::frontend(&packet.tuple)
    {
        if unclaimed::is_for_the_host(packet, frontend) {
            return Verdict::Pass;
        }
        if is_for_us() {
            return enter(frame, packet, frontend, settings);
        }
        Err(Reason::OtherMac)
    } else if tunnel::is_for_us(packet, settings) {
        tunnel::receive(frame, packet, settings)
    } else if neighbour::is_discovery(packet) {
        neighbour::discover(frame, packet, settings)
    } else if !maps::vip(&packet.tuple.dst).is_some_and(|vip| decide::is_ours_anyway(packet, vip)) {
        return Verdict::Pass;
    } else if is_for_us() {
        decide::stray(frame, packet)
    } else {
        Err(Reason::OtherMac)
    };
    conclude(frame, packet, outcome)
}

/// A request from outside, at its entry node.
#[inline(always)]
fn enter<F: Frame>(
    frame: F,
    packet: &mut Packet,
    frontend: &Frontend,
    settings: &Settings,
) -> Verdict {
    // This node's own "too big", about a reply of a flow that it holds.
    let is_own = !F::XDP && packet.replayed && packet.form == Form::Error;
    let outcome = if !is_own && let Err(reason) = decide::admit_from_outside(packet, frontend) {
        Err(reason)
    } else if settings.is_multihomed.is_set() && !sides::note_entry::call(frame, packet, settings) {
        Ok(Verdict::Defer)
    } else {
        let hash = FlowHash::new(frontend.method, &packet.tuple);
        match decide::steer(packet, frontend, hash).filter(|_| !is_own) {
            None => home::receive(frame, packet, frontend, &Arrival::direct(hash)),
            Some(backend) if let Some(path) = maps::path(backend.path) => {
                let message =
                    decide::steer_to(&backend.endpoint, path, Step::CURRENT_HOME, hash, frontend);
                act::send(frame, packet, &message)
            }
            Some(_) => Err(Reason::NoNextHop),
        }
    };
    conclude(frame, packet, entered(frame, packet, frontend, outcome))
}

#[inline(always)]
fn conclude<F: Frame>(_: F, packet: &Packet, outcome: Outcome) -> Verdict {
    if F::XDP && outcome == Ok(Verdict::Defer) && packet.wrapping == 0 {
        maps::note_deferral();
    }
    act::or_drop(packet, outcome)
}

/// Whether XDP has seen this frame and cannot have left it to tc. It spares other people's traffic
/// a second round of look-ups.
#[inline(always)]
pub fn is_settled_by_xdp(frame: Tc) -> bool {
    let is_v4 = frame.ether_type() == EtherType::Ipv4 as u16;
    let protocol = if is_v4 { offset_of!(Ipv4Hdr, proto) } else { offset_of!(Ipv6Hdr, next_hdr) };
    maps::uplink(frame.device()).is_some_and(|uplink| uplink.behind_xdp.is_set())
        && !maps::has_deferred()
        // XDP passes a frame that still holds its tag.
        && frame.vlan().is_none()
        && frame.read(IP + protocol as u32) != Ok(Protocol::UDP.0)
}

/// [`uplink_ingress`], and what only tc does with its verdict.
#[inline(always)]
pub fn uplink_ingress_at_tc(frame: Tc, packet: &mut Packet) -> Verdict {
    let verdict = uplink_ingress(frame, packet);
    if verdict == Verdict::Pass {
        unclaimed::notice(packet);
    }
    verdict
}

/// With `br_netfilter`, conntrack has seen a packet before a bridge's own hook does. Arriving
/// again, the packet sheds that, and conntrack sees it as it is delivered.
#[inline(always)]
pub fn reenter_on_a_bridge(frame: Tc, verdict: Verdict) -> Verdict {
    let again = verdict == Verdict::Translated
        && maps::uplink(frame.device()).is_some_and(|uplink| uplink.is_bridge.is_set());
    if again { Verdict::Again } else { verdict }
}

/// To the network: backends' replies, and the requests of this node's own processes.
#[inline(always)]
pub fn uplink_egress(frame: Tc, packet: &mut Packet) -> Verdict {
    let Some(settings) = maps::settings() else { return Verdict::Pass };
    if !read_as_reply(frame, packet) {
        if frame.read::<Ethernet>(0).is_ok_and(|ethernet| ethernet.ether_type == ARP) {
            neighbour::disown::call(frame, settings);
        }
        return Verdict::Pass;
    }
    if packet.form == Form::Unread {
        packet.read_rest(frame);
    }
    let outcome = if let Some(record) = decide::claim_reply(packet) {
        decide::reply(frame, packet, record)
    } else if let Err(reason) = unclaimed::admit(frame, packet) {
        Err(reason)
    } else if is_ours(packet) {
        hairpin(frame, packet, Client::Host)
    } else if settings.is_multihomed.is_set() && packet.defect.is_none() {
        sides::follow::call(frame, packet)
    } else {
        Ok(act::release(frame, packet))
    };
    let verdict = act::or_drop(packet, outcome);
    if settings.has_relays.is_set() && matches!(verdict, Verdict::Pass | Verdict::Translated) {
        let outcome = relay::divert(frame, packet);
        return act::or_drop(packet, outcome);
    }
    verdict
}

/// From a pod: its requests, and its replies to clients that it sees as the VIP.
#[inline(always)]
pub fn pod_ingress(frame: Tc, packet: &mut Packet) -> Verdict {
    let is_for_a_vip =
        |Tuple { dst, .. }: &Tuple| maps::may_be_a_vip(dst) && maps::vip(dst).is_some();
    if !read_as_reply(frame, packet) || !is_for_a_vip(&packet.tuple) {
        return Verdict::Pass;
    }
    if packet.form == Form::Unread {
        packet.read_rest(frame);
    }
    let outcome = match flows::find(&packet.tuple) {
        Some(record) if record.origin == Origin::ITSELF => match decide::claim_reply(packet) {
            Some(record) => decide::reply(frame, packet, record),
            None => Err(Reason::UnknownFlow),
        },
        // The request passed conntrack on its way from the uplink, and so must the reply.
        Some(_) => Ok(Verdict::Defer),
        None if is_ours(packet) => hairpin(frame, packet, Client::Pod),
        None => Ok(Verdict::Pass),
    };
    act::or_drop(packet, outcome)
}

/// To a pod: the replies to its requests.
#[inline(always)]
pub fn pod_egress(frame: Tc, packet: &mut Packet) -> Verdict {
    if !read_as_reply(frame, packet) {
        return Verdict::Pass;
    }
    if packet.form == Form::Unread {
        packet.read_rest(frame);
    }
    let outcome = match decide::claim_reply(packet) {
        Some(record) => decide::reply(frame, packet, record),
        None => unclaimed::admit(frame, packet).map(|()| act::release(frame, packet)),
    };
    act::or_drop(packet, outcome)
}

#[inline(always)]
fn read_as_reply(frame: Tc, packet: &mut Packet) -> bool {
    packet.tuple.side = Side::REPLY;
    frame.read(0).is_ok_and(|ethernet| packet.read(frame, &ethernet))
}

/// Whether a packet that starts on this node is ours to serve or to refuse.
#[inline(always)]
fn is_ours(packet: &Packet) -> bool {
    maps::vip(&packet.tuple.dst).is_some_and(|vip| {
        decide::is_ours_anyway(packet, vip) || maps::frontend(&packet.tuple).is_some()
    })
}

#[inline(always)]
fn hairpin(frame: Tc, packet: &mut Packet, client: Client) -> Outcome {
    packet.tuple.side = Side::REQUEST;
    let Some(frontend) = maps::frontend(&packet.tuple) else { return decide::stray(frame, packet) };
    if unclaimed::is_an_answer(packet, frontend) {
        return Ok(Verdict::Pass);
    }
    entered(frame, packet, frontend, decide::inside::request(frame, packet, frontend, client))
}

/// Counts a request for its frontend, unless a later hook will.
#[inline(always)]
fn entered(frame: impl Frame, packet: &Packet, frontend: &Frontend, outcome: Outcome) -> Outcome {
    if outcome != Ok(Verdict::Defer) {
        count(frame, packet, frontend);
    }
    outcome
}

#[inline(always)]
fn count<F: Frame>(frame: F, packet: &Packet, frontend: &Frontend) {
    if (F::XDP || !packet.replayed)
        && let Some(traffic) = maps::frontend_traffic(frontend.id)
    {
        packet.count(frame, traffic);
    }
}
