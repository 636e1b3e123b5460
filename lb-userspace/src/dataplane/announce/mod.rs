//! Sends gratuitous ARP and unsolicited neighbour advertisements for the VIPs that this node owns.
//! The programs answer requests for them.

pub mod frames;

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use lb_common::wire::claim::{Claim, Purpose, Term};
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

use crate::{
    dataplane::bpf::sys::link_address,
    plan::{Announcement, Frames},
};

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

pub fn unix_time() -> Term {
    Term(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32)
}

struct Schedule {
    announcement: Announcement,
    sent: usize,
    due: Instant,
    /// When to ask whether another host has the address too.
    check: Instant,
}

pub struct Announcer {
    socket: Socket,
    refresh: Duration,
    owned: BTreeMap<IpAddr, Schedule>,
    /// Nothing is due before then.
    next: Option<Instant>,
}

impl Announcer {
    pub fn new(refresh: Duration) -> Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)
            .context("cannot open a packet socket")?;
        Ok(Self { socket, refresh, owned: BTreeMap::new(), next: None })
    }

    /// With no `announcement`, the VIP is not this node's.
    pub fn set(&mut self, vip: IpAddr, announcement: Option<Announcement>, now: Instant) {
        match (self.owned.get(&vip).map(|schedule| schedule.announcement), announcement) {
            (old, new) if old == new => {}
            (old, Some(announcement)) => {
                old.is_none().then(|| info!("answering for {vip}"));
                let check = now + FIRST_CHECK;
                self.owned.insert(vip, Schedule { announcement, sent: 0, due: now, check });
                self.next = Some(now);
            }
            (_, None) => {
                info!("no longer answering for {vip}");
                self.owned.remove(&vip);
            }
        }
    }

    /// Sends the `frames`, and all that is due. Whoever misses an answer or an ARP probe asks again.
    pub fn send(&mut self, frames: &Frames, now: Instant) {
        let answered = frames.answers.iter().filter_map(|vip| self.owned.get_key_value(vip));
        for (&vip, Schedule { announcement, .. }) in answered {
            let _ = send(&self.socket, frames::announcements(vip, announcement), announcement);
        }
        for (vip, announcement) in &frames.probes {
            let _ = send(&self.socket, frames::address_probe(*vip, announcement), announcement);
        }
        if frames.repeat_all || !frames.defences.is_empty() {
            self.restart(|vip| frames.repeat_all || frames.defences.contains(vip), now);
        }
        if self.next.is_some_and(|next| next <= now) {
            self.announce(now);
            self.check(now);
            self.next = self.owned.values().map(|schedule| schedule.due.min(schedule.check)).min();
        }
    }

    /// Begins the burst of announcements anew for some VIPs.
    pub fn restart(&mut self, is_meant: impl Fn(&IpAddr) -> bool, now: Instant) {
        let meant = self.owned.iter_mut().filter(|(vip, _)| is_meant(vip));
        meant.for_each(|(_, schedule)| (schedule.sent, schedule.due) = (0, now));
        self.next = Some(now);
    }

    fn check(&mut self, now: Instant) {
        for (&vip, schedule) in self.owned.iter_mut().filter(|(_, it)| it.check <= now) {
            // Signed, it gets no answer from another node's datapath, which would pass for a conflict.
            let node_hash = schedule.announcement.claim.node_hash();
            let claim = Claim::new(Purpose::QUERY, false, Term::default(), node_hash);
            let query = Announcement { claim, ..schedule.announcement };
            let sent = send(&self.socket, frames::address_probe(vip, &query), &query);
            if sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return;
            }
            schedule.check = now + CHECK_INTERVAL;
        }
    }

    fn announce(&mut self, now: Instant) {
        for (&vip, schedule) in self.owned.iter_mut().filter(|(_, schedule)| schedule.due <= now) {
            let frames = frames::announcements(vip, &schedule.announcement);
            match send(&self.socket, frames, &schedule.announcement) {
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
    socket: &Socket,
    frames: impl IntoIterator<Item = Vec<u8>>,
    by: &Announcement,
) -> io::Result<()> {
    let device = link_address(by.device);
    frames.into_iter().try_for_each(|frame| socket.send_to(&frame, &device).map(drop))
}
