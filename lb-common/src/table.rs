//! How a table lies in the kernel's array.
//!
//! A table has few distinct values, so each bucket holds only the number of one, in half a byte where
//! that will do. The values themselves are its legend, which lies before the buckets, backwards. They
//! are whole there, so that a packet waits for two loads close together, and not for a third elsewhere.

use bytemuck::{Pod, Zeroable};

const LINE_WORDS: u32 = 16;
const LINE_BITS: u32 = LINE_WORDS * u32::BITS;
/// The unit in which tables are allocated and written.
pub type Line = [u32; LINE_WORDS as usize];

/// How many values of a legend share a line.
const fn per_line<T>() -> usize {
    const { assert!(size_of::<Line>().is_multiple_of(size_of::<T>())) };
    const { assert!(align_of::<T>() <= align_of::<Line>()) };
    size_of::<Line>() / size_of::<T>()
}

/// The bits that a bucket needs, to tell so many values apart.
fn width(values: usize) -> usize {
    [4, 8].into_iter().find(|width| values <= 1 << width).unwrap_or(16)
}

/// Rounded up, so that a table mostly fits the gap which its predecessor leaves.
fn legend_lines<T>(values: usize) -> usize {
    values.max(16).next_power_of_two().div_ceil(per_line::<T>())
}

/// How many lines a table takes.
pub fn lines<T>(values: usize, buckets: usize) -> usize {
    legend_lines::<T>(values) + (buckets * width(values)).div_ceil(LINE_BITS as usize)
}

/// The default is the empty table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Table {
    /// The line at which the buckets begin, and in the lowest bits how many bits each has.
    start: u32,
    pub buckets: u32,
}

impl Table {
    const WIDTH_BITS: u32 = 5;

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
        let (start, width) = (self.start >> Self::WIDTH_BITS, self.start % (1 << Self::WIDTH_BITS));
        let bit = bucket.wrapping_mul(width);
        let words = line(start.wrapping_add(bit / LINE_BITS))?;
        let word = words.get((bit % LINE_BITS / u32::BITS) as usize)?;
        let number = (word >> (bit % u32::BITS)) & !(u32::MAX << width);
        let values = line(start.wrapping_sub(1 + number / per_line::<T>() as u32))?;
        bytemuck::try_cast_slice(values).ok()?.get(number as usize % per_line::<T>())
    }
}

/// A table that has yet to be given a place.
#[derive(Clone, Copy)]
pub struct Draft<'a, T> {
    pub legend: &'a [T],
    /// Indexes into the legend.
    pub buckets: &'a [u16],
}

impl<T: Pod> Draft<'_, T> {
    pub fn lines(self) -> usize {
        lines::<T>(self.legend.len(), self.buckets.len())
    }

    /// Fills the [`Self::lines`] that will lie from `first_line` on.
    pub fn write(self, lines: &mut [Line], first_line: u32) -> Table {
        let (legend, buckets) = lines.split_at_mut(legend_lines::<T>(self.legend.len()));
        for (line, values) in legend.iter_mut().rev().zip(self.legend.chunks(per_line::<T>())) {
            bytemuck::cast_slice_mut(line)[..values.len()].copy_from_slice(values);
        }
        let (width, words) = (width(self.legend.len()), buckets.as_flattened_mut());
        for (word, numbers) in words.iter_mut().zip(self.buckets.chunks(u32::BITS as usize / width))
        {
            *word = numbers.iter().rfold(0, |word, &number| word << width | u32::from(number));
        }
        let start = (first_line + legend.len() as u32) << Table::WIDTH_BITS | width as u32;
        Table { start, buckets: self.buckets.len() as u32 }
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
        let legend = Vec::from_iter((0..values).map(|number| of(u32::MAX - 7 * number)));
        let numbers = Vec::from_iter((0..buckets).map(|bucket| (bucket * 11 % values) as u16));
        let draft = Draft { legend: &legend, buckets: &numbers };
        let mut array = std::vec![Line::default(); 5 + draft.lines()];
        let table = draft.write(&mut array[5..], 5);
        for (bucket, &number) in (0..).zip(&numbers) {
            let found = table.get(bucket, |index| array.get(index as usize));
            assert_eq!(found, Some(&legend[usize::from(number)]));
        }
        draft.lines()
    }

    #[test]
    fn every_bucket_reads_back_whatever_the_width_and_the_value() {
        for (values, buckets, lines) in [
            (1, 3, [2, 9]),
            (16, 2048, [17, 24]),
            (17, 999, [18, 32]),
            (256, 999, [32, 144]),
            (257, 999, [64, 288]),
        ] {
            let short = reads_back(values, buckets, |word| word);
            assert_eq!([short, reads_back(values, buckets, |word| [word; 8])], lines);
        }
        assert_eq!(Table::default().get::<u32>(0, |_| Some(&[0; 16])), None);
    }
}
