//! What a node remembers about flows. These maps outlive the agent, so they hold addresses and
//! never an index into a table of [`crate::maps`].

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    net::{Addr, Endpoint, IfIndex, Mac, Port, Protocol, mark::Nat, proxy, time::Timestamp},
};

codes! {
    /// The direction of a packet within its flow.
    Side {
        /// From the client.
        REQUEST = 0,
        /// From the backend.
        REPLY = 1,
    }
}

/// A packet's addresses, ports and protocol: the key of every flow table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Tuple {
    pub src: Addr,
    pub dst: Addr,
    pub src_port: Port,
    pub dst_port: Port,
    pub protocol: Protocol,
    pub side: Side,
    pub zero: u16,
}

impl Tuple {
    #[inline(always)]
    pub fn request(protocol: Protocol, from: Endpoint, to: Endpoint) -> Self {
        let (src, dst, src_port, dst_port) = (from.addr, to.addr, from.port, to.port);
        Self { src, dst, src_port, dst_port, protocol, side: Side::REQUEST, zero: 0 }
    }

    #[inline(always)]
    pub fn source(&self) -> Endpoint {
        Endpoint::new(self.src, self.src_port)
    }

    #[inline(always)]
    pub fn destination(&self) -> Endpoint {
        Endpoint::new(self.dst, self.dst_port)
    }

    /// The key of something that is known of two hosts, whatever they talk about.
    #[inline(always)]
    pub fn between(src: &Addr, dst: &Addr) -> Self {
        Self { src: *src, dst: *dst, ..Self::default() }
    }

    /// The tuple of a packet that answers this one.
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        let side = Side(self.side.0 ^ 1);
        Self { side, ..Self::request(self.protocol, self.destination(), self.source()) }
    }
}

codes! {
    /// How far a flow has come.
    Phase {
        /// A SYN, or one datagram, has gone to the backend.
        OPENING = 0,
        /// The backend's SYN-ACK has gone to the client.
        ANSWERED = 1,
        ESTABLISHED = 2,
        /// Another connection already uses the translated tuple; the next SYN gets another port.
        CLASHED = 3,
    }
}

codes! {
    /// Where the client is, which decides how packets reach the backend and return.
    Origin {
        /// Beyond an uplink.
        OUTSIDE = 0,
        /// A pod on this node.
        POD = 1,
        /// The backend itself. It sees the VIP as source, or it would never reply over its device.
        ITSELF = 2,
        /// A process on this node, with a backend on this node. The backend sees the VIP as
        /// source, or its reply would be delivered without passing a hook.
        HOST = 3,
    }
}

impl Origin {
    /// Whether the backend sees the client's own address.
    #[inline(always)]
    pub fn keeps_source(self) -> bool {
        self == Self::OUTSIDE || self == Self::POD
    }
}

/// One direction of a flow. The reverse entry, for the other direction, is at `to.reversed()`.
///
/// The directions usually run on different CPUs, so what they both write has a byte of its
/// own rather than a bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FlowEntry {
    /// What a packet that matches the key is rewritten to.
    pub to: Tuple,
    /// When the last packet in this direction passed.
    pub seen: Timestamp,
    /// The sequence number of the client's SYN.
    pub syn: u32,
    /// This direction's latest acknowledgement. In a half-open request entry, the one to expect.
    pub ack: u32,
    /// Zero, or from release 0.1.0 a timeout that nothing reads.
    pub unused: u32,
    pub phase: Phase,
    pub origin: Origin,
    pub client_fin: Flag,
    pub backend_fin: Flag,
    /// The last packet was a reset.
    pub reset: Flag,
    /// The PROXY header that the backend has yet to acknowledge.
    pub header: proxy::Version,
    /// That header's length, which stays set.
    pub header_len: u8,
    pub nat: Nat,
    pub keeps_destination: Flag,
    /// The header has gone to the backend at least once.
    pub header_sent: Flag,
    /// Zero. A release can give these bytes a meaning without changing the layout.
    pub reserved: [u8; 2],
}

