//! Builds gratuitous ARP, unsolicited neighbour advertisements, and the requests for an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::bytes_of;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder, icmpv6::NeighborAdvertisementHeader,
};
use lb_common::wire::claim::{self, Claim};

use super::unix_time;
use crate::plan::Announcement;

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Each is an option's type, and its length in units of eight bytes.
const SOURCE_LINK_LAYER_ADDRESS: [u8; 2] = [1, 1];
const TARGET_LINK_LAYER_ADDRESS: [u8; 2] = [2, 1];

pub fn announcements(vip: IpAddr, announcement: &Announcement) -> Vec<Vec<u8>> {
    let (mac, claim) = (announcement.mac.octets(), signed_claim(vip, announcement));
    match vip {
        // RFC 5227 asks for a request, but some routers heed only a reply.
        IpAddr::V4(vip) => [(ArpOperation::REQUEST, [0; 6]), (ArpOperation::REPLY, mac)]
            .into_iter()
            .filter_map(|(operation, to)| arp(operation, (mac, vip), (to, vip), bytes_of(&claim)))
            .collect(),
        // RFC 4861, 7.2.6.
        IpAddr::V6(vip) => {
            let flags =
                NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
            let options = [&TARGET_LINK_LAYER_ADDRESS[..], &mac, &claim::OPTION, bytes_of(&claim)];
            let kind = Icmpv6Type::NeighborAdvertisement(flags);
            let Some(frame) = ndp(kind, (mac, vip), vip, &options) else { return Vec::new() };
            // No host reports that group, so a switch that floods no multicast passes only this.
            let broadcast = [&BROADCAST, &frame[BROADCAST.len()..]].concat();
            vec![frame, broadcast]
        }
    }
}

/// As a host asks whether an address is free, which changes nobody's cache (RFC 5227, RFC 4862).
pub fn address_probe(vip: IpAddr, announcement: &Announcement) -> Option<Vec<u8>> {
    let (mac, claim) = (announcement.mac.octets(), signed_claim(vip, announcement));
    let claim = bytes_of(&claim);
    match vip {
        IpAddr::V4(vip) => {
            arp(ArpOperation::REQUEST, (mac, Ipv4Addr::UNSPECIFIED), ([0; 6], vip), claim)
        }
        IpAddr::V6(vip) => {
            let sender = (mac, Ipv6Addr::UNSPECIFIED);
            ndp(Icmpv6Type::NeighborSolicitation, sender, vip, &[&claim::OPTION, claim])
        }
    }
}

/// As a router with the addresses `mac` and `own` asks who has `target`.
pub fn solicitation(target: IpAddr, mac: [u8; 6], own: IpAddr) -> Option<Vec<u8>> {
    match (target, own) {
        (IpAddr::V4(target), IpAddr::V4(own)) => {
            arp(ArpOperation::REQUEST, (mac, own), ([0; 6], target), &[])
        }
        (IpAddr::V6(target), IpAddr::V6(own)) => {
            let options = [&SOURCE_LINK_LAYER_ADDRESS[..], &mac];
            ndp(Icmpv6Type::NeighborSolicitation, (mac, own), target, &options)
        }
        _ => None,
    }
}

fn signed_claim(vip: IpAddr, announcement: &Announcement) -> Claim {
    announcement.claim.signed(&vip.into(), unix_time(), &announcement.signing_key)
}

fn arp(
    operation: ArpOperation,
    (sender_mac, sender): ([u8; 6], Ipv4Addr),
    (target_mac, target): ([u8; 6], Ipv4Addr),
    trailer: &[u8],
) -> Option<Vec<u8>> {
    let (sender_ipv4, target_ipv4, mut frame) = (sender.octets(), target.octets(), Vec::new());
    let arp = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
    PacketBuilder::ethernet2(sender_mac, BROADCAST).arp(arp.into()).write(&mut frame).ok()?;
    frame.extend(trailer);
    Some(frame)
}

/// A solicitation goes to the `target`'s solicited-node group, and an advertisement to all nodes.
fn ndp(
    kind: Icmpv6Type,
    (mac, source): ([u8; 6], Ipv6Addr),
    target: Ipv6Addr,
    options: &[&[u8]],
) -> Option<Vec<u8>> {
    let is_solicitation = kind == Icmpv6Type::NeighborSolicitation;
    let group = if is_solicitation { solicited_node(target) } else { ALL_NODES }.octets();
    // RFC 2464, 7.
    let ([.., a, b, c, d], mut frame) = (group, Vec::new());
    let builder = PacketBuilder::ethernet2(mac, [0x33, 0x33, a, b, c, d]);
    let body = [&target.octets()[..], &options.concat()].concat();
    builder.ipv6(source.octets(), group, u8::MAX).icmpv6(kind).write(&mut frame, &body).ok()?;
    Some(frame)
}

/// The group to which solicitations for an address are sent (RFC 4291, 2.7.1).
fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | (address.to_bits() & 0xff_ffff))
}
