//! Time as both sides read it.

use core::{ops::Add, time::Duration};

use bytemuck::{Pod, Zeroable};

/// A reading of `CLOCK_MONOTONIC_COARSE`, in nanoseconds. The default is the distant past.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Timestamp(pub u64);

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// A timeout of up to 49 days.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Millis(pub u32);

impl Add<Millis> for Timestamp {
    type Output = Self;

    #[inline(always)]
    fn add(self, span: Millis) -> Self {
        Self(self.0.wrapping_add(u64::from(span.0).wrapping_mul(1_000_000)))
    }
}

impl From<Duration> for Millis {
    fn from(span: Duration) -> Self {
        Self(span.as_millis().try_into().unwrap_or(u32::MAX))
    }
}
