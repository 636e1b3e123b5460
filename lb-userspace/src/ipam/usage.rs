//! Counts a pool's addresses.

use std::{collections::BTreeSet, net::IpAddr};

use itertools::Itertools;
use lb_common::net::Addr;

use super::Reservations;
use crate::{
    model::{AddressPool, Subject},
    policy::Rules,
};

/// The most that every reader of JSON can hold exactly.
const MAX_JSON_INTEGER: u128 = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub used: u64,
    /// `None` for the nodes' addresses, which do not run out.
    pub free: Option<u64>,
}

impl Usage {
    pub fn of(pool: &AddressPool, reservations: &Reservations, rules: &Rules) -> Self {
        if pool.is_of_nodes() {
            let users = reservations
                .iter()
                .filter(|(subject, spec)| subject.address().is_none() && spec.pool == pool.name);
            return Self { used: users.count() as u64, free: None };
        }
        let reserved = reservations.keys().filter_map(Subject::address);
        let used: BTreeSet<_> = reserved.filter(|&address| pool.contains(address)).collect();
        let subnet_addresses = rules.pools.iter().flat_map(|pool| &pool.subnet_addresses);
        let unusable = subnet_addresses
            .chain(rules.reserved.keys())
            .filter(|&&address| pool.contains(address));
        let gone = unusable.chain(&used).collect::<BTreeSet<_>>().len();
        let free = size(pool).saturating_sub(gone as u128).min(MAX_JSON_INTEGER);
        Self { used: used.len() as u64, free: Some(free as u64) }
    }
}

/// A pool's ranges may overlap.
fn size(pool: &AddressPool) -> u128 {
    let ranges = pool.ranges.iter().map(|range| (*range.start(), *range.end())).sorted();
    let disjoint = ranges.coalesce(|(first, end), (start, last)| {
        if start <= end { Ok((first, end.max(last))) } else { Err(((first, end), (start, last))) }
    });
    let number = |address: IpAddr| u128::from_be_bytes(Addr::from(address).v6());
    let sizes = disjoint.map(|(first, last)| (number(last) - number(first)).saturating_add(1));
    sizes.fold(0, u128::saturating_add)
}
