//! A frame as tc sees it: perhaps in pieces, merged from several packets, shared with a socket, or
//! with a checksum that the device has yet to finish.
//!
//! All access is by helper. A program that writes to packet memory directly anywhere makes the
//! kernel unshare every packet before it runs, other people's too.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
        BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0,
        BPF_F_PSEUDO_HDR, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC,
        bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
    },
    helpers::generated::{
        bpf_csum_update, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh,
        bpf_skb_adjust_room, bpf_skb_change_proto, bpf_skb_change_tail, bpf_skb_load_bytes,
        bpf_skb_store_bytes,
    },
    programs::TcContext,
};
use lb_common::{
    checksum::Sum,
    counters::Reason,
    net::{Family, IfIndex},
    tunnel,
};

use super::{Aligned, Change, Frame, Growth, Wire, succeeded};
use crate::{act::Verdict, packet::ether_type};

#[derive(Clone, Copy)]
pub struct Tc(pub *mut __sk_buff);

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Tc {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        // SAFETY: the kernel's context is valid while the program runs.
        unsafe { (*self.0).protocol as u16 }
    }

    /// A tagged frame belongs to a VLAN device, which has hooks of its own if it is ours.
    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        // SAFETY: the kernel's context is valid while the program runs.
        unsafe { (*self.0).vlan_present != 0 }
    }

    #[inline(always)]
    fn resize(self, by: i32, flags: u32) -> Result<(), Reason> {
        // The segments already fit the tunnel, or were refused: their size stays.
        let flags = flags | BPF_F_ADJ_ROOM_FIXED_GSO;
        // SAFETY: the context is valid.
        succeeded(unsafe { bpf_skb_adjust_room(self.0, by, BPF_ADJ_ROOM_MAC, flags.into()) })
    }

    #[inline(always)]
    fn add_to_checksum(self, at: u32, change: Sum, flags: u32) -> Result<(), Reason> {
        let change = change.to_word().into();
        // SAFETY: the context is valid, and the helper checks `at`.
        succeeded(unsafe { bpf_l4_csum_replace(self.0, at, 0, change, flags.into()) })
    }

    #[inline(always)]
    pub fn finish(self, direction: Direction, verdict: Verdict) -> i32 {
        let back = if direction == Direction::Egress { BPF_F_INGRESS } else { 0 };
        // SAFETY: the helpers take plain numbers, and a null next hop asks for a route look-up.
        unsafe {
            match verdict {
                // Not `TC_ACT_OK`, which would skip other people's programs.
                Verdict::Pass | Verdict::Translated | Verdict::Defer => TC_ACT_UNSPEC,
                Verdict::Drop => TC_ACT_SHOT,
                Verdict::Back => bpf_redirect(self.device().0, back.into()) as i32,
                Verdict::Again => bpf_redirect(self.device().0, BPF_F_INGRESS.into()) as i32,
                Verdict::Redirected => TC_ACT_REDIRECT,
                Verdict::Route => {
                    bpf_redirect_neigh(self.device().0, core::ptr::null_mut(), 0, 0) as i32
                }
            }
        }
    }
}

impl Frame for Tc {
    const XDP: bool = false;

    #[inline(always)]
    fn context(self) -> *mut core::ffi::c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn device(self) -> IfIndex {
        // SAFETY: the kernel's context is valid while the program runs.
        IfIndex(unsafe { (*self.0).ifindex })
    }

    #[inline(always)]
    fn len(self) -> u32 {
        // SAFETY: the kernel's context is valid while the program runs.
        unsafe { (*self.0).len }
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        // SAFETY: the kernel's context is valid while the program runs.
        unsafe { (*self.0).gso_size }
    }

    #[inline(always)]
    fn read<T: Wire>(self, at: u32) -> Result<T, Reason> {
        let mut value = Aligned(MaybeUninit::<T>::uninit());
        let (to, len) = (value.0.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: on success the helper has filled all of `value`, and any bytes make a `T`.
        unsafe {
            match bpf_skb_load_bytes(self.0.cast(), at, to, len) {
                0 => Ok(value.0.assume_init()),
                _ => Err(Reason::Malformed),
            }
        }
    }

    #[inline(always)]
    fn write<T: Wire>(self, at: u32, value: T) -> Result<(), Reason> {
        let value = Aligned(value);
        let (from, len) = ((&raw const value.0).cast(), size_of::<T>() as u32);
        // SAFETY: `from` points to `len` initialised bytes, and the helper checks `at`.
        succeeded(unsafe { bpf_skb_store_bytes(self.0, at, from, len, 0) })
    }

    #[inline(always)]
    fn grow(self, by: Growth) -> Result<(), Reason> {
        // Told of the tunnel, the kernel can segment and checksum the packet inside it.
        let flags = match by {
            Growth::Tunnel(Family::V4) => {
                BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L3_IPV4
            }
            Growth::Tunnel(_) => BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
            Growth::Bytes(_) => 0,
        };
        self.resize(by.len() as i32, flags)
    }

    #[inline(always)]
    fn unwrap(self, outer: Family, inner: Family) -> Result<(), Reason> {
        if outer != inner {
            // Linux 6.1 has no other way to change what the stack takes the packet for. It also
            // gives the outer header the inner family's length.
            // SAFETY: the context is valid.
            succeeded(unsafe { bpf_skb_change_proto(self.0, ether_type(inner), 0) })?;
        }
        self.resize(-(tunnel::overhead(inner) as i32), 0)
    }

    #[inline(always)]
    fn set_len(self, len: u32) {
        // SAFETY: the context is valid.
        unsafe { bpf_skb_change_tail(self.0, len, 0) };
    }

    #[inline(always)]
    fn redirect(self, device: IfIndex) -> Verdict {
        // SAFETY: the helper takes plain numbers.
        unsafe { bpf_redirect(device.0, 0) };
        Verdict::Redirected
    }

    #[inline(always)]
    fn update_checksum(self, at: u32, change: Change) -> Result<(), Reason> {
        let optional = if change.optional { BPF_F_MARK_MANGLED_0 } else { 0 };
        self.add_to_checksum(at, change.pseudo_header, optional | BPF_F_PSEUDO_HDR)?;
        if !change.family.is_v4() {
            // For the sum that a device took over the whole packet, the helper assumes that a
            // header checksum makes up for the new addresses. IPv6 has none.
            // SAFETY: the context is valid.
            unsafe { bpf_csum_update(self.0, change.pseudo_header.to_word()) };
        }
        self.add_to_checksum(at, change.body, optional)
    }
}
