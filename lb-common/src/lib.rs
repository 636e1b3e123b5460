//! What the kernel programs and the agent must agree on, byte for byte.
//!
//! [`hash`], [`tunnel`] and [`claim`] are a protocol between nodes and between releases. [`flow`] is
//! stored in pinned maps, under [`LAYOUT_VERSION`]. [`config`], [`explain`], [`fragment`],
//! [`lane`], [`sieve`], [`table`] and [`tap`] are private to one release and its programs.
//! [`counters`] are pinned too, and only grow.
//!
//! Nothing here may panic: the programs have no way to unwind.

#![no_std]

pub mod maps;
pub mod net;
pub mod pinned;
pub mod wire;

/// Names the layout of the maps that one agent hands to the next. [`layout`] says how it may change.
pub const LAYOUT_VERSION: u32 = 1;

/// Declares a set of one-byte codes for a map or a header.
///
/// An `enum` will not do there: other code writes that memory, and may write any value.
macro_rules! codes {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $code:ident = $value:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        impl $name {
            $($(#[$doc])* pub const $code: Self = Self($value);)+
        }
    };
}
pub(crate) use codes;

codes! {
    /// A `bool` that may live in a map.
    Flag {
        NO = 0,
        YES = 1,
    }
}

impl Flag {
    #[inline(always)]
    pub fn is_set(self) -> bool {
        self != Self::NO
    }
}

impl From<bool> for Flag {
    #[inline(always)]
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}
