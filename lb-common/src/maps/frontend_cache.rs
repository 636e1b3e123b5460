//! A copy of what steering needs to know of a frontend, in a plain array.
//!
//! The kernel's hash map takes two calls, and as long as all the rest of steering. This cache is
//! direct-mapped, with one multiplication. A frontend is not in it if another has its slot, or if
//! it asks more of an entry node than to hash.

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag,
    maps::{FilterId, Frontend, FrontendId, table::CompactTable},
    net::{Addr, Port, Protocol},
    pinned::flow::Tuple,
    wire::hash::Method,
};

/// The default matches no packet that could use it, since zero is neither TCP nor UDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct CachedFrontend {
    pub vip: Addr,
    pub port: Port,
    pub protocol: Protocol,
    pub method: Method,
    pub id: FrontendId,
    pub table: CompactTable,
}

impl CachedFrontend {
    pub fn of(vip: Addr, port: Port, protocol: Protocol, frontend: &Frontend) -> Option<Self> {
        let Frontend { id, method, filter, excluded, prefers_local, is_at_this_node, .. } =
            *frontend;
        let asks_more = [excluded, prefers_local, is_at_this_node].into_iter().any(Flag::is_set);
        let table = CompactTable::of(frontend.steering)
            .filter(|_| !asks_more && filter == FilterId::OPEN)?;
        Some(Self { vip, port, protocol, method, id, table })
    }

    #[inline(always)]
    pub fn takes(&self, request: &Tuple) -> bool {
        // The struct is aligned for this, which takes half the loads.
        let halves = |addr: Addr| bytemuck::cast::<_, [u64; 2]>(addr);
        let ([high, low], [other_high, other_low]) = (halves(self.vip), halves(request.dst));
        high == other_high
            && low == other_low
            && self.port == request.dst_port
            && self.protocol == request.protocol
    }
}

/// A frontend's index in a cache of `count` entries.
#[inline(always)]
pub fn index(vip: &Addr, port: Port, protocol: Protocol, count: u32) -> u32 {
    let rest = u32::from(u16::from_ne_bytes(port.to_wire())) | u32::from(protocol.0) << 16;
    let hash = vip.digest().wrapping_add(rest.wrapping_mul(0x85eb_ca6b));
    ((u64::from(hash) * u64::from(count)) >> 32) as u32
}
