//! Asks by ARP or NDP who has an address, as a router would, and takes every answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Result, ensure};
use etherparse::{EtherType, Icmpv6Type, LaxNetSlice, LaxSlicedPacket, TransportSlice};
use lb_common::net::Mac;
use nix::libc::BPF_H;

use super::{
    Diagnostics,
    packet_socket::{FrameFilter, PacketSocket},
    source_address,
};
use crate::{
    api::{MAX_VIPS, Responders},
    dataplane::announce::frames::solicitation,
    model::Device,
};

/// Only a wait shows that no second host answers.
const WAIT: Duration = Duration::from_millis(150);
const ATTEMPTS: usize = 2;
const ARP_REPLIES: FrameFilter =
    FrameFilter { ether_type: EtherType::ARP.0, offset: 20, width: BPF_H, value: 2 };
const ADVERTISEMENTS: FrameFilter =
    FrameFilter { ether_type: EtherType::IPV6.0, offset: 54, width: BPF_H, value: 136 << 8 };

impl Diagnostics {
    pub fn arping(&self, vips: &[IpAddr]) -> Result<Vec<Responders>> {
        ensure!(vips.len() <= MAX_VIPS, "that is more than {MAX_VIPS} addresses");
        let targets = vips.iter().filter_map(|&vip| {
            let device = self.links.facing(&self.host, vip)?;
            Some((vip, device)).filter(|_| device.is_connected_to(vip) || device.is_bare())
        });
        let found = responders(&Vec::from_iter(targets))?;
        let format = |macs: &BTreeSet<[u8; 6]>| {
            macs.iter().map(|&mac| format!("{:?}", Mac::new(mac))).collect()
        };
        Ok(vips.iter().map(|vip| found.get(vip).map(format)).collect())
    }
}

/// It has an entry for each address that could be asked for.
pub(super) fn responders(
    targets: &[(IpAddr, &Device)],
) -> Result<BTreeMap<IpAddr, BTreeSet<[u8; 6]>>> {
    let frame = |&(address, device): &(IpAddr, &Device)| {
        let own = source_address(device, address)?;
        Some((address, solicitation(address, device.mac?.octets(), own)?, device.index))
    };
    let frames = Vec::from_iter(targets.iter().filter_map(frame));
    let mut found = BTreeMap::from_iter(frames.iter().map(|(it, ..)| (*it, BTreeSet::new())));
    let socket = PacketSocket::open(&[ARP_REPLIES, ADVERTISEMENTS])?;
    for _ in (0..ATTEMPTS).filter(|_| !frames.is_empty()) {
        frames.iter().for_each(|(_, frame, device)| socket.send(frame, *device));
        socket.receive(WAIT, |frame| {
            if let Some((address, mac)) = parse_reply(frame) {
                found.entry(address).and_modify(|macs| _ = macs.insert(mac));
            }
            false
        });
    }
    Ok(found)
}

/// The address that a frame claims, and its sender.
fn parse_reply(frame: &[u8]) -> Option<(IpAddr, [u8; 6])> {
    let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
    let (address, mac) = match (packet.net.as_ref()?, &packet.transport) {
        (LaxNetSlice::Arp(arp), _) => {
            (<[u8; 4]>::try_from(arp.sender_protocol_addr()).ok()?.into(), arp.sender_hw_addr())
        }
        (_, Some(TransportSlice::Icmpv6(icmp))) => {
            let is_advertisement = matches!(icmp.icmp_type(), Icmpv6Type::NeighborAdvertisement(_));
            let target = icmp.payload().first_chunk::<16>().filter(|_| is_advertisement)?;
            (Ipv6Addr::from(*target).into(), frame.get(6..)?)
        }
        _ => return None,
    };
    Some((address, *mac.first_chunk()?))
}
