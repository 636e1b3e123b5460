//! How a table lies in the kernel's array.
//!
//! A table has few distinct values, such as backends, and each has a *slot*. A bucket holds only a
//! slot's number, in half a byte where that will do. A slot holds the whole value, so that a packet
//! waits for two loads, and not for a third. Buckets and slots lie apart, so that frontends whose
//! backends differ only in their ports can share the buckets.

use bytemuck::{Pod, Zeroable};

const LINE_WORDS: u32 = 16;
const LINE_BITS: u32 = LINE_WORDS * u32::BITS;
/// The unit in which tables are allocated and written.
pub type Line = [u32; LINE_WORDS as usize];

/// How many slots share a line.
const fn per_line<T>() -> usize {
    const { assert!(size_of::<Line>().is_multiple_of(size_of::<T>())) };
    const { assert!(align_of::<T>() <= align_of::<Line>()) };
    size_of::<Line>() / size_of::<T>()
}

/// The bits that a bucket needs, to tell so many values apart.
fn width(values: usize) -> usize {
    [4, 8].into_iter().find(|width| values <= 1 << width).unwrap_or(16)
}

/// How many lines the slots take.
pub fn slot_lines<T>(values: usize) -> usize {
    values.div_ceil(per_line::<T>())
}

/// How many lines the buckets take.
pub fn bucket_lines(values: usize, buckets: usize) -> usize {
    (buckets * width(values)).div_ceil(LINE_BITS as usize)
}

pub fn pack_slots<T: Pod>(values: &[T]) -> impl ExactSizeIterator<Item = Line> {
    values.chunks(per_line::<T>()).map(|values| {
        let mut line = Line::default();
        bytemuck::cast_slice_mut(&mut line)[..values.len()].copy_from_slice(values);
        line
    })
}

/// `buckets` are indexes into the slots of so many `values`.
pub fn pack_buckets(values: usize, buckets: &[u16]) -> impl ExactSizeIterator<Item = Line> {
    let width = width(values);
    buckets.chunks(LINE_BITS as usize / width).map(move |buckets| {
        let mut line = Line::default();
        for (word, numbers) in line.iter_mut().zip(buckets.chunks(u32::BITS as usize / width)) {
            *word = numbers.iter().rfold(0, |word, &number| word << width | u32::from(number));
        }
        line
    })
}

/// The bits beside the number of a line, in a word that holds both.
const LOW_BITS: u32 = 5;

/// The default is the empty table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Table {
    /// The line at which the buckets begin, and in the lowest bits how many bits each has.
    start: u32,
    /// The line at which the slots begin.
    slots: u32,
    pub buckets: u32,
}

impl Table {
    /// Each part is given by its first line, and by how many items it has.
    pub fn new((slots, values): (u32, usize), (start, buckets): (u32, usize)) -> Self {
        Self { start: start << LOW_BITS | width(values) as u32, slots, buckets: buckets as u32 }
    }

    /// The same buckets, with as many other slots.
    pub fn with_slots(self, slots: u32) -> Self {
        Self { slots, ..self }
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.buckets == 0
    }

    /// The value of a bucket, given a way to read the array's lines.
    #[inline(always)]
    pub fn get<'a, T: Pod>(
        self,
        bucket: u32,
        line: impl Fn(u32) -> Option<&'a Line>,
    ) -> Option<&'a T> {
        if self.is_empty() {
            return None;
        }
        let (start, width) = (self.start >> LOW_BITS, self.start % (1 << LOW_BITS));
        let bit = bucket.wrapping_mul(width);
        let words = line(start.wrapping_add(bit / LINE_BITS))?;
        let word = words.get((bit % LINE_BITS / u32::BITS) as usize)?;
        let number = (word >> (bit % u32::BITS)) & !(u32::MAX << width);
        let values = line(self.slots.wrapping_add(number / per_line::<T>() as u32))?;
        bytemuck::try_cast_slice(values).ok()?.get(number as usize % per_line::<T>())
    }
}

/// A [`Table`] whose size is a power of two, in eight bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CompactTable {
    start: u32,
    /// With the size's logarithm in the lowest bits.
    slots: u32,
}

impl CompactTable {
    pub fn of(Table { start, slots, buckets }: Table) -> Option<Self> {
        buckets
            .is_power_of_two()
            .then(|| Self { start, slots: slots << LOW_BITS | buckets.ilog2() })
    }

    #[inline(always)]
    pub fn expand(self) -> Table {
        let buckets = 1 << (self.slots % (1 << LOW_BITS));
        Table { start: self.start, slots: self.slots >> LOW_BITS, buckets }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::fmt::Debug;
    use std::vec::Vec;

    use super::*;

    /// Returns how many lines the table takes.
    fn reads_back<T: Pod + PartialEq + Debug>(
        values: u32,
        buckets: u32,
        of: fn(u32) -> T,
    ) -> usize {
        let slots = Vec::from_iter((0..values).map(|number| of(u32::MAX - 7 * number)));
        let numbers = Vec::from_iter((0..buckets).map(|bucket| (bucket * 11 % values) as u16));
        let mut array = std::vec![Line::default(); 5];
        array.extend(pack_slots(&slots));
        let table = Table::new((5, slots.len()), (array.len() as u32, numbers.len()));
        array.extend(pack_buckets(slots.len(), &numbers));
        let compact = CompactTable::of(table).map(CompactTable::expand);
        assert_eq!(compact, buckets.is_power_of_two().then_some(table));
        for (bucket, &number) in (0..).zip(&numbers) {
            let found = table.get(bucket, |index| array.get(index as usize));
            assert_eq!(found, Some(&slots[usize::from(number)]));
        }
        let lines = slot_lines::<T>(slots.len()) + bucket_lines(slots.len(), numbers.len());
        assert_eq!(array.len(), 5 + lines);
        lines
    }

    #[test]
    fn every_bucket_reads_back_whatever_the_width_and_the_value() {
        for (values, buckets, lines) in [
            (1, 3, [2, 2]),
            (16, 2048, [17, 24]),
            (17, 999, [18, 25]),
            (256, 999, [32, 144]),
            (257, 999, [49, 161]),
        ] {
            let short = reads_back(values, buckets, |word| word);
            assert_eq!([short, reads_back(values, buckets, |word| [word; 8])], lines);
        }
        assert_eq!(Table::default().get::<u32>(0, |_| Some(&[0; 16])), None);
    }
}
