//! Answers ARP and neighbour discovery for the VIPs that this node owns.
//!
//! Answering here lets a node keep its addresses while its agent restarts. Once the agent's lease
//! has lapsed, the node gives an address up as soon as it hears another claim it.

use lb_common::{
    config::{Settings, Uplink},
    counters::Reason,
    net::{Addr, Family, IfIndex, Mac, Protocol},
};
use network_types::{arp::ArpHdr, ip::Ipv6Hdr};

use super::{
    Outcome, Verdict,
    answer::ICMP_CHECK,
    done,
    headers::{HOP_LIMIT, Ip, sum_of},
};
use crate::{
    kernel::{self, Aligned, Frame, Tc, maps, subprogram::subprogram},
    packet::{Ethernet, Form, ICMP_LEN, IP, Packet, ether_type},
};

subprogram!(pub arp(frame, settings: &Settings) -> Outcome);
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
fn hear_claim(frame: impl Frame, settings: &Settings, addr: &Addr) {
    if let Some(vip) = maps::vip(addr)
        && vip.answer_on == frame.device()
        && kernel::now() > settings.lease
    {
        vip.answer_on = IfIndex::default();
    }
}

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

/// RFC 826.
#[inline(always)]
fn arp(frame: impl Frame, settings: &Settings) -> Outcome {
    const PASS: Outcome = Ok(Verdict::Pass);

    let Some(&Uplink { mac, .. }) = settings.uplink(frame.device()) else { return PASS };
    let Ok(ethernet) = frame.read::<Ethernet>(0) else { return PASS };
    let Some(arp) = read_arp(frame).filter(|_| ethernet.src != mac) else { return PASS };
    hear_claim(frame, settings, &Addr::from_v4(arp.spa));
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

    if frame.read(HOPS) == Ok(HOP_LIMIT)
        && let Ok(target) = frame.read(TARGET).map(Addr)
        && !target.is_v4()
    {
        if packet.flags == ADVERTISEMENT {
            hear_claim(frame, settings, &target);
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
    let ip = Ip {
        family: Family::V6,
        src: vip,
        dst: &dst,
        protocol: Protocol::ICMPV6,
        payload_len,
        class: 0,
    };
    frame.set_len(at + payload_len);
    frame.write(0, Ethernet { dst: dst_mac, src: mac, ..ethernet })?;
    ip.write(frame)?;
    frame.write(at, message)?;
    ip.seal(frame, ICMP_CHECK, sum_of(message))
}