impl FlowEntry {
    /// Whether this is the reverse of the entry with `key`.
    #[inline(always)]
    pub fn is_reverse_of(&self, key: &Tuple) -> bool {
        let to = &self.to;
        (to.src_port, to.dst_port) == (key.dst_port, key.src_port)
            && to.src == key.dst
            && to.dst == key.src
    }

    /// Whether a segment with this acknowledgement answers the flow's SYN, which with Fast Open
    /// may have carried data.
    #[inline(always)]
    pub fn syn_is_acknowledged_by(&self, ack: u32) -> bool {
        let beyond =
            ack.wrapping_add(self.header_len.into()).wrapping_sub(self.syn).wrapping_sub(1);
        if self.header_len == 0 {
            return beyond <= u16::MAX.into();
        }
        // The SYN was moved back to make room for the header. Any other handshake would leave the
        // client that room, to write a header of its own.
        beyond == 0 && self.header != proxy::Version::NONE
    }

    /// Whether its packets take more than a change of addresses, which only tc can do.
    #[inline(always)]
    pub fn needs_tc(&self) -> bool {
        self.header.0 | self.nat.0 | self.keeps_destination.0 != 0
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.reset.is_set() || (self.client_fin.is_set() && self.backend_fin.is_set())
    }
}

/// A flow that passes this node but is held by another.
///
/// Under a key of [`Side::REPLY`] it is instead a flow that this host's kernel began from a
/// frontend's socket, and only `seen` is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Detour {
    /// The tunnel address of the node that holds the flow.
    pub node: Addr,
    /// The backend, if this node chose it; otherwise zero.
    pub backend: Endpoint,
    /// As [`FlowEntry::unused`].
    pub unused: u32,
    pub seen: Timestamp,
}

/// The backend that this node chose for a flow, under a stateful method.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    /// The tunnel address of the backend's node; zero for this node.
    pub node: Addr,
    pub backend: Endpoint,
    /// Tells a repeated SYN from a new connection's.
    pub syn: u32,
    pub seen: Timestamp,
    /// The flow has not been seen to end.
    pub counted: Flag,
    pub reserved: [u8; 7],
}

/// A client's backend. Its key is the client's tuple without the source port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Affinity {
    pub backend: Endpoint,
    pub reserved: u32,
    /// When the client last began a flow.
    pub seen: Timestamp,
}

/// How a VIP's packets reach a client that came by a secondary network, which no route tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ReturnPath {
    pub device: IfIndex,
    pub next_hop: Mac,
    pub reserved: u16,
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    /// No layout may change this; see [`crate::pinned::layout`].
    #[test]
    fn golden_layout() {
        macro_rules! layout {
            ($type:ty: $($field:ident),+) => { [$(offset_of!($type, $field)),+, size_of::<$type>()] };
        }
        assert_eq!(crate::LAYOUT_VERSION, 1);
        assert_eq!(
            layout!(Tuple: src, dst, src_port, dst_port, protocol, side),
            [0, 16, 32, 34, 36, 37, 40]
        );
        assert_eq!(
            layout!(FlowEntry: to, seen, syn, ack, unused, phase, origin, client_fin, backend_fin, reset),
            [0, 40, 48, 52, 56, 60, 61, 62, 63, 64, 72]
        );
        assert_eq!(
            layout!(FlowEntry: header, header_len, nat, keeps_destination, header_sent),
            [65, 66, 67, 68, 69, 72]
        );
        assert_eq!(layout!(Choice: node, backend, syn, seen, counted), [0, 16, 36, 40, 48, 56]);
        assert_eq!(layout!(Affinity: backend, seen), [0, 24, 32]);
        assert_eq!(layout!(ReturnPath: device, next_hop), [0, 4, 12]);
        assert_eq!(layout!(Detour: node, backend, unused, seen), [0, 16, 36, 40, 48]);
    }
}
