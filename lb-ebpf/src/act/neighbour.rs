//! Answers ARP and neighbour discovery for the VIPs that this node owns.
//!
//! Answering here lets a node keep its addresses while its agent restarts.

use lb_common::{
    maps::Settings,
    net::{Addr, Family, Mac, Protocol},
    pinned::counters::Reason,
    wire::claim::{self, Purpose},
};
use network_types::{arp::ArpHdr, ip::Ipv6Hdr};

use super::{
    Outcome, Verdict,
    answer::ICMP_CHECK,
    claims::hear,
    done,
    headers::{HOP_LIMIT, Ip, sum_of},
};
use crate::{
    kernel::{Aligned, Frame, Tc, maps, subprogram::subprogram},
    packet::{Ethernet, Form, ICMP_LEN, IP, Packet, ether_type},
};

subprogram!(overhear(frame, settings: &Settings));
subprogram!(reply(frame, settings: &Settings) -> Outcome);
subprogram!(pub disown(tc, settings: &Settings));
subprogram!(advertise(frame, packet: &Packet, vip: &Addr, settings: &Settings));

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
pub fn arp(frame: impl Frame, settings: &Settings) -> Outcome {
    if overhear::call(frame, settings) { Ok(Verdict::Parked) } else { reply::call(frame, settings) }
}

/// Its MAC address, and a packet that another has sent.
#[inline(always)]
fn arriving(frame: impl Frame, settings: &Settings) -> Option<(Mac, Ethernet, ArpHdr)> {
    let (mac, ethernet) = (settings.uplink(frame.device())?.mac, frame.read::<Ethernet>(0).ok()?);
    read_arp(frame).filter(|_| ethernet.src != mac).map(|arp| (mac, ethernet, arp))
}

/// Returns whether it is a node's query, which is for the agent alone.
#[inline(always)]
fn overhear(frame: impl Frame, settings: &Settings) -> bool {
    let Some((.., arp)) = arriving(frame, settings) else { return false };
    let is_query = arp.spa == [0; 4];
    let (vip, purpose) =
        if is_query { (arp.tpa, Purpose::QUERY) } else { (arp.spa, Purpose::CLAIM) };
    hear(frame, settings, &Addr::from_v4(vip), IP + ArpHdr::LEN as u32, purpose) && is_query
}

#[inline(always)]
fn reply(frame: impl Frame, settings: &Settings) -> Outcome {
    const PASS: Outcome = Ok(Verdict::Pass);

    let Some((mac, ethernet, arp)) = arriving(frame, settings) else { return PASS };
    if arp.oper != ARP_REQUEST || arp.spa == arp.tpa {
        return PASS;
    }
    let Some(vip) = maps::vip(&Addr::from_v4(arp.tpa)) else { return PASS };
    if vip.answer_on != frame.device() {
        return if vip.is_local.is_set() { Err(Reason::NotOwner) } else { PASS };
    }
    let (sha, spa, tha, tpa) = (mac.octets(), arp.tpa, arp.sha, arp.spa);
    frame.write(IP, Aligned(ArpHdr { oper: ARP_REPLY, sha, spa, tha, tpa, ..arp }))?;
    frame.write(0, Ethernet { dst: ethernet.src, src: mac, ..ethernet }).map(|()| Verdict::Back)
}

/// A host that has a VIP as its own address also asks under it, which would claim it.
#[inline(always)]
fn disown(frame: Tc, settings: &Settings) {
    if let Some(arp) = read_arp(frame).filter(|arp| arp.oper == ARP_REQUEST && arp.spa != arp.tpa)
        && maps::vip(&Addr::from_v4(arp.spa)).is_some_and(|vip| vip.is_local.is_set())
        && let Some(uplink) = settings.uplink(frame.device())
    {
        let _ = frame.write(IP + core::mem::offset_of!(ArpHdr, spa) as u32, uplink.address);
    }
}

#[inline(always)]
pub fn is_discovery(packet: &Packet) -> bool {
    !packet.family.is_v4()
        && packet.is_icmp()
        && packet.defect.is_none()
        && packet.form == Form::Whole
        && !packet.has_options()
        && matches!(packet.flags, SOLICITATION | ADVERTISEMENT)
}

/// Neighbour discovery (RFC 4861).
#[inline(always)]
pub fn discover(frame: impl Frame, packet: &Packet, settings: &Settings) -> Outcome {
    const TARGET: u32 = IP + Ipv6Hdr::LEN as u32 + ICMP_LEN;
    const HOPS: u32 = IP + core::mem::offset_of!(Ipv6Hdr, hop_limit) as u32;
    const QUERY: u32 = TARGET + (size_of::<Addr>() + claim::OPTION.len()) as u32;
    /// Behind the option with the link-layer address.
    const CLAIM: u32 = QUERY + 8;

    if frame.read(HOPS) == Ok(HOP_LIMIT)
        && let Ok(target) = frame.read(TARGET).map(Addr)
        && !target.is_v4()
    {
        if packet.flags == ADVERTISEMENT {
            hear::call(frame, settings, &target, CLAIM, Purpose::CLAIM);
        } else if hear::call(frame, settings, &target, QUERY, Purpose::QUERY) {
            return Ok(Verdict::Parked);
        } else if owns(frame, &target) {
            return done(advertise::call(frame, packet, &target, settings), Verdict::Back);
        }
    }
    // A neighbour that checks on the VIP's last owner writes to the VIP itself.
    if maps::is_wholly_ours(&packet.tuple.dst) { Err(Reason::NotOwner) } else { Ok(Verdict::Pass) }
}

#[inline(always)]
fn advertise(
    frame: impl Frame,
    packet: &Packet,
    vip: &Addr,
    settings: &Settings,
) -> Result<(), Reason> {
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
    ip.seal(frame, ICMP_CHECK, sum_of(message))
}
