//! The slow path: frames that do not fit the tunnel, and fragments that have come out of order.
//!
//! The programs punt such a frame to the agent, which fragments it or holds it for a while. It then
//! injects the frame at the hook that it came from, which decides everything else.

#[cfg(test)]
mod fuzz;
mod split;

use std::{
    collections::VecDeque,
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::{Ebpf, maps::RingBuf};
use lb_common::{
    maps::fragment::{Datagram, LIFETIME, PuntAction, PuntHeader},
    net::mark,
    pinned::{counters::Reason, flow::Tuple},
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use super::{
    counters::Counters,
    load,
    sys::{Hash, Raw, link_address},
};
use crate::shutdown;

/// How many datagrams may wait at once, and how many fragments of each. The oldest gives way.
const MAX_WAITING: usize = 256;
const MAX_FRAGMENTS: usize = 128;
const MAX_BYTES: usize = 4 << 20;
/// How often held frames are looked at, in milliseconds.
const POLL_MS: u8 = 1;
/// How many frames are read between two looks.
const BATCH: usize = 256;

/// The frames of one datagram that wait for the same thing.
struct Waiting {
    key: Tuple,
    action: PuntAction,
    until: Instant,
    frames: Vec<(PuntHeader, Vec<u8>)>,
}

impl Waiting {
    fn bytes(&self) -> usize {
        self.frames.iter().map(|(_, frame)| frame.len()).sum()
    }
}

struct SlowPath {
    datagrams: Hash<Tuple, Datagram>,
    counters: Counters,
    /// For frames that were coming in, and for those that were going out.
    sockets: [Socket; 2],
    /// Oldest first.
    waiting: VecDeque<Waiting>,
    bytes: usize,
}

/// Works on a thread of its own, so that a flood holds nothing else up.
pub fn serve(ebpf: &Ebpf) -> Result<()> {
    let socket = |mark| {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        socket.set_mark(mark).map(|()| socket).context("cannot open a packet socket")
    };
    let mut ring: RingBuf<_> = load::map(ebpf, "PARCELS")?;
    let mut slow_path = SlowPath {
        datagrams: load::map(ebpf, "DATAGRAMS")?,
        counters: Counters::open(ebpf)?,
        sockets: [socket(mark::INJECT_INGRESS)?, socket(mark::SEEN_BEFORE)?],
        waiting: VecDeque::new(),
        bytes: 0,
    };
    thread::spawn(move || {
        let _critical = shutdown::critical("the handler of fragments");
        loop {
            let timeout =
                if slow_path.waiting.is_empty() { PollTimeout::NONE } else { POLL_MS.into() };
            let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], timeout);
            for _ in 0..BATCH {
                let Some(item) = ring.next() else { break };
                slow_path.take(&item);
            }
            slow_path.release(Instant::now());
        }
    });
    Ok(())
}

impl SlowPath {
    fn take(&mut self, item: &[u8]) {
        let Some((header, frame)) = item.split_at_checked(size_of::<PuntHeader>()) else { return };
        let header: PuntHeader = bytemuck::pod_read_unaligned(header);
        let frame = frame.get(..header.len as usize).unwrap_or_default();
        if header.action != PuntAction::SPLIT {
            return self.hold(header, frame);
        }
        let Some(fragments) = split::split(frame, header.mtu as usize) else {
            return self.counters.add_drops(Reason::Fragment, 1);
        };
        fragments.iter().for_each(|fragment| self.reinject(&header, fragment));
    }

    fn hold(&mut self, header: PuntHeader, frame: &[u8]) {
        let PuntHeader { key, action, .. } = header;
        let held = (header, frame.to_vec());
        match self.waiting.iter_mut().rfind(|it| (it.key, it.action) == (key, action)) {
            Some(waiting) if waiting.frames.len() >= MAX_FRAGMENTS => {
                return self.give_up(&[held], Reason::FragmentMemory);
            }
            Some(waiting) => waiting.frames.push(held),
            None => {
                let until = Instant::now() + Duration::from_millis(LIFETIME.0.into());
                self.waiting.push_back(Waiting { key, action, until, frames: vec![held] });
            }
        }
        self.bytes += frame.len();
        while (self.waiting.len() > MAX_WAITING || self.bytes > MAX_BYTES)
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.bytes -= oldest.bytes();
            self.give_up(&oldest.frames, Reason::FragmentMemory);
        }
    }

    fn release(&mut self, now: Instant) {
        for waiting in std::mem::take(&mut self.waiting) {
            let is_ready = self.datagrams.get(&Raw(waiting.key), 0).is_ok_and(|Raw(datagram)| {
                datagram.is_fresh(super::now())
                    && (waiting.action != PuntAction::AWAIT_LAST || datagram.len != 0)
            });
            if is_ready {
                waiting.frames.iter().for_each(|(header, frame)| self.reinject(header, frame));
            } else if waiting.until <= now {
                self.give_up(&waiting.frames, Reason::Fragment);
            } else {
                self.waiting.push_back(waiting);
                continue;
            }
            self.bytes -= waiting.bytes();
        }
    }

    fn give_up(&mut self, frames: &[(PuntHeader, Vec<u8>)], reason: Reason) {
        let (others, ours): (Vec<_>, Vec<_>) =
            frames.iter().partition(|(header, _)| header.action == PuntAction::DELAY);
        others.into_iter().for_each(|(header, frame)| self.reinject(header, frame));
        self.counters.add_drops(reason, ours.len() as u64);
    }

    fn reinject(&mut self, header: &PuntHeader, frame: &[u8]) {
        let socket = &self.sockets[usize::from(header.is_egress.is_set())];
        let sent = socket.send_to(frame, &link_address(header.device));
        // `ENOBUFS` tells of a frame that a hook has dropped, and counted.
        if sent.is_err_and(|error| error.raw_os_error() != Some(nix::libc::ENOBUFS)) {
            self.counters.add_drops(Reason::FragmentMemory, 1);
        }
    }
}
