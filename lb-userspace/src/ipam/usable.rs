//! Which of a pool's addresses can be given.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use crate::policy::Rules;

/// Loopback, link-local, multicast and the like, which a wide CIDR may include.
pub const NON_HOST_RANGES: [RangeInclusive<IpAddr>; 7] = [
    v4(0x0000_0000, 8),
    v4(0x7f00_0000, 8),
    v4(0xa9fe_0000, 16),
    v4(0xe000_0000, 3),
    v6(0x0000, 8),
    v6(0xfe80, 10),
    v6(0xff00, 8),
];

const fn v4(first: u32, prefix: u32) -> RangeInclusive<IpAddr> {
    IpAddr::V4(Ipv4Addr::from_bits(first))
        ..=IpAddr::V4(Ipv4Addr::from_bits(first | u32::MAX >> prefix))
}

const fn v6(start: u16, prefix: u32) -> RangeInclusive<IpAddr> {
    let first = (start as u128) << 112;
    IpAddr::V6(Ipv6Addr::from_bits(first))
        ..=IpAddr::V6(Ipv6Addr::from_bits(first | u128::MAX >> prefix))
}

pub fn after(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().checked_add(1)?).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().checked_add(1)?).into(),
    })
}

/// Whether an address of a pool may go to a Service that did not ask for it.
pub fn is_usable(address: IpAddr, rules: &Rules) -> bool {
    !rules.reserved.contains_key(&address)
        && !rules.pools.iter().any(|pool| pool.subnet_addresses.contains(&address))
}
