//! The frames that announce an address.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder, icmpv6::NeighborAdvertisementHeader,
};
use lb_common::net::Mac;

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
/// The option's type, and its length in units of eight bytes.
const TARGET_LINK_LAYER_ADDRESS: [u8; 2] = [2, 1];

pub fn announcements(vip: IpAddr, mac: Mac) -> Vec<Vec<u8>> {
    let mac = mac.octets();
    match vip {
        // RFC 5227 asks for a request, but some routers heed only a reply.
        IpAddr::V4(vip) => [(ArpOperation::REQUEST, [0; 6]), (ArpOperation::REPLY, mac)]
            .into_iter()
            .filter_map(|(operation, target_mac)| {
                let vip = vip.octets();
                let arp = ArpEthIpv4Packet {
                    operation,
                    sender_mac: mac,
                    sender_ipv4: vip,
                    target_mac,
                    target_ipv4: vip,
                };
                let mut frame = Vec::new();
                PacketBuilder::ethernet2(mac, BROADCAST)
                    .arp(arp.into())
                    .write(&mut frame)
                    .ok()
                    .map(|()| frame)
            })
            .collect(),
        // RFC 4861, 7.2.6.
        IpAddr::V6(vip) => {
            let flags =
                NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
            let body = [&vip.octets()[..], &TARGET_LINK_LAYER_ADDRESS, &mac].concat();
            let builder = PacketBuilder::ethernet2(mac, ALL_NODES_MAC)
                .ipv6(vip.octets(), ALL_NODES.octets(), u8::MAX)
                .icmpv6(Icmpv6Type::NeighborAdvertisement(flags));
            let mut frame = Vec::new();
            builder.write(&mut frame, &body).ok().map(|()| frame).into_iter().collect()
        }
    }
}

/// The group to which solicitations for an address are sent (RFC 4291, 2.7.1).
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | (address.to_bits() & 0xff_ffff))
}
