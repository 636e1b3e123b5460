//! Has the programs hand up their packets. It goes by their pins, and is no work for the agent.

use std::{os::fd::AsFd, time::Duration};

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, MapError, MapInfo, PerCpuArray, RingBuf};
use lb_common::maps::capture::{CaptureHeader, Filter, SNAP_LEN};
use nix::poll::{PollFd, PollFlags, poll};

use super::{Pins, sys::Raw};

/// How long the programs go on without a word from their reader.
const LEASE: Duration = Duration::from_secs(2);
/// The longest that [`Capture::wait`] takes.
const PACE_MS: u8 = 100;

pub struct Capture {
    pins: Pins,
    filter: Filter,
    switch: Array<MapData, Raw<Filter>>,
    id: u32,
    ring: RingBuf<MapData>,
    losses: PerCpuArray<MapData, u64>,
    /// What the counter said at first, less what was lost under earlier agents.
    not_ours: u64,
}

fn open<T: TryFrom<Map, Error = MapError>>(pins: &Pins, name: &str) -> Result<T> {
    let map = MapData::from_pin(pins.of(name)).and_then(Map::from_map_data).and_then(T::try_from);
    map.context("cannot tap the programs; the agent must be ready")
}

impl Capture {
    pub fn open(pins: Pins, filter: Filter) -> Result<Self> {
        let mut tap = Self {
            switch: open(&pins, "TAP")?,
            id: MapInfo::from_pin(pins.of("TAP"))?.id(),
            ring: open(&pins, "TAPPED")?,
            losses: open(&pins, "TAP_LOSSES")?,
            not_ours: 0,
            pins,
            filter,
        };
        // A reader that was killed may have left some.
        tap.switch.set(0, Raw(Filter::default()), 0)?;
        while tap.ring.next().is_some() {}
        tap.not_ours = tap.lost();
        tap.renew().map(|()| tap)
    }

    fn renew(&mut self) -> Result<()> {
        Ok(self.switch.set(0, Raw(Filter { until: super::now() + LEASE, ..self.filter }), 0)?)
    }

    /// Until there may be more, and keeps the tap on. It passes to the next agent's programs.
    pub fn wait(&mut self) -> Result<()> {
        if MapInfo::from_pin(self.pins.of("TAP")).is_ok_and(|pinned| pinned.id() != self.id) {
            // It is still pinning the others.
            std::thread::sleep(Duration::from_millis(PACE_MS.into()));
            let lost = self.lost();
            *self = Self::open(self.pins.clone(), self.filter)?;
            self.not_ours = self.not_ours.wrapping_sub(lost);
        }
        self.renew()?;
        let _ = poll(&mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)], PACE_MS);
        Ok(())
    }

    /// With the frame as it came and as it left, each as far as it was kept.
    pub fn take(&mut self) -> Option<(CaptureHeader, [Vec<u8>; 2])> {
        let item = self.ring.next()?;
        let (shot, frames) = item.split_at_checked(size_of::<CaptureHeader>())?;
        let (shot, frames): (CaptureHeader, _) =
            (bytemuck::pod_read_unaligned(shot), frames.split_at_checked(SNAP_LEN)?);
        let cut = |frame: &[u8], len: u32| frame.iter().copied().take(len as usize).collect();
        Some((shot, [cut(frames.0, shot.lengths[0]), cut(frames.1, shot.lengths[1])]))
    }

    /// How many packets found the ring full.
    pub fn lost(&self) -> u64 {
        let total: u64 = self.losses.get(&0, 0).map_or(0, |each| each.iter().sum());
        total.wrapping_sub(self.not_ours)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let _ = self.switch.set(0, Raw(Filter::default()), 0);
    }
}
