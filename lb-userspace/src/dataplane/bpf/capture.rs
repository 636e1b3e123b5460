//! Turns packet capture on in the programs, and reads their samples. It goes by the pins, and is no
//! work for the agent.

use std::{os::fd::AsFd, time::Duration};

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, MapError, MapInfo, PerCpuArray, RingBuf};
use lb_common::maps::capture::{CaptureHeader, Filter, SNAP_LEN};
use nix::poll::{PollFd, PollFlags, poll};

use super::{Pins, sys::Raw};

/// How long the programs go on capturing if their reader does not renew the filter.
const FILTER_LIFETIME: Duration = Duration::from_secs(2);
/// The longest that [`Capture::wait`] takes.
const POLL_MS: u8 = 100;

pub struct Capture {
    pins: Pins,
    filter: Filter,
    filter_map: Array<MapData, Raw<Filter>>,
    id: u32,
    ring: RingBuf<MapData>,
    losses: PerCpuArray<MapData, u64>,
    /// What the counter said at first, less what was lost under earlier agents.
    losses_before: u64,
}

fn open<T: TryFrom<Map, Error = MapError>>(pins: &Pins, name: &str) -> Result<T> {
    let map = MapData::from_pin(pins.of(name)).and_then(Map::from_map_data).and_then(T::try_from);
    map.context("cannot tap the programs; the agent must be ready")
}

impl Capture {
    pub fn open(pins: Pins, filter: Filter) -> Result<Self> {
        let mut capture = Self {
            filter_map: open(&pins, "TAP")?,
            id: MapInfo::from_pin(pins.of("TAP"))?.id(),
            ring: open(&pins, "TAPPED")?,
            losses: open(&pins, "TAP_LOSSES")?,
            losses_before: 0,
            pins,
            filter,
        };
        // A reader that was killed may have left samples behind.
        capture.filter_map.set(0, Raw(Filter::default()), 0)?;
        while capture.ring.next().is_some() {}
        capture.losses_before = capture.lost();
        capture.renew().map(|()| capture)
    }

    fn renew(&mut self) -> Result<()> {
        let until = super::now() + FILTER_LIFETIME;
        Ok(self.filter_map.set(0, Raw(Filter { until, ..self.filter }), 0)?)
    }

    /// Waits until there may be more samples, and keeps the capture on, under the next agent too.
    pub fn wait(&mut self) -> Result<()> {
        if MapInfo::from_pin(self.pins.of("TAP")).is_ok_and(|pinned| pinned.id() != self.id) {
            // A new agent has pinned this map, and may still be pinning the others.
            std::thread::sleep(Duration::from_millis(POLL_MS.into()));
            let lost = self.lost();
            *self = Self::open(self.pins.clone(), self.filter)?;
            self.losses_before = self.losses_before.wrapping_sub(lost);
        }
        self.renew()?;
        let _ = poll(&mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)], POLL_MS);
        Ok(())
    }

    /// The next sample, with the frame before and after the program, each as far as it was kept.
    pub fn take(&mut self) -> Option<(CaptureHeader, [Vec<u8>; 2])> {
        let item = self.ring.next()?;
        let (header, frames) = item.split_at_checked(size_of::<CaptureHeader>())?;
        let (header, frames): (CaptureHeader, _) =
            (bytemuck::pod_read_unaligned(header), frames.split_at_checked(SNAP_LEN)?);
        let cut = |frame: &[u8], len: u32| frame.iter().copied().take(len as usize).collect();
        Some((header, [cut(frames.0, header.lengths[0]), cut(frames.1, header.lengths[1])]))
    }

    /// How many packets found the ring full.
    pub fn lost(&self) -> u64 {
        let total: u64 = self.losses.get(&0, 0).map_or(0, |each| each.iter().sum());
        total.wrapping_sub(self.losses_before)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let _ = self.filter_map.set(0, Raw(Filter::default()), 0);
    }
}
