//! Other people's programs, as the scenarios play them. The agent never loads them.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

mod runtime;

use aya_ebpf::{
    bindings::{TC_ACT_OK, TC_ACT_UNSPEC, xdp_action},
    macros::{classifier, map, xdp},
    maps::Array,
    programs::{TcContext, XdpContext},
};

/// How many packets they have seen. CPUs that count at once may lose some.
#[map]
static SEEN: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
fn count() {
    if let Some(seen) = SEEN.get(0) {
        let _ = SEEN.set(0, seen + 1, 0);
    }
}

#[xdp]
fn foreign_xdp(_: XdpContext) -> u32 {
    count();
    xdp_action::XDP_PASS
}

/// Accepts each packet, so that no program behind it runs.
#[classifier]
fn foreign_ender(_: TcContext) -> i32 {
    count();
    TC_ACT_OK
}

/// Hands each packet on to the next program.
#[classifier]
fn foreign_watcher(_: TcContext) -> i32 {
    count();
    TC_ACT_UNSPEC
}

#[cfg(not(target_arch = "bpf"))]
fn main() {}
