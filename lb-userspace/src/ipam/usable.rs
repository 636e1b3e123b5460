//! Which of a pool's addresses can be given.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::IpNet;

use crate::policy::Rules;

/// Loopback, link-local, multicast and the like, which a wide CIDR may include.
pub fn non_host_ranges() -> impl Iterator<Item = RangeInclusive<IpAddr>> {
    let v4 = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"];
    let v6 = ["::/8", "fe80::/10", "ff00::/8"];
    let ranges = v4.into_iter().chain(v6).flat_map(str::parse::<IpNet>);
    ranges.map(|range| range.network()..=range.broadcast())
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

#[cfg(test)]
mod tests {
    #[test]
    fn every_non_host_range_parses() {
        assert_eq!(super::non_host_ranges().count(), 7);
    }
}
