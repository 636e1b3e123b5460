//! Functions that are called rather than inlined, to keep their locals off their callers' stacks.
//!
//! They are exported, so the verifier checks each once and by itself. It follows a private function
//! into every call instead, and before Linux 6.5 may then forget which of the caller's values
//! matter. It takes a branch that depends on one for dead, and removes it from the program.
//!
//! Linux 6.1 takes no argument as a map's key or value, so such a function copies it first.

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use lb_common::{counters::Reason, flow::Origin, net::Port, time::Millis};

use super::maps::Records;
pub use super::{tc::Tc, xdp::Xdp};

pub type TcContext = *mut __sk_buff;
pub type XdpContext = *mut xdp_md;

/// A value as an exported function takes it: a number, or a pointer to plain data that is writable,
/// has no padding, and for all that the verifier knows is null.
pub trait Argument: Sized {
    type Raw;

    fn into_raw(self) -> Self::Raw;

    /// # Safety
    ///
    /// `raw` must come from [`Self::into_raw`], within the same call.
    unsafe fn from_raw(raw: Self::Raw) -> Option<Self>;
}

macro_rules! argument {
    ($(<$generic:ident>)? for $type:ty as $raw:ty, |$value:ident| $into:expr, |$given:ident| $from:expr) => {
        impl$(<$generic>)? Argument for $type {
            type Raw = $raw;

            #[inline(always)]
            fn into_raw(self) -> $raw {
                let $value = self;
                $into
            }

            #[inline(always)]
            unsafe fn from_raw($given: $raw) -> Option<Self> {
                $from
            }
        }
    };
}

argument!(<T> for &T as *const T, |value| value, |raw| {
    // SAFETY: the caller vouches that it was a reference a moment ago.
    unsafe { raw.as_ref() }
});
argument!(<T> for &mut T as *mut T, |value| value, |raw| {
    // SAFETY: as above.
    unsafe { raw.as_mut() }
});
argument!(for u32 as u32, |value| value, |raw| Some(raw));
argument!(for Millis as u32, |value| value.0, |raw| Some(Self(raw)));
argument!(for Origin as u32, |value| value.0.into(), |raw| Some(Self(raw as u8)));
argument!(for Port as u32, |value| value.number().into(), |raw| Some(Self::new(raw as u16)));
argument!(for Reason as u32, |value| value as u32, |raw| Self::ALL.get(raw as usize % 64).copied());
argument!(for Records as u32, |value| value as u32, |raw| {
    Some(if raw == Self::HalfOpen as u32 { Self::HalfOpen } else { Self::Established })
});

/// What is left of a function's result when it returns.
pub trait Success {
    fn is_success(&self) -> bool;
}

impl Success for () {
    #[inline(always)]
    fn is_success(&self) -> bool {
        true
    }
}

impl Success for bool {
    #[inline(always)]
    fn is_success(&self) -> bool {
        *self
    }
}

impl Success for Result<(), Reason> {
    #[inline(always)]
    fn is_success(&self) -> bool {
        self.is_ok()
    }
}

/// Gives the function `name` a sibling, `name::call`, that calls it out of line and returns whether
/// it succeeded. A first argument `frame` is any [`super::Frame`]. There may be five in all.
macro_rules! subprogram {
    ($vis:vis $name:ident(frame $(, $argument:ident: $type:ty)*)) => {
        #[expect(unsafe_code, reason = "see `kernel::subprogram`")]
        $vis mod $name {
            use super::*;
            use crate::kernel::subprogram::*;

            subprogram!(@export xdp, $name, [frame: XdpContext => Xdp], $($argument: $type),*);
            subprogram!(@export tc, $name, [frame: TcContext => Tc], $($argument: $type),*);

            #[inline(always)]
            pub fn call<F: Frame>(frame: F, $($argument: $type),*) -> bool {
                if F::XDP {
                    xdp(frame.context().cast(), $($argument.into_raw()),*) != 0
                } else {
                    tc(frame.context().cast(), $($argument.into_raw()),*) != 0
                }
            }
        }
    };
    ($vis:vis $name:ident($($argument:ident: $type:ty),*)) => {
        #[expect(unsafe_code, reason = "see `kernel::subprogram`")]
        $vis mod $name {
            use super::*;
            use crate::kernel::subprogram::*;

            subprogram!(@export shared, $name, [], $($argument: $type),*);

            #[inline(always)]
            pub fn call($($argument: $type),*) -> bool {
                shared($($argument.into_raw()),*) != 0
            }
        }
    };
    (@export $variant:ident, $name:ident, [$($frame:ident: $context:ty => $view:ident)?], $($argument:ident: $type:ty),*) => {
        #[unsafe(export_name = concat!(stringify!($name), "_", stringify!($variant)))]
        #[inline(never)]
        fn $variant($($frame: $context,)? $($argument: <$type as Argument>::Raw),*) -> i32 {
            // SAFETY: only `call` calls this, with what `into_raw` has just returned.
            $(let Some($argument) = (unsafe { <$type as Argument>::from_raw($argument) }) else { return 0 };)*
            $name($($view($frame),)? $($argument),*).is_success().into()
        }
    };
}
pub(crate) use subprogram;
