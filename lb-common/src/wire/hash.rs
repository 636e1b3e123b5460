//! The hash that sends a flow to a bucket.
//!
//! Every node and every release must compute the same value, on any CPU, so the constants
//! never change. It is no defence against someone who searches for collisions.

use crate::{codes, net::Addr, pinned::flow::Tuple};

codes! {
    /// Which parts of a packet choose its backend.
    Method {
        /// Both addresses, the protocol and both ports.
        FIVE_TUPLE = 0,
        /// Both addresses and the protocol.
        THREE_TUPLE = 1,
        /// Both addresses.
        TWO_TUPLE = 2,
    }
}

const SEED: u64 = u64::from_be_bytes(*b"penstock");
/// 2⁶⁴ divided by the golden ratio.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A hash in the making.
#[derive(Clone, Copy)]
pub struct Hasher(u64);

impl Default for Hasher {
    #[inline(always)]
    fn default() -> Self {
        Self(SEED)
    }
}

impl Hasher {
    #[inline(always)]
    pub fn word(self, word: u64) -> Self {
        // A product's high bits depend on all of its factor; the shift hands that to the low ones.
        let product = (self.0 ^ word).wrapping_mul(MULTIPLIER);
        Self(product ^ (product >> 32))
    }

    #[inline(always)]
    pub fn addr(self, addr: &Addr) -> Self {
        let part = |index: usize| u64::from(u32::from_le(addr.0[index]));
        self.word(part(0) | part(1) << 32).word(part(2) | part(3) << 32)
    }

    #[inline(always)]
    pub fn finish(self) -> u64 {
        self.word(0).0.wrapping_mul(MULTIPLIER)
    }
}

/// The hash of one flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowHash(pub u32);

impl FlowHash {
    #[inline(always)]
    pub fn new(method: Method, tuple: &Tuple) -> Self {
        let port = |port: crate::net::Port| u64::from(u16::from_le_bytes(port.to_wire()));
        let protocol = u64::from(tuple.protocol.0) << 32;
        let rest = match method {
            Method::TWO_TUPLE => 0,
            Method::THREE_TUPLE => protocol,
            _ => protocol | port(tuple.dst_port) << 16 | port(tuple.src_port),
        };
        let hash = Hasher::default().addr(&tuple.dst).addr(&tuple.src).word(rest).finish();
        Self((hash >> 32) as u32)
    }

    /// The high bits choose, so a bucket of a small table splits evenly into those of a large one.
    #[inline(always)]
    pub fn bucket(self, buckets: u32) -> u32 {
        ((u64::from(self.0) * u64::from(buckets)) >> 32) as u32
    }
}

#[cfg(test)]
mod tests {
    use core::net::SocketAddr;

    use super::*;
    use crate::net::{Port, Protocol};

    const METHODS: [Method; 3] = [Method::TWO_TUPLE, Method::THREE_TUPLE, Method::FIVE_TUPLE];

    fn tuple(protocol: Protocol, client: &str, vip: &str) -> Tuple {
        let parse = |text: &str| text.parse::<SocketAddr>().unwrap().into();
        Tuple::request(protocol, parse(client), parse(vip))
    }

    fn hashes(tuple: &Tuple) -> [u32; 3] {
        METHODS.map(|method| FlowHash::new(method, tuple).0)
    }

    /// A change here sends flows to other backends in a cluster of mixed releases.
    #[test]
    fn golden() {
        let v4 = tuple(Protocol::TCP, "198.51.100.10:40000", "192.0.2.200:80");
        let v6 = tuple(Protocol::UDP, "[2001:db8:1::10]:40000", "[2001:db8::200]:53");
        assert_eq!(hashes(&v4), [3_769_978_071, 2_447_759_001, 665_747_728]);
        assert_eq!(hashes(&v6), [3_565_071_182, 2_554_987_235, 500_546_478]);
    }

    #[test]
    fn each_method_reads_its_own_fields_only() {
        let base = hashes(&tuple(Protocol::TCP, "198.51.100.10:1", "192.0.2.200:80"));
        let differs = |protocol, client, vip| {
            let other = hashes(&tuple(protocol, client, vip));
            [0, 1, 2].map(|method| other[method] != base[method])
        };
        let (tcp, udp) = (Protocol::TCP, Protocol::UDP);
        assert_eq!(differs(tcp, "198.51.100.11:1", "192.0.2.200:80"), [true, true, true]);
        assert_eq!(differs(tcp, "198.51.100.10:1", "192.0.2.201:80"), [true, true, true]);
        assert_eq!(differs(udp, "198.51.100.10:1", "192.0.2.200:80"), [false, true, true]);
        assert_eq!(differs(tcp, "198.51.100.10:2", "192.0.2.200:80"), [false, false, true]);
        assert_eq!(differs(tcp, "198.51.100.10:1", "192.0.2.200:81"), [false, false, true]);
    }

    #[test]
    fn neighbouring_ports_and_addresses_spread_like_random_ones() {
        let base = tuple(Protocol::TCP, "10.0.0.0:40000", "192.0.2.200:80");
        let by_port = |n: u16| Tuple { src_port: Port::new(n), ..base };
        let by_address = |n: u16| Tuple { src: Addr::from_v4(u32::from(n).to_be_bytes()), ..base };
        for vary in [&by_port as &dyn Fn(u16) -> Tuple, &by_address] {
            let mut counts = [0f64; 256];
            for n in 0..=u16::MAX {
                counts[FlowHash::new(Method::FIVE_TUPLE, &vary(n)).bucket(256) as usize] += 1.0;
            }
            let chi_squared: f64 = counts.iter().map(|n| (n - 256.0) * (n - 256.0) / 256.0).sum();
            // With 255 degrees of freedom, chance exceeds 330 once in a thousand.
            assert!(chi_squared < 330.0, "{chi_squared}");
        }
    }
}
