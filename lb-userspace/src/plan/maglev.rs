//! Builds the consistent tables that map a bucket to a backend (Maglev: Eisenbud et al., NSDI
//! 2016).
//!
//! Every node and every release must build the same table from the same addresses, so nothing here
//! may change what it computes.

use std::{iter::repeat_with, net::SocketAddr};

use lb_common::wire::hash::Hasher;

pub const MAX_BACKENDS: usize = 4096;

/// The table's size for a number of backends.
///
/// A hundred buckets or so for each keep the shares within a percent and the side effects of a
/// change small. The steps are few, because crossing one moves most buckets.
pub fn size_for(backends: usize) -> usize {
    match backends {
        0 => 0,
        1..=16 => 1 << 11,
        17..=128 => 1 << 14,
        _ => 1 << 17,
    }
}

/// A backend, and its weight. That must not be zero.
pub type Weighted = (SocketAddr, u16);

/// Each bucket's index into `backends`, whose order does not matter.
///
/// Ports only tell apart backends that share an address, so a client that is hashed by address
/// meets the same pod on every port of a Service.
pub fn build(backends: &[Weighted]) -> Vec<u16> {
    const FREE: u16 = u16::MAX;

    let size = size_for(backends.len());
    let mut order: Vec<_> = (0..FREE).zip(backends).collect();
    order.sort_unstable_by_key(|&(_, backend)| backend);
    let mut turns: Vec<_> = order
        .chunk_by(|(_, (a, _)), (_, (b, _))| a.ip() == b.ip())
        .flat_map(|same_address| (0..).zip(same_address))
        .map(|(ordinal, &(index, (backend, _)))| (index, preferences(backend, ordinal, size)))
        .collect();
    let round = round(order.iter().map(|&(_, &(_, weight))| weight));

    let mut table = vec![FREE; size];
    for &turn in round.iter().cycle().take(size) {
        let (index, preferences) = &mut turns[usize::from(turn)];
        if let Some(bucket) = preferences.find(|&bucket| table[bucket] == FREE) {
            table[bucket] = *index;
        }
    }
    table
}

/// One round of turns: each index as often as its weight asks, and as evenly spaced as can be.
pub fn round(weights: impl Iterator<Item = u16> + Clone) -> Vec<u16> {
    fn divisor(a: u16, b: u16) -> u16 {
        if b == 0 { a } else { divisor(b, a % b) }
    }

    let unit = weights.clone().fold(0, divisor).max(1);
    let turns_of = |(index, weight): (u16, u16)| {
        let count = u32::from(weight / unit);
        (0..count).map(move |turn| ((turn << 16) / count, index))
    };
    let mut turns: Vec<_> = (0..).zip(weights).flat_map(turns_of).collect();
    turns.sort_unstable();
    turns.into_iter().map(|(_, index)| index).collect()
}

