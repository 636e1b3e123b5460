//! The four places where Penstock sees packets, and which packets are ours at each.

use core::mem::offset_of;

use lb_common::{
    config::Frontend,
    counters::Reason,
    flow::{Origin, Side},
    net::Protocol,
};
use network_types::{
    eth::EtherType,
    ip::{Ipv4Hdr, Ipv6Hdr},
};

use crate::{
    act::{self, Outcome, Verdict, neighbour},
    decide::{self, inside::Client, tunnel},
    flows,
    kernel::{Frame, maps},
    packet::{Ethernet, IP, Packet},
};

/// From the network: clients' requests, the tunnel, ARP and neighbour discovery.
#[inline(always)]
pub fn uplink_ingress(frame: impl Frame) -> Verdict {
    let Some(settings) = maps::settings() else { return Verdict::Pass };
    let Ok(ethernet) = frame.read::<Ethernet>(0) else { return Verdict::Pass };
    if ethernet.ether_type == EtherType::Arp as u16 {
        return if neighbour::arp::call(frame, settings) { Verdict::Back } else { Verdict::Pass };
    }
    let mut packet = Packet::default();
    if !packet.read(frame, &ethernet) {
        return Verdict::Pass;
    }
    // A switch floods a frame whose address it has not learnt. Only one node may act on it.
    let for_our_mac = || match settings.uplink(frame.device()) {
        Some(uplink) if uplink.mac == ethernet.dst => Ok(()),
        _ => Err(Reason::OtherMac),
    };

    let outcome = if let Some(frontend) = maps::frontend(&packet.tuple) {
        for_our_mac().and_then(|()| {
            entered(frame, &packet, frontend, decide::steer(frame, &packet, frontend))
        })
    } else if tunnel::is_for_us(&packet, settings) {
        tunnel::receive(frame, &mut packet, settings)
    } else if neighbour::is_discovery(&packet) {
        neighbour::discover(frame, &packet, settings)
    } else if maps::vip(&packet.tuple.dst).is_some() {
        for_our_mac().and_then(|()| decide::stray(frame, &packet))
    } else {
        Ok(Verdict::Pass)
    };
    act::or_drop(&packet, outcome)
}

/// Whether XDP has seen this frame and cannot have left it to tc. It spares other people's traffic
/// a second round of look-ups.
#[inline(always)]
pub fn is_settled_by_xdp(frame: impl Frame, ether_type: u16) -> bool {
    let uplink = maps::settings().and_then(|settings| settings.uplink(frame.device()));
    let is_v4 = ether_type == EtherType::Ipv4 as u16;
    let protocol = if is_v4 { offset_of!(Ipv4Hdr, proto) } else { offset_of!(Ipv6Hdr, next_hdr) };
    uplink.is_some_and(|uplink| uplink.behind_xdp.is_set())
        && frame.read(IP + protocol as u32) != Ok(Protocol::UDP.0)
}

/// With `br_netfilter`, conntrack has seen a packet before a bridge's own hook does. Arriving
/// again, the packet sheds that, and conntrack sees it as it is delivered.
#[inline(always)]
pub fn reenter_on_a_bridge(frame: impl Frame, verdict: Verdict) -> Verdict {
    let uplink = || maps::settings()?.uplink(frame.device());
    let again =
        verdict == Verdict::Translated && uplink().is_some_and(|uplink| uplink.is_bridge.is_set());
    if again { Verdict::Again } else { verdict }
}

/// To the network: backends' replies, and the requests of this node's own processes.
#[inline(always)]
pub fn uplink_egress(frame: impl Frame) -> Verdict {
    let mut packet = Packet::default();
    if !read_as_reply(frame, &mut packet) {
        return Verdict::Pass;
    }
    let outcome = if let Some(record) = decide::claim_reply(&packet) {
        decide::reply(frame, &packet, record)
    } else if maps::vip(&packet.tuple.dst).is_some() {
        hairpin(frame, &mut packet, Client::Host)
    } else {
        Ok(Verdict::Pass)
    };
    act::or_drop(&packet, outcome)
}

/// From a pod: its requests, and its replies to clients that it sees as the VIP.
#[inline(always)]
pub fn pod_ingress(frame: impl Frame) -> Verdict {
    let mut packet = Packet::default();
    if !read_as_reply(frame, &mut packet) || maps::vip(&packet.tuple.dst).is_none() {
        return Verdict::Pass;
    }
    let outcome = match flows::find(&packet.tuple) {
        Some(record) if record.origin == Origin::ITSELF => match decide::claim_reply(&packet) {
            Some(record) => decide::reply(frame, &packet, record),
            None => Err(Reason::UnknownFlow),
        },
        // The request passed conntrack on its way from the uplink, and so must the reply.
        Some(_) => Ok(Verdict::Defer),
        None => hairpin(frame, &mut packet, Client::Pod),
    };
    act::or_drop(&packet, outcome)
}

/// To a pod: the replies to its requests.
#[inline(always)]
pub fn pod_egress(frame: impl Frame) -> Verdict {
    let mut packet = Packet::default();
    if read_as_reply(frame, &mut packet)
        && let Some(record) = decide::claim_reply(&packet)
    {
        return act::or_drop(&packet, decide::reply(frame, &packet, record));
    }
    Verdict::Pass
}

#[inline(always)]
fn read_as_reply(frame: impl Frame, packet: &mut Packet) -> bool {
    packet.tuple.side = Side::REPLY;
    frame.read(0).is_ok_and(|ethernet| packet.read(frame, &ethernet))
}

#[inline(always)]
fn hairpin(frame: impl Frame, packet: &mut Packet, client: Client) -> Outcome {
    packet.tuple.side = Side::REQUEST;
    let Some(frontend) = maps::frontend(&packet.tuple) else { return decide::stray(frame, packet) };
    entered(frame, packet, frontend, decide::inside::request(frame, packet, frontend, client))
}

/// Counts a request for its frontend, unless a later hook will.
#[inline(always)]
fn entered(frame: impl Frame, packet: &Packet, frontend: &Frontend, outcome: Outcome) -> Outcome {
    if outcome != Ok(Verdict::Defer)
        && let Some(traffic) = maps::frontend_traffic(frontend.id)
    {
        packet.count(frame, traffic);
    }
    outcome
}
