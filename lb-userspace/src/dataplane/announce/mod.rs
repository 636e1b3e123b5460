//! Tells the network which VIPs this node has taken. The datapath answers questions about them.

pub mod frames;

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use lb_common::{
    net::{IfIndex, Mac},
    wire::claim::{Claim, Purpose, SigningKey, Term},
};
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

use crate::dataplane::bpf::sys::link_address;

/// The pauses after the first announcements. Linux ignores a change of address within a second of
/// the last (`locktime`), so they are longer than that.
const BURST: [Duration; 4] = [
    Duration::from_millis(1100),
    Duration::from_millis(1100),
    Duration::from_secs(2),
    Duration::from_secs(4),
];

/// A host that has a VIP too ignores announcements, and shows itself only when asked (RFC 5227, 2.1).
const FIRST_CHECK: Duration = Duration::from_millis(500);
const CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// Where this node speaks of a VIP, and what it bids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub device: IfIndex,
    pub mac: Mac,
    pub bid: Claim,
    pub signing_key: SigningKey,
}

/// The term that the calendar gives.
pub fn today() -> Term {
    Term(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32)
}

struct Schedule {
    claim: Announcement,
    sent: usize,
    due: Instant,
    /// When to ask whether another host has the address too.
    check: Instant,
}

pub struct Announcer {
    wire: Socket,
    refresh: Duration,
    owned: BTreeMap<IpAddr, Schedule>,
}

impl Announcer {
    pub fn new(refresh: Duration) -> Result<Self> {
        let wire = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)
            .context("cannot open a packet socket")?;
        Ok(Self { wire, refresh, owned: BTreeMap::new() })
    }

    pub fn set(&mut self, claims: &BTreeMap<IpAddr, Announcement>, now: Instant) {
        for (vip, _) in self.owned.extract_if(.., |vip, _| !claims.contains_key(vip)) {
            info!("no longer answering for {vip}");
        }
        for (&vip, &claim) in claims {
            let old = self.owned.get(&vip).map(|schedule| schedule.claim);
            if old.is_none() {
                info!("answering for {vip}");
            }
            if old != Some(claim) {
                let check = now + FIRST_CHECK;
                self.owned.insert(vip, Schedule { claim, sent: 0, due: now, check });
            }
        }
        self.tick(now);
    }

    /// Announces everything anew. Another node may have claimed it while the two were apart.
    pub fn repeat(&mut self, now: Instant) {
        self.owned.values_mut().for_each(|schedule| (schedule.sent, schedule.due) = (0, now));
    }

    /// Announces one VIP anew, since someone else has drawn its traffic.
    pub fn defend(&mut self, vip: IpAddr, now: Instant) {
        if let Some(schedule) = self.owned.get_mut(&vip) {
            (schedule.sent, schedule.due) = (0, now);
        }
        self.tick(now);
    }

    /// Answers another node, out of turn. It asks again if that is lost.
    pub fn answer(&self, vip: IpAddr) {
        if let Some(Schedule { claim, .. }) = self.owned.get(&vip) {
            let _ = send(&self.wire, frames::announcements(vip, claim), claim);
        }
    }

    pub fn query(&self, vip: IpAddr, notice: &Announcement) {
        let _ = send(&self.wire, frames::query(vip, notice), notice);
    }

    pub fn tick(&mut self, now: Instant) {
        self.announce(now);
        for (&vip, schedule) in self.owned.iter_mut().filter(|(_, it)| it.check <= now) {
            // Signed, it gets no answer from another node's datapath, which would pass for a stranger.
            let claim = schedule.claim;
            let bid = Claim::new(Purpose::QUERY, false, Term::default(), claim.bid.node_hash());
            let sent = send(&self.wire, frames::query(vip, &Announcement { bid, ..claim }), &claim);
            if sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return;
            }
            schedule.check = now + CHECK_INTERVAL;
        }
    }

    fn announce(&mut self, now: Instant) {
        for (&vip, schedule) in self.owned.iter_mut().filter(|(_, schedule)| schedule.due <= now) {
            match send(&self.wire, frames::announcements(vip, &schedule.claim), &schedule.claim) {
                // With many VIPs the socket fills up; the rest go at the next tick.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => warn!("cannot announce {vip}: {error}"),
                Ok(()) => {}
            }
            schedule.due =
                now + BURST.get(schedule.sent).copied().unwrap_or(self.refresh).min(self.refresh);
            schedule.sent = schedule.sent.saturating_add(1);
        }
    }
}

fn send(
    wire: &Socket,
    frames: impl IntoIterator<Item = Vec<u8>>,
    by: &Announcement,
) -> io::Result<()> {
    frames
        .into_iter()
        .try_for_each(|frame| wire.send_to(&frame, &link_address(by.device)).map(drop))
}
