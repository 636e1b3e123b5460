//! Answers ARP and NDP for the VIPs that this node owns.
//!
//! Answering here lets a node keep its addresses while its agent restarts.

mod claims;

use lb_common::wire::claim;
use network_types::arp::ArpHdr;

use self::claims::observe_claim;
use super::{
    headers::{HOP_LIMIT, Ip, sum_of},
    icmp::ICMP_CHECK,
};
use crate::{
    packet::{Form, Packet},
    sys::prelude::*,
};

subprogram!(observe_arp(frame, settings: &Settings) -> bool);
subprogram!(answer_arp(frame, settings: &Settings) -> Outcome);
subprogram!(pub hide_vip_as_sender(tc, settings: &Settings));
subprogram!(advertise(frame, packet: &Packet, vip: &Addr, settings: &Settings) -> Result);

const ARP_REQUEST: [u8; 2] = [0, 1];
const ARP_REPLY: [u8; 2] = [0, 2];

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
const TARGET_LINK_LAYER_ADDRESS: u8 = 2;
const ALL_NODES: [u8; 16] = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];

#[inline(always)]
fn owns(frame: impl Frame, addr: &Addr) -> bool {
    maps::vip(addr).is_some_and(|vip| vip.answer_on == frame.device())
}

#[inline(always)]
fn read_arp(frame: impl Frame) -> Option<ArpHdr> {
    let Aligned::<ArpHdr>(arp) = frame.read(IP).ok()?;
    let is_ipv4 = u16::from_ne_bytes(arp.ptype) == ether_type(Family::V4);
    (arp.htype == [0, 1] && is_ipv4 && arp.hlen == 6 && arp.plen == 4).then_some(arp)
}

/// RFC 826. One call follows the other, since the stack would not hold both.
#[inline(always)]
pub fn receive_arp(frame: impl Frame, settings: &Settings) -> Outcome {
    if observe_arp::call(frame, settings) {
        Ok(Verdict::Punt)
    } else {
        answer_arp::call(frame, settings)
    }
}

/// The uplink's MAC address, and the headers of an ARP packet that another host has sent.
#[inline(always)]
fn incoming_arp(frame: impl Frame, settings: &Settings) -> Option<(Mac, Ethernet, ArpHdr)> {
    let (mac, ethernet) = (settings.uplink(frame.device())?.mac, frame.read::<Ethernet>(0).ok()?);
    read_arp(frame).filter(|_| ethernet.src != mac).map(|arp| (mac, ethernet, arp))
}

/// Returns whether the packet is a peer's query for the VIP's owner, which only the agent answers.
#[inline(always)]
fn observe_arp(frame: impl Frame, settings: &Settings) -> bool {
    let Some((.., arp)) = incoming_arp(frame, settings) else { return false };
    let is_query = arp.spa == [0; 4];
    let (vip, purpose) =
        if is_query { (arp.tpa, Purpose::QUERY) } else { (arp.spa, Purpose::CLAIM) };
    observe_claim(frame, settings, &Addr::from_v4(vip), IP + ArpHdr::LEN as u32, purpose)
        && is_query
}

#[inline(always)]
fn answer_arp(frame: impl Frame, settings: &Settings) -> Outcome {
    let Some((mac, ethernet, arp)) = incoming_arp(frame, settings) else { return PASS };
    if arp.oper != ARP_REQUEST || arp.spa == arp.tpa {
        return PASS;
    }
    let Some(vip) = maps::vip(&Addr::from_v4(arp.tpa)) else { return PASS };
    if vip.answer_on != frame.device() {
        return if vip.is_local.is_set() { Err(Reason::NotOwner) } else { PASS };
    }
    let (sha, spa, tha, tpa) = (mac.octets(), arp.tpa, arp.sha, arp.spa);
    frame.write(IP, Aligned(ArpHdr { oper: ARP_REPLY, sha, spa, tha, tpa, ..arp }))?;
    frame.write(0, Ethernet { dst: ethernet.src, src: mac, ..ethernet }).map(|()| Verdict::Tx)
}

