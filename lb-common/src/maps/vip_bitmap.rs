//! A bit for each VIP, so that other people's traffic costs no hashed look-up.
//!
//! A clear bit says that an address is no VIP. A set one says nothing: with 10,000 VIPs, one address
//! in a hundred shares its bit with one of them.

use crate::net::Addr;

const BITS: u32 = 20;
pub const WORDS: u32 = (1 << BITS) / u64::BITS;

/// The word that holds an address's bit, and that bit.
#[inline(always)]
pub fn locate(addr: &Addr) -> (u32, u64) {
    let bit = addr.digest() >> (u32::BITS - BITS);
    (bit / u64::BITS, 1 << (bit % u64::BITS))
}
