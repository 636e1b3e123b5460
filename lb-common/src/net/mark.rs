//! The packet marks by which the programs talk to netfilter, to the agent and to themselves.

use crate::codes;

codes! {
    /// The SNAT of a flow's requests: what becomes of the client's address.
    Nat {
        NONE = 0,
        /// It becomes the VIP, for a backend on the host, where nothing can be masqueraded.
        VIP = 1,
        /// The kernel masquerades it, and so picks a port that nobody else has.
        MASQUERADE = 0x74,
        /// It stays, though the CNI would masquerade it.
        EXEMPT = 0x76,
    }
}

impl Nat {
    /// The bits of the mark that hold [`Self::MASQUERADE`] or [`Self::EXEMPT`]. kube-proxy, Calico
    /// and Cilium use higher ones.
    pub const MASK: u32 = 0xff;
}

// The hook that reads one of these clears it, so nobody else sees it.

/// From the agent: take this frame in, as if it had just arrived.
pub const INJECT_INGRESS: u32 = u32::from_be_bytes(*b"penI");
/// This frame has been here before, and has been counted.
pub const SEEN_BEFORE: u32 = u32::from_be_bytes(*b"penR");
/// This frame has been translated. Its destination may still be a VIP, and is not to be matched again.
pub const ALREADY_TRANSLATED: u32 = u32::from_be_bytes(*b"penF");
