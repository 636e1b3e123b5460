//! What a node adds to its gratuitous ARP and NDP for a VIP, so that peers can tell them from
//! another host's, and settle who answers when they cannot talk any other way.

use bytemuck::{Pod, Zeroable};

use crate::{
    Flag, codes,
    net::{Addr, Mac},
};

/// In neighbour discovery, a [`Claim`] ends an option that starts so: the type for experiments
/// (RFC 4727), which hosts pass over, and the length in units of eight bytes. In ARP it simply
/// follows the packet, as padding would.
pub const OPTION: [u8; 8] = [253, 4, 0, 0, 0, 0, 0, 0];

codes! {
    /// What the sender means.
    Purpose {
        /// The frame had no valid claim.
        NONE = 0,
        /// I answer for this VIP.
        CLAIM = 1,
        /// Does any agent answer for it?
        QUERY = 2,
    }
}

/// Orders a VIP's owners. It is the Unix time at which one took over or, where clocks are off, one
/// more than the highest that it knew of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Term(pub u32);

/// A hash of a node's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct NodeHash(pub u32);

/// Derived from the cluster key. All zero signs nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct SigningKey(pub [u64; 2]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    pub purpose: Purpose,
    /// The sender reaches most of the nodes.
    pub is_quorate: Flag,
    zero: [u8; 2],
    term: u32,
    node_hash: u32,
    sent: u32,
    tag: [u32; 2],
}

impl Claim {
    pub fn new(purpose: Purpose, is_quorate: bool, term: Term, node_hash: NodeHash) -> Self {
        let (term, node_hash) = (term.0.to_be(), node_hash.0.to_be());
        Self { purpose, is_quorate: is_quorate.into(), term, node_hash, ..Self::default() }
    }

    #[inline(always)]
    pub fn term(&self) -> Term {
        Term(u32::from_be(self.term))
    }

    #[inline(always)]
    pub fn node_hash(&self) -> NodeHash {
        NodeHash(u32::from_be(self.node_hash))
    }

    /// When the claim was sent, in the sender's Unix time.
    #[inline(always)]
    pub fn sent(&self) -> Term {
        Term(u32::from_be(self.sent))
    }

    /// Whether it was sent after a claim was made under `term`, and so is no replay from before.
    #[inline(always)]
    pub fn follows(&self, term: Term) -> bool {
        self.term() > term || self.sent() > term
    }

    /// `now` is the Unix time.
    pub fn signed(mut self, vip: &Addr, now: Term, signing_key: &SigningKey) -> Self {
        self.sent = now.0.to_be();
        let tag = self.tag_for(vip, signing_key, &mut Sip::default(), Sip::absorb);
        Self { tag: bytemuck::cast(tag.to_le()), ..self }
    }

    /// The hash is worked out in `sip`, and `absorb` must call [`Sip::absorb`].
    #[inline(always)]
    pub fn is_signed(
        &self,
        vip: &Addr,
        signing_key: &SigningKey,
        sip: &mut Sip,
        absorb: impl Fn(&mut Sip, u64),
    ) -> bool {
        signing_key.0[0] | signing_key.0[1] != 0
            && self.tag_for(vip, signing_key, sip, absorb) == pair(self.tag[0], self.tag[1])
    }

    #[inline(always)]
    fn tag_for(
        &self,
        vip: &Addr,
        signing_key: &SigningKey,
        sip: &mut Sip,
        absorb: impl Fn(&mut Sip, u64),
    ) -> u64 {
        let message = |word| match word {
            0 => pair(vip.0[0], vip.0[1]),
            1 => pair(vip.0[2], vip.0[3]),
            2 => pair(self.term, self.node_hash),
            _ => pair(self.sent, u32::from_ne_bytes([self.purpose.0, self.is_quorate.0, 0, 0])),
        };
        sip.hash(&signing_key.0, message, absorb)
    }
}

/// What the programs tell the agent of a frame about a VIP.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NeighbourEvent {
    pub vip: Addr,
    pub claim: Claim,
    pub sender: Mac,
    pub zero: u16,
}

