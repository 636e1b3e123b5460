//! Builds gratuitous ARP, unsolicited neighbour advertisements, and the probes for an address.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder, icmpv6::NeighborAdvertisementHeader,
};
use lb_common::wire::claim::{self, Claim};

use super::unix_time;
use crate::plan::Announcement;

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The option's type, and its length in units of eight bytes.
const TARGET_LINK_LAYER_ADDRESS: [u8; 2] = [2, 1];

pub fn announcements(vip: IpAddr, announcement: &Announcement) -> Vec<Vec<u8>> {
    let (mac, announcement) = (announcement.mac.octets(), &signed(vip, announcement));
    match vip {
        // RFC 5227 asks for a request, but some routers heed only a reply.
        IpAddr::V4(vip) => [(ArpOperation::REQUEST, [0; 6]), (ArpOperation::REPLY, mac)]
            .into_iter()
            .filter_map(|(operation, to)| {
                arp(operation, vip.octets(), (to, vip.octets()), announcement)
            })
            .collect(),
        // RFC 4861, 7.2.6.
        IpAddr::V6(vip) => {
            let flags =
                NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
            let body = [&vip.octets()[..], &TARGET_LINK_LAYER_ADDRESS, &mac].concat();
            let kind = Icmpv6Type::NeighborAdvertisement(flags);
            let Some(frame) = discovery(kind, (vip, ALL_NODES), body, announcement) else {
                return Vec::new();
            };
            // No host reports that group, so a switch that floods no multicast passes only this.
            let broadcast = [&BROADCAST, &frame[BROADCAST.len()..]].concat();
            vec![frame, broadcast]
        }
    }
}

/// As a host asks whether an address is free, which changes nobody's cache (RFC 5227, RFC 4862).
pub fn probe(vip: IpAddr, announcement: &Announcement) -> Option<Vec<u8>> {
    let announcement = &signed(vip, announcement);
    match vip {
        IpAddr::V4(vip) => arp(ArpOperation::REQUEST, [0; 4], ([0; 6], vip.octets()), announcement),
        IpAddr::V6(vip) => {
            let route = (Ipv6Addr::UNSPECIFIED, solicited_node(vip));
            discovery(Icmpv6Type::NeighborSolicitation, route, vip.octets().into(), announcement)
        }
    }
}

fn signed(vip: IpAddr, announcement: &Announcement) -> Announcement {
    Announcement {
        claim: announcement.claim.signed(&vip.into(), unix_time(), &announcement.signing_key),
        ..*announcement
    }
}

fn arp(
    operation: ArpOperation,
    sender_ipv4: [u8; 4],
    (target_mac, target_ipv4): ([u8; 6], [u8; 4]),
    Announcement { mac, claim, .. }: &Announcement,
) -> Option<Vec<u8>> {
    let (sender_mac, mut frame) = (mac.octets(), Vec::new());
    let arp = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
    PacketBuilder::ethernet2(sender_mac, BROADCAST).arp(arp.into()).write(&mut frame).ok()?;
    frame.extend(bytemuck::bytes_of::<Claim>(claim));
    Some(frame)
}

fn discovery(
    kind: Icmpv6Type,
    (src, group): (Ipv6Addr, Ipv6Addr),
    mut body: Vec<u8>,
    Announcement { mac, claim, .. }: &Announcement,
) -> Option<Vec<u8>> {
    body.extend(claim::OPTION.iter().chain(bytemuck::bytes_of(claim)));
    // RFC 2464, 7.
    let ([.., a, b, c, d], mut frame) = (group.octets(), Vec::new());
    let builder = PacketBuilder::ethernet2(mac.octets(), [0x33, 0x33, a, b, c, d]);
    builder
        .ipv6(src.octets(), group.octets(), u8::MAX)
        .icmpv6(kind)
        .write(&mut frame, &body)
        .ok()?;
    Some(frame)
}

/// The group to which solicitations for an address are sent (RFC 4291, 2.7.1).
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | (address.to_bits() & 0xff_ffff))
}