/// A host that has a VIP as its own address may name it as the sender of its ARP requests, which
/// would draw the VIP's traffic. The uplink's address takes its place.
#[inline(always)]
fn hide_vip_as_sender(frame: Tc, settings: &Settings) {
    if let Some(arp) = read_arp(frame).filter(|arp| arp.oper == ARP_REQUEST && arp.spa != arp.tpa)
        && maps::vip(&Addr::from_v4(arp.spa)).is_some_and(|vip| vip.is_local.is_set())
        && let Some(uplink) = settings.uplink(frame.device())
    {
        let _ = frame.write(IP + offset_of!(ArpHdr, spa) as u32, uplink.address);
    }
}

#[inline(always)]
pub fn is_ndp(packet: &Packet) -> bool {
    !packet.family.is_v4()
        && packet.is_icmp()
        && packet.defect.is_none()
        && packet.form == Form::Whole
        && !packet.has_options()
        && matches!(packet.flags, SOLICITATION | ADVERTISEMENT)
}

/// Neighbour discovery (RFC 4861).
#[inline(always)]
pub fn receive_ndp(frame: impl Frame, packet: &Packet, settings: &Settings) -> Outcome {
    const TARGET: u32 = IP + Ipv6Hdr::LEN as u32 + ICMP_LEN;
    const HOPS: u32 = IP + offset_of!(Ipv6Hdr, hop_limit) as u32;
    const QUERY: u32 = TARGET + (size_of::<Addr>() + claim::OPTION.len()) as u32;
    /// An advertisement has its claim behind the option with the link-layer address.
    const CLAIM: u32 = QUERY + 8;

    if frame.read(HOPS) == Ok(HOP_LIMIT)
        && let Ok(target) = frame.read(TARGET).map(Addr)
        && !target.is_v4()
    {
        if packet.flags == ADVERTISEMENT {
            observe_claim::call(frame, settings, &target, CLAIM, Purpose::CLAIM);
        } else if observe_claim::call(frame, settings, &target, QUERY, Purpose::QUERY) {
            return Ok(Verdict::Punt);
        } else if owns(frame, &target) {
            return advertise::call(frame, packet, &target, settings).map(|()| Verdict::Tx);
        }
    }
    // A neighbour that checks on the VIP's last owner writes to the VIP itself.
    if maps::is_dedicated_vip(&packet.tuple.dst) { Err(Reason::NotOwner) } else { PASS }
}

#[inline(always)]
fn advertise(frame: impl Frame, packet: &Packet, vip: &Addr, settings: &Settings) -> Result {
    let mac = settings.uplink(frame.device()).ok_or(Reason::OtherMac)?.mac;
    let ethernet: Ethernet = frame.read(0)?;
    // A host that checks whether the address is free has none to be answered at (7.2.4).
    let (dst, dst_mac, flags) = if packet.tuple.src == Addr::default() {
        (Addr::from_v6(ALL_NODES), Mac::new(ALL_NODES_MAC), OVERRIDE)
    } else {
        (packet.tuple.src, ethernet.src, SOLICITED | OVERRIDE)
    };
    let ([a, b, c, d, e, f], [w, x, y, z]) = (mac.octets(), vip.0);
    let word = u32::from_ne_bytes;
    let message = [
        word([ADVERTISEMENT, 0, 0, 0]),
        word([flags, 0, 0, 0]),
        w,
        x,
        y,
        z,
        word([TARGET_LINK_LAYER_ADDRESS, 1, a, b]),
        word([c, d, e, f]),
    ];
    let (at, payload_len) = (IP + Ipv6Hdr::LEN as u32, size_of_val(&message) as u32);
    let ip =
        Ip { family: Family::V6, src: vip, dst: &dst, protocol: Protocol::ICMPV6, payload_len };
    frame.set_len(at + payload_len);
    frame.write(0, Ethernet { dst: dst_mac, src: mac, ..ethernet })?;
    ip.write(frame)?;
    frame.write(at, message)?;
    ip.set_checksum(frame, ICMP_CHECK, sum_of(message))
}
