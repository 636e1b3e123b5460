//! Safe views of what the kernel offers: packets, maps, the clock. All `unsafe` is in here.

#![expect(unsafe_code, reason = "packet memory, map memory and helper calls")]

mod inherited;
pub mod maps;
pub mod parcel;
mod programs;
mod routes;
mod stamp;
pub mod subprogram;
pub mod tap;
mod tc;
pub mod trace;
mod xdp;

use core::{ffi::c_void, mem::MaybeUninit};

use aya_ebpf::helpers::generated::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns};
use lb_common::{
    maps::explain::Query,
    net::{Addr, Family, IfIndex, Port, checksum::Sum, time::Timestamp},
    pinned::counters::Reason,
    wire::{
        claim::Claim,
        tunnel::{self, EncapTemplate, IngressHop, Step},
    },
};
use network_types::{
    arp::ArpHdr,
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};

pub use self::{
    stamp::Stamp,
    tc::{Direction, Tc},
};
use crate::{
    act::Verdict,
    packet::{Ethernet, TcpHeader},
};

/// An Ethernet frame at some hook. Offsets count from its first byte.
///
/// Headers are copied in and out, so no pointer into the frame outlives a call that moves it.
pub trait Frame: Copy {
    /// XDP can reach fewer places than tc, and leaves those packets to the tc program behind it.
    const XDP: bool;

    /// The kernel's own view of the frame.
    fn context(self) -> *mut c_void;

    fn device(self) -> IfIndex;

    fn len(self) -> u32;

    /// Whether it has `len` bytes or more.
    #[inline(always)]
    fn reaches(self, len: u32) -> bool {
        len <= self.len()
    }

    /// The same frame, with one check for all that is read or written in its first `len` bytes. That
    /// holds until the frame is resized, after which the verifier refuses any use of it.
    #[inline(always)]
    fn at_least(self, _len: u32) -> Result<Self, Reason> {
        Ok(self)
    }

    /// The same frame, for what only tc can do.
    fn tc(self) -> Option<Tc>;

    /// Copies its first `to.len()` bytes, of which there must be some.
    fn copy_to(self, to: &mut [MaybeUninit<u8>]) -> Result<(), Reason>;

    /// The device by which the kernel would forward to `addr`, if it would.
    #[inline(always)]
    fn device_toward(self, addr: &Addr) -> Option<IfIndex> {
        routes::device_toward(self, addr)
    }

    /// Whether the kernel forwards packets, but none to `addr`: it is the host's, or has no route.
    #[inline(always)]
    fn ends_here(self, addr: &Addr) -> bool {
        routes::ends_here(self, addr)
    }

    /// The payload of each segment if this is several packets merged into one; otherwise zero.
    fn segment_size(self) -> u32;

    fn read<T: Wire>(self, at: u32) -> Result<T, Reason>;

    fn write<T: Wire>(self, at: u32, value: T) -> Result<(), Reason>;

    /// Writes the tunnel's headers into the room that there is for them.
    fn stamp(
        self,
        template: &EncapTemplate,
        outer: Family,
        fill: impl FnOnce(&Stamp),
    ) -> Result<(), Reason>;

    /// Makes room between the Ethernet and IP headers. The Ethernet header must be written anew.
    fn grow(self, by: u32, kind: Growth) -> Result<(), Reason>;

    /// Takes the tunnel's headers off a packet. The Ethernet header must be written anew.
    fn unwrap(self, len: u32, outer: Family, inner: Family) -> Result<(), Reason>;

    /// Cuts the frame to `len` bytes, or pads it with zeros. The kernel refuses to cut a frame that
    /// it knows as tunnelled; the excess then trails the IP packet, and the receiver trims it.
    fn set_len(self, len: u32);

    /// Has the frame leave by `device` when the program ends.
    fn redirect(self, device: IfIndex) -> Verdict;

    /// Brings the TCP, UDP or ICMP checksum at `at` into line with a change already made.
    fn update_checksum(self, at: u32, change: Change) -> Result<(), Reason>;
}

#[derive(Clone, Copy)]
pub enum Growth {
    /// For the headers of a tunnel over this family. Told of them, the kernel can segment and
    /// checksum the packet inside, but will never change its length again.
    Tunnel(Family),
    Opaque,
}

/// A change to what a checksum covers. The parts stay apart because a checksum that the device has
/// yet to finish covers the pseudo-header alone.
#[derive(Clone, Copy)]
pub struct Change {
    pub family: Family,
    pub pseudo_header: Sum,
    pub body: Sum,
    /// UDP's rule: zero means "no checksum" and stays, and a computed zero is sent as `0xffff`.
    pub optional: bool,
}

/// A type that can be copied to and from a frame.
///
/// # Safety
///
/// It must have no padding, and any bytes must make a valid value.
pub unsafe trait Wire: Copy {}

macro_rules! wire {
    ($($type:ty),+) => {$(
        // SAFETY: each is `repr(C)` and made of integers with no gap between them.
        unsafe impl Wire for $type {}
    )+};
}

wire!(u8, u32, Addr, Port, Step, Ethernet, TcpHeader, tunnel::Header, IngressHop, Claim, Query);
wire!(Aligned<ArpHdr>, Aligned<Ipv4Hdr>, Aligned<Ipv6Hdr>, Aligned<Icmpv4Hdr>, Aligned<UdpHdr>);

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Wire, const N: usize> Wire for [T; N] {}

/// Lets the compiler move a header that is declared as bytes by words, inside a `Result` too.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct Aligned<T>(pub T);

#[inline(always)]
pub fn now() -> Timestamp {
    // SAFETY: the helper takes no argument.
    Timestamp(unsafe { bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}

#[inline(always)]
fn succeeded(status: i64) -> Result<(), Reason> {
    if status == 0 { Ok(()) } else { Err(Reason::Rewrite) }
}
