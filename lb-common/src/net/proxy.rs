//! The PROXY protocol's header, as HAProxy specifies it.

use core::hint::black_box;

use bytemuck::{Pod, Zeroable};

use crate::{
    codes,
    net::{Addr, Port, checksum::Sum},
    pinned::flow::Tuple,
};

codes! {
    Version {
        NONE = 0,
        /// A line of text.
        V1 = 1,
        /// Binary.
        V2 = 2,
    }
}

pub const V2_SIGNATURE: [u8; 12] = *b"\r\n\r\n\0\r\nQUIT\n";

/// The longest header has 104 bytes. A power of two lets the verifier see that an index fits.
const ROOM: usize = 128;

/// A header in the making. What follows it is zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Header {
    bytes: [u8; ROOM],
    len: u32,
}

impl Header {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.bytes.get(..self.len as usize % ROOM).unwrap_or_default()
    }

    #[inline(always)]
    pub fn sum(&self) -> Sum {
        let (words, _) = self.bytes.as_chunks();
        words.iter().fold(Sum::ZERO, |sum, &word| sum + Sum::word(u32::from_ne_bytes(word)))
    }

    /// Makes this the header for a client's connection to the VIP that it `dialled`. `write_address`
    /// must do what [`Self::address`] does; the programs have it do so out of line.
    #[inline(always)]
    pub fn compose(
        &mut self,
        version: Version,
        flow: &Tuple,
        dialled: &Addr,
        write_address: impl Fn(&mut Self, &Addr),
    ) {
        *self = Self::zeroed();
        let is_v4 = flow.dst.is_v4();
        if version == Version::V1 {
            self.put(0, *b"PROXY TCP");
            self.put(9, [if is_v4 { b'4' } else { b'6' }, b' ']);
            write_address(self, &flow.src);
            write_address(self, dialled);
            self.port(flow.src_port, b' ');
            self.port(flow.dst_port, b'\r');
            return self.push(b'\n');
        }
        let ports: [u8; 4] = bytemuck::cast([flow.src_port, flow.dst_port]);
        self.put(0, V2_SIGNATURE);
        if is_v4 {
            self.put(12, [0x21, 0x11, 0, 12]);
            self.put(16, flow.src.v4());
            self.put(20, dialled.v4());
            self.put(24, ports);
        } else {
            self.put(12, [0x21, 0x21, 0, 36]);
            self.put(16, flow.src.v6());
            self.put(32, dialled.v6());
            self.put(48, ports);
        }
    }

    /// Appends an address and a blank. IPv6 takes the form of RFC 5952, since servers log the text
    /// as it comes.
    #[inline(always)]
    pub fn address(&mut self, addr: &Addr) {
        if addr.is_v4() {
            for (octet, then) in addr.v4().into_iter().zip(*b"... ") {
                self.number::<10, 3>(octet.into());
                self.push(then);
            }
            return;
        }
        let groups: &[u16; 8] = bytemuck::cast_ref(addr);
        let left_out = black_box(longest_zeros(groups));
        for (index, &group) in groups.iter().enumerate() {
            // This group's bit, and the next one's above it.
            let around = black_box(left_out) >> index;
            if around & 0b01 == 0 {
                self.number::<16, 4>(u16::from_be(group).into());
            }
            // A gap keeps the colon before it and the one after it, at either end too.
            if index == 0 && around & 0b01 != 0 {
                self.push(b':');
            }
            if around & 0b11 != 0b11 && (index != 7 || around & 0b01 != 0) {
                self.push(b':');
            }
        }
        self.push(b' ');
    }

    #[inline(always)]
    fn port(&mut self, port: Port, then: u8) {
        self.number::<10, 5>(port.number().into());
        self.push(then);
    }

    #[inline(always)]
    fn number<const BASE: u32, const DIGITS: u32>(&mut self, number: u32) {
        let mut unit = BASE.pow(DIGITS - 1);
        while unit != 0 {
            if number >= unit || unit == 1 {
                let digit = (number / unit % BASE) as u8;
                self.push(if digit < 10 { b'0' + digit } else { b'a' - 10 + digit });
            }
            unit /= BASE;
        }
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        if let Some(place) = self.bytes.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
            (*place, self.len) = (bytes, (at + N) as u32);
        }
    }

    #[inline(always)]
    fn push(&mut self, byte: u8) {
        // Kept in a register, each possible length would be a path of its own to the verifier.
        let this = black_box(self);
        this.put(this.len as usize % ROOM, [byte]);
    }
}

/// A bit for each group in the first of the longest runs of zeros, if that has two or more.
#[inline(always)]
fn longest_zeros(groups: &[u16; 8]) -> u32 {
    let is_zero = |group: u16| black_box(u32::from(group).wrapping_sub(1)) >> 31;
    let mut starts = groups.iter().rev().fold(0, |bits, &group| bits << 1 | is_zero(group));
    let mut longest = 0;
    for len in 2..=8 {
        starts &= starts >> 1;
        if starts != 0 {
            longest = (starts & starts.wrapping_neg()).wrapping_mul((1 << len) - 1);
        }
    }
    longest
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::net::{IpAddr, SocketAddr};

    use proptest::prelude::*;

    use super::*;
    use crate::net::Protocol;

    fn composed(version: Version, client: SocketAddr, vip: SocketAddr) -> Header {
        let (mut header, flow) =
            (Header::zeroed(), Tuple::request(Protocol::TCP, client.into(), vip.into()));
        header.compose(version, &flow, &flow.dst, Header::address);
        header
    }

    fn pairs() -> impl Strategy<Value = [IpAddr; 2]> {
        let group = prop_oneof![3 => Just(0), 1 => 0..300u16, 1 => 0..0xffffu16];
        let v6 = prop::array::uniform8(group).prop_map(IpAddr::from);
        prop_oneof![
            prop::array::uniform2(v6),
            prop::array::uniform2(any::<[u8; 4]>().prop_map(IpAddr::from))
        ]
    }

    proptest! {
        #[test]
        fn version_1_is_what_the_standard_library_prints([client, vip] in pairs(), from: u16, to in 1..2000u16) {
            let line = std::format!("PROXY TCP{} {client} {vip} {from} {to}\r\n", if vip.is_ipv4() { 4 } else { 6 });
            let header = composed(Version::V1, (client, from).into(), (vip, to).into());
            prop_assert_eq!(str::from_utf8(header.bytes()), Ok(line.as_str()));
        }
    }

    #[test]
    fn version_2_holds_the_addresses_and_ports() {
        let header =
            composed(Version::V2, ([192, 0, 2, 10], 40_000).into(), ([203, 0, 113, 5], 443).into());
        let rest = [0x21, 0x11, 0, 12, 192, 0, 2, 10, 203, 0, 113, 5, 0x9c, 0x40, 1, 0xbb];
        assert_eq!(header.bytes().split_at(12), (&V2_SIGNATURE[..], &rest[..]));
    }
}