/// The order in which one backend wants the buckets.
///
/// An odd stride visits every bucket of a table whose size is a power of two, but in step with
/// other backends in its low bits. The shift and the odd factor, both reversible, break that.
fn preferences(backend: &SocketAddr, ordinal: u64, size: usize) -> impl Iterator<Item = usize> {
    let identity = Hasher::default().addr(&backend.ip().into()).word(ordinal);
    let key = |number| identity.word(number).finish() >> 32;
    let (mut position, stride, scramble) = (key(1), key(2) | 1, key(3) | 1);
    let (mask, shift) = (size as u64 - 1, size.trailing_zeros() / 2);
    repeat_with(move || {
        position = (position + stride) & mask;
        (((position ^ (position >> shift)) * scramble) & mask) as usize
    })
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::{collection::btree_set, prelude::*};

    use super::*;

    /// Up to 100 backends: scattered IPv6 addresses, or neighbours as a CNI hands them out.
    fn backends(least: usize) -> impl Strategy<Value = Vec<SocketAddr>> {
        let pod = (0..4u8, any::<u8>()).prop_map(|(node, pod)| IpAddr::from([10, 244, node, pod]));
        let scattered = any::<[u8; 16]>().prop_map(IpAddr::from);
        prop_oneof![btree_set(pod, least..=100), btree_set(scattered, least..=100)].prop_map(
            |addresses| addresses.into_iter().map(|address| (address, 8080).into()).collect(),
        )
    }

    fn build(backends: &[SocketAddr]) -> Vec<u16> {
        super::build(&backends.iter().map(|&backend| (backend, 1)).collect::<Vec<_>>())
    }

    fn named(backends: &[SocketAddr]) -> Vec<SocketAddr> {
        build(backends).into_iter().map(|index| backends[usize::from(index)]).collect()
    }

    proptest! {
        #[test]
        fn each_backend_gets_its_share_within_5_percent(backends in backends(1)) {
            let table = build(&backends);
            let mut counts = vec![0.0; backends.len()];
            table.iter().for_each(|&index| counts[usize::from(index)] += 1.0);
            let share = table.len() as f64 / backends.len() as f64;
            prop_assert!(counts.iter().all(|count: &f64| (count / share - 1.0).abs() < 0.05), "{counts:?}");
        }

        #[test]
        fn the_order_of_input_does_not_matter(
            (sorted, shuffled) in backends(1).prop_flat_map(|list| (Just(list.clone()), Just(list).prop_shuffle()))
        ) {
            prop_assert!(named(&sorted) == named(&shuffled));
        }

        #[test]
        fn ports_do_not_matter(backends in backends(1)) {
            let elsewhere: Vec<_> = backends.iter().map(|backend| (backend.ip(), 53).into()).collect();
            prop_assert!(build(&backends) == build(&elsewhere));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn removing_a_backend_moves_under_3_percent_of_the_others_buckets(backends in backends(2)) {
            let count = backends.len();
            prop_assume!(size_for(count) == size_for(count - 1));
            let before = named(&backends);
            let moved = |gone: usize| {
                let after = named(&[&backends[..gone], &backends[gone + 1..]].concat());
                let others: Vec<_> = before.iter().zip(after).filter(|(old, _)| **old != backends[gone]).collect();
                others.iter().filter(|(old, new)| *old != new).count() as f64 / others.len() as f64
            };
            let average = (0..count).map(moved).sum::<f64>() / count as f64;
            prop_assert!(average < 0.03, "{average} with {count} backends");
        }
    }

    #[test]
    fn weights_set_the_shares_and_spread_the_turns() {
        assert_eq!(round([6, 2, 4].into_iter()), [0, 1, 2, 0, 2, 0]);
        let backends =
            [(1, 256), (2, 1), (3, 128)].map(|(n, weight)| (([10, 0, 0, n], 80).into(), weight));
        let table = super::build(&backends);
        let counts =
            [0, 1, 2].map(|backend| table.iter().filter(|&&index| index == backend).count());
        assert_eq!(counts, [1361, 6, 681]);
    }

    #[test]
    fn the_size_changes_at_two_steps_only() {
        let steps: Vec<_> =
            (2..=MAX_BACKENDS).filter(|&n| size_for(n) != size_for(n - 1)).collect();
        assert_eq!(steps, [17, 129]);
    }

    #[test]
    fn backends_that_share_an_address_get_a_share_each() {
        let table = build(&["10.0.0.1:80".parse().unwrap(), "10.0.0.1:81".parse().unwrap()]);
        assert_eq!(table.iter().filter(|&&index| index == 0).count(), table.len() / 2);
    }

    /// A change here sends flows to other backends in a cluster of mixed releases.
    #[test]
    fn golden() {
        let digest = |count: u8| {
            let backends: Vec<_> = (0..count).map(|n| ([10, 244, n % 3, n], 80).into()).collect();
            let bytes: Vec<_> =
                build(&backends).iter().flat_map(|index| index.to_be_bytes()).collect();
            blake3::hash(&bytes).to_hex()[..12].to_owned()
        };
        assert_eq!([3, 100, 200].map(digest), ["56ffd14023ef", "863f45d27f6a", "8bcc07693eec"]);
    }
}
