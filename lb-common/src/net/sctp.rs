//! Updates SCTP's checksum, a CRC-32C (RFC 9260, appendix A), without reading the packet.
//!
//! A CRC is linear: changing some bytes changes it by the CRC of the difference, which depends only
//! on how many bytes follow. Each of those multiplies it by x⁸, modulo the polynomial.

/// With its bits reversed, as the CRC has them: the top bit stands for x⁰.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;

#[inline(always)]
const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let (mut product, mut bit) = (0, 0);
    while bit < u32::BITS {
        product ^= b.wrapping_mul(a >> 31);
        b = (b >> 1) ^ POLYNOMIAL.wrapping_mul(b & 1);
        (a, bit) = (a << 1, bit + 1);
    }
    product
}

/// What a change is multiplied by for each bit of the packet's length.
static FACTORS: [u32; 16] = {
    let (mut factors, mut bit) = ([ONE >> 8; 16], 1);
    while bit < factors.len() {
        factors[bit] = multiply(factors[bit - 1], factors[bit - 1]);
        bit += 1;
    }
    factors
};

/// `change` after the zero bytes that bit number `bit` of a packet's length stands for.
///
/// Start with the old ports XOR the new, read little-endian, and apply this for each bit that is
/// set. The result is the old checksum XOR the new.
#[inline(always)]
pub fn advance(change: u32, bit: u32) -> u32 {
    FACTORS.get(bit as usize % FACTORS.len()).map_or(0, |&factor| multiply(change, factor))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn an_update_equals_a_fresh_crc(old: [u8; 4], new: [u8; 4], rest in vec(any::<u8>(), 8..9000)) {
            let crc = |ports: [u8; 4]| crc32c::crc32c_append(crc32c::crc32c(&ports), &rest);
            let bits = (0..16).filter(|bit| (rest.len() + 4) >> bit & 1 == 1);
            let change = bits.fold(u32::from_le_bytes(old) ^ u32::from_le_bytes(new), advance);
            prop_assert_eq!(crc(old) ^ change, crc(new));
        }
    }
}