/// Eight bytes of a frame, as SipHash reads them.
#[inline(always)]
fn pair(first: u32, second: u32) -> u64 {
    u64::from(u32::from_le(first)) | u64::from(u32::from_le(second)) << 32
}

/// SipHash-2-4 under way. No crate lets its steps be calls of our choosing, and in one piece they
/// are too much for the verifier and for the stack.
#[derive(Default)]
#[repr(C)]
pub struct Sip([u64; 4]);

impl Sip {
    #[inline(always)]
    fn round(&mut self) {
        let [mut v0, mut v1, mut v2, mut v3] = self.0;
        (v0, v2) = (v0.wrapping_add(v1), v2.wrapping_add(v3));
        (v1, v3) = (v1.rotate_left(13) ^ v0, v3.rotate_left(16) ^ v2);
        (v2, v0) = (v2.wrapping_add(v1), v0.rotate_left(32).wrapping_add(v3));
        self.0 = [v0, v1.rotate_left(17) ^ v2, v2.rotate_left(32), v3.rotate_left(21) ^ v0];
    }

    #[inline(always)]
    pub fn absorb(&mut self, word: u64) {
        self.0[3] ^= word;
        self.round();
        self.round();
        self.0[0] ^= word;
    }

    /// Of the four words that `message` gives. `absorb` must call [`Self::absorb`].
    #[inline(always)]
    fn hash(
        &mut self,
        key: &[u64; 2],
        message: impl Fn(u8) -> u64,
        absorb: impl Fn(&mut Self, u64),
    ) -> u64 {
        let word = u64::from_be_bytes;
        self.0 = [
            key[0] ^ word(*b"somepseu"),
            key[1] ^ word(*b"dorandom"),
            key[0] ^ word(*b"lygenera"),
            key[1] ^ word(*b"tedbytes"),
        ];
        absorb(self, message(0));
        absorb(self, message(1));
        absorb(self, message(2));
        absorb(self, message(3));
        absorb(self, 32 << 56);
        self.0[2] ^= 0xff;
        absorb(self, 0);
        absorb(self, 0);
        self.0[0] ^ self.0[1] ^ self.0[2] ^ self.0[3]
    }
}

#[cfg(test)]
mod tests {
    use core::hash::Hasher;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        #[expect(deprecated, reason = "it is the one SipHash-2-4 that `core` has")]
        fn the_hash_is_siphash(key: [u64; 2], words: [u64; 4]) {
            let mut reference = core::hash::SipHasher::new_with_keys(key[0], key[1]);
            words.iter().for_each(|word| reference.write(&word.to_le_bytes()));
            let ours = Sip::default().hash(&key, |word| words[usize::from(word)], Sip::absorb);
            prop_assert_eq!(ours, reference.finish());
        }
    }

    /// A change here makes the claims of another release's nodes invalid.
    #[test]
    fn golden() {
        let (vip, signing_key) = (Addr::from_v4([192, 0, 2, 200]), SigningKey([1, 2]));
        let claim = Claim::new(Purpose::CLAIM, true, Term(7), NodeHash(9)).signed(
            &vip,
            Term(8),
            &signing_key,
        );
        assert_eq!(
            bytemuck::bytes_of(&claim),
            [1, 1, 0, 0, 0, 0, 0, 7, 0, 0, 0, 9, 0, 0, 0, 8, 235, 35, 155, 169, 11, 219, 199, 50]
        );
        let holds = |claim: Claim, vip, signing_key| {
            claim.is_signed(vip, signing_key, &mut Sip::default(), Sip::absorb)
        };
        let (other, none) = (Addr::from_v4([192, 0, 2, 201]), SigningKey::default());
        assert!(holds(claim, &vip, &signing_key));
        assert!(
            !holds(claim, &other, &signing_key)
                && !holds(Claim { term: 8, ..claim }, &vip, &signing_key)
        );
        assert!(!holds(claim.signed(&vip, Term(8), &none), &vip, &none));
    }
}
