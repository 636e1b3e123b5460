//! Hands out ranges of a kernel array, and tells when that should grow.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::mpsc,
    time::{Duration, Instant},
};

/// A packet that is on its way through a program may still read a range that was just given up.
pub const QUARANTINE: Duration = Duration::from_millis(100);

/// A range that returns to its [`RangeAllocator`] when dropped, so that a failed update leaks nothing.
#[derive(Debug)]
pub struct AllocatedRange {
    range: Range<u32>,
    /// Something may have been written there before.
    pub used_before: bool,
    returns: mpsc::Sender<Range<u32>>,
}

impl AllocatedRange {
    pub fn start(&self) -> u32 {
        self.range.start
    }
}

impl Drop for AllocatedRange {
    fn drop(&mut self) {
        let _ = self.returns.send(self.range.clone());
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it waits for the kernel's maps to grow")]
pub struct Full;

pub struct RangeAllocator {
    end: u32,
    /// How many are handed out, or have been returned since the last [`Self::reclaim`].
    taken: u32,
    /// The most that has been asked for, on top of what was taken then.
    demand: u64,
    /// From start to end. No two touch.
    free: BTreeMap<u32, u32>,
    /// The same, as length and start, so that no search walks through holes that are too small.
    by_len: BTreeSet<(u32, u32)>,
    untouched_from: u32,
    resting: VecDeque<(Instant, Range<u32>)>,
    returns: (mpsc::Sender<Range<u32>>, mpsc::Receiver<Range<u32>>),
}

impl RangeAllocator {
    pub fn new(range: Range<u32>) -> Self {
        let mut allocator = Self {
            end: range.start,
            taken: 0,
            demand: 0,
            free: BTreeMap::new(),
            by_len: BTreeSet::new(),
            untouched_from: range.start,
            resting: VecDeque::new(),
            returns: mpsc::channel(),
        };
        allocator.grow_to(range.end);
        allocator
    }

    pub fn take(&mut self, len: u32) -> Result<AllocatedRange, Full> {
        let Some(&(room, start)) = self.by_len.range((len, 0)..).next() else {
            self.demand = self.demand.max(u64::from(self.end) + u64::from(len));
            return Err(Full);
        };
        self.forget(start);
        let range = start..start + len;
        self.insert(range.end..start + room);
        self.taken += len;
        let used_before = start < self.untouched_from;
        self.untouched_from = self.untouched_from.max(range.end);
        Ok(AllocatedRange { range, used_before, returns: self.returns.0.clone() })
    }

    pub fn len(&self) -> u32 {
        self.end
    }

    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// Whether a newcomer may take so many. The last quarter is for changes to what is there.
    pub fn has_room_for(&mut self, count: usize) -> bool {
        let demand = u64::from(self.taken) + count as u64;
        let fits = 4 * demand <= 3 * u64::from(self.end);
        if !fits {
            self.demand = self.demand.max(demand);
        }
        fits
    }

    /// How long the array should be. It grows before it is full, since that takes a second.
    pub fn wanted_len(&self) -> u32 {
        let (demand, len) = (self.demand.max(self.taken.into()), u64::from(self.end));
        let wanted = if 3 * demand > 2 * len { 2 * demand.max(len) } else { len };
        wanted.try_into().unwrap_or(u32::MAX)
    }

    pub fn grow_to(&mut self, end: u32) {
        let old = std::mem::replace(&mut self.end, end);
        if end > old {
            self.demand = 0;
            self.release(old..end);
        }
    }

    /// Makes free what has rested long enough, and returns whether there was any.
    pub fn reclaim(&mut self, now: Instant) -> bool {
        for range in self.returns.1.try_iter() {
            self.taken -= range.end - range.start;
            self.resting.push_back((now + QUARANTINE, range));
        }
        let before = self.resting.len();
        while let Some((_, range)) = self.resting.pop_front_if(|(until, _)| *until <= now) {
            self.release(range);
        }
        self.resting.len() < before
    }

    fn release(&mut self, Range { mut start, end }: Range<u32>) {
        let earlier = self.free.range(..start).next_back().filter(|&(_, &until)| until == start);
        if let Some((&earlier, _)) = earlier {
            self.forget(earlier);
            start = earlier;
        }
        let end = self.forget(end).unwrap_or(end);
        self.insert(start..end);
    }

    fn insert(&mut self, Range { start, end }: Range<u32>) {
        if start < end {
            self.free.insert(start, end);
            self.by_len.insert((end - start, start));
        }
    }

    /// Returns the end of the free range at `start`, if there was one.
    fn forget(&mut self, start: u32) -> Option<u32> {
        let end = self.free.remove(&start)?;
        self.by_len.remove(&(end - start, start));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returned_ranges_rest_and_then_join_up() {
        let (mut allocator, now) = (RangeAllocator::new(0..6), Instant::now());
        let [a, b, c] = [1, 2, 3].map(|len| allocator.take(len).unwrap());
        assert_eq!([&a, &b, &c].map(AllocatedRange::start), [0, 1, 3]);
        assert!(!c.used_before);
        assert_eq!(allocator.taken(), 6);
        drop((a, c, b));

        assert!(!allocator.reclaim(now));
        assert!(allocator.take(1).is_err());
        assert!(allocator.reclaim(now + QUARANTINE));
        assert_eq!(allocator.taken(), 0);
        assert!(allocator.take(6).unwrap().used_before);
    }

    #[test]
    fn it_asks_to_grow_before_it_is_full_and_keeps_the_rest_for_what_is_there() {
        let mut allocator = RangeAllocator::new(0..12);
        let _first = allocator.take(8).unwrap();
        assert_eq!(allocator.wanted_len(), 12);
        assert!(allocator.has_room_for(1));
        let _second = allocator.take(1).unwrap();
        assert_eq!(allocator.wanted_len(), 24);

        assert!(!allocator.has_room_for(41));
        assert_eq!(allocator.wanted_len(), 100);
        allocator.grow_to(100);
        assert!(allocator.has_room_for(41));
        assert_eq!((allocator.take(91).unwrap().start(), allocator.wanted_len()), (9, 200));
    }
}
