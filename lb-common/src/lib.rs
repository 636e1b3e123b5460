//! What the kernel programs and the agent must agree on, byte for byte.
//!
//! | Directory | What it holds | Who must agree |
//! |---|---|---|
//! | [`wire`] | The tunnel header, an owner's claim in ARP and NDP, and the flow hash | All nodes, of any release |
//! | [`pinned`] | Flow entries and counters, which outlive the agent | One agent and the next |
//! | [`maps`] | Frontends, backends, paths and settings, and what the programs hand up | One agent and its programs |
//! | [`net`] | Addresses, checksums, marks, time and the PROXY header | Whoever uses them in the above |
//!
//! Nothing here may panic: the programs have no way to unwind.

#![no_std]

pub mod maps;
pub mod net;
pub mod pinned;
pub mod wire;

/// Names the layout of the maps that one agent hands to the next. [`pinned::layout`] has the
/// rules for changing it.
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
