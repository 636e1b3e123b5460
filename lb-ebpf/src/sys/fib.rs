//! Looks addresses up in the kernel's routing tables, with `bpf_fib_lookup`.

use aya_ebpf::{bindings::bpf_fib_lookup as Params, helpers::generated::bpf_fib_lookup};
use lb_common::net::{Addr, IfIndex};

use super::Frame;

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
pub const FOUND: i64 = 0;
pub const NOT_FORWARDED: i64 = 4;
pub const NEXT_HOP_UNRESOLVED: i64 = 7;
pub const TOO_BIG: i64 = 8;

/// Returns the status and the device. The kernel answers only if the frame's device forwards.
#[inline(always)]
pub fn lookup(frame: impl Frame, addr: &Addr) -> (i64, IfIndex) {
    // SAFETY: it is made of integers.
    let mut params: Params = unsafe { core::mem::zeroed() };
    params.ifindex = frame.device().0;
    if addr.is_v4() {
        (params.family, params.__bindgen_anon_4.ipv4_dst) = (AF_INET, addr.0[3]);
    } else {
        (params.family, params.__bindgen_anon_4.ipv6_dst) = (AF_INET6, addr.0);
    }
    let len = size_of::<Params>() as i32;
    // SAFETY: the context is valid, and `params` has the length given.
    let status = unsafe { bpf_fib_lookup(frame.context(), &raw mut params, len, 0) };
    (status, IfIndex(params.ifindex))
}
