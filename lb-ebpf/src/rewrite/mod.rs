//! Changes to a frame's bytes. Which change a packet gets is decided in `forward`.

pub mod arp_ndp;
pub mod encap;
pub mod headers;
pub mod icmp;
pub mod nat;
pub mod nat_icmp;
pub mod proxy_protocol;
pub mod sctp;

use lb_common::pinned::counters::Reason;

/// `then`, if a subprogram has succeeded in rewriting the frame.
#[inline(always)]
pub fn rewritten<T>(succeeded: bool, then: T) -> Result<T, Reason> {
    if succeeded { Ok(then) } else { Err(Reason::Rewrite) }
}
