//! Tells the network which VIPs this node has taken. The datapath answers questions about them.

mod frames;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv6Addr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::net::{IfIndex, Mac};
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

use crate::datapath::sys::link_address;

/// The pauses after the first announcements. Linux ignores a change of address within a second of
/// the last (`locktime`), so they are longer than that.
const BURST: [Duration; 4] = [
    Duration::from_millis(1100),
    Duration::from_millis(1100),
    Duration::from_secs(2),
    Duration::from_secs(4),
];
/// Within the time in which a switch forgets an idle address.
const REFRESH: Duration = Duration::from_secs(60);
/// A socket can join only some hundreds of groups.
const GROUP_SOCKETS: u8 = 64;

/// Where a VIP is announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub device: IfIndex,
    pub mac: Mac,
}

struct Schedule {
    claim: Claim,
    sent: usize,
    due: Instant,
}

pub struct Announcer {
    wire: Socket,
    owned: BTreeMap<IpAddr, Schedule>,
    groups: BTreeSet<(Ipv6Addr, IfIndex)>,
    members: BTreeMap<u8, Socket>,
}

impl Announcer {
    pub fn new() -> Result<Self> {
        let wire = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)
            .context("cannot open a packet socket")?;
        Ok(Self { wire, owned: BTreeMap::new(), groups: BTreeSet::new(), members: BTreeMap::new() })
    }

    pub fn set(&mut self, claims: &BTreeMap<IpAddr, Claim>, now: Instant) {
        self.owned.retain(|vip, schedule| {
            if !claims.contains_key(vip) {
                info!("no longer answering for {vip}");
            }
            claims.get(vip) == Some(&schedule.claim)
        });
        for (&vip, &claim) in claims {
            self.owned.entry(vip).or_insert_with(|| {
                info!("answering for {vip}");
                Schedule { claim, sent: 0, due: now }
            });
        }
        self.join_groups(claims);
        self.tick(now);
    }

    /// Announces everything anew. Another node may have claimed it while the two were apart.
    pub fn repeat(&mut self, now: Instant) {
        self.owned.values_mut().for_each(|schedule| (schedule.sent, schedule.due) = (0, now));
    }

    pub fn tick(&mut self, now: Instant) {
        for (&vip, schedule) in self.owned.iter_mut().filter(|(_, schedule)| schedule.due <= now) {
            let Claim { device, mac } = schedule.claim;
            let send = |frame: Vec<u8>| self.wire.send_to(&frame, &link_address(device)).map(drop);
            match frames::announcements(vip, mac).into_iter().try_for_each(send) {
                // With many VIPs the socket fills up; the rest go at the next tick.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => warn!("cannot announce {vip}: {error}"),
                Ok(()) => {}
            }
            schedule.due = now + BURST.get(schedule.sent).copied().unwrap_or(REFRESH);
            schedule.sent = schedule.sent.saturating_add(1);
        }
    }

    /// Without the membership, a snooping switch and the device itself drop solicitations.
    fn join_groups(&mut self, claims: &BTreeMap<IpAddr, Claim>) {
        let group = |(vip, claim): (&IpAddr, &Claim)| match vip {
            IpAddr::V6(vip) => Some((frames::solicited_node(*vip), claim.device)),
            IpAddr::V4(_) => None,
        };
        let wanted: BTreeSet<_> = claims.iter().filter_map(group).collect();
        let old = std::mem::replace(&mut self.groups, wanted.clone());
        for (group, device) in old.difference(&wanted) {
            let _ =
                self.member(group).and_then(|socket| socket.leave_multicast_v6(group, device.0));
        }
        for (group, device) in wanted.difference(&old) {
            if let Err(error) =
                self.member(group).and_then(|socket| socket.join_multicast_v6(group, device.0))
            {
                warn!("cannot join {group}, so neighbours may not find an IPv6 VIP: {error}");
            }
        }
    }

    fn member(&mut self, group: &Ipv6Addr) -> io::Result<&Socket> {
        use std::collections::btree_map::Entry;

        Ok(match self.members.entry(group.octets()[15] % GROUP_SOCKETS) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Socket::new(Domain::IPV6, Type::DGRAM, None)?),
        })
    }
}
