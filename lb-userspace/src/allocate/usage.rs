//! Counts a pool's addresses.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use super::Ledger;
use crate::{
    objects::{AddressPool, Place},
    resolve::Rules,
};

/// The most that every reader of JSON can hold exactly.
const MOST: u128 = 1 << 53;

/// Loopback, link-local, multicast and the like, which a wide CIDR may take in.
pub const NO_HOSTS: [RangeInclusive<IpAddr>; 7] = [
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub used: u64,
    /// `None` for the nodes' addresses, which do not run out.
    pub free: Option<u64>,
}

impl Usage {
    pub fn of(pool: &AddressPool, ledger: &Ledger, rules: &Rules) -> Self {
        if pool.is_of_nodes() {
            let users = ledger
                .iter()
                .filter(|(place, terms)| place.address().is_none() && terms.pool == pool.name);
            return Self { used: users.count() as u64, free: None };
        }
        let used: BTreeSet<_> = ledger
            .keys()
            .filter_map(Place::address)
            .filter(|&address| pool.contains(address))
            .collect();
        let edges = rules.pools.iter().flat_map(|pool| &pool.edges);
        let unusable =
            edges.chain(rules.reserved.keys()).filter(|&&address| pool.contains(address));
        let gone = unusable.chain(&used).collect::<BTreeSet<_>>().len();
        Self {
            used: used.len() as u64,
            free: Some(size(pool).saturating_sub(gone as u128).min(MOST) as u64),
        }
    }
}

/// Its ranges may overlap.
fn size(pool: &AddressPool) -> u128 {
    let mut ranges: Vec<_> =
        pool.ranges.iter().map(|range| (*range.start(), *range.end())).collect();
    ranges.sort();
    let (mut size, mut counted_to) = (0_u128, None);
    for (first, last) in ranges {
        let first = match counted_to {
            Some(end) if end >= last => continue,
            Some(end) if end >= first => number(end) + 1,
            _ => number(first),
        };
        size = size.saturating_add(number(last) - first).saturating_add(1);
        counted_to = Some(last);
    }
    size
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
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
        && !rules.pools.iter().any(|pool| pool.edges.contains(&address))
}
