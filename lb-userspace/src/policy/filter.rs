//! Works out whom each of a Service's frontends admits. Ports that admit the same clients share one
//! set of ranges, here and in the kernel.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    iter,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use lb_common::net::{Addr, Family};

use super::{Policy, limits, service::intersection};
use crate::model::{Frontend, Protocol};

/// The clients that a frontend admits. It is compared by its digest, in constant time.
#[derive(Clone, Debug, Eq)]
pub struct Filter(Arc<([u8; 32], BTreeSet<IpNet>)>);

impl Filter {
    pub fn new(ranges: BTreeSet<IpNet>) -> Self {
        let bytes =
            |range: &IpNet| Addr::from(range.addr()).v6().into_iter().chain([range.prefix_len()]);
        let digest = blake3::hash(&Vec::from_iter(ranges.iter().flat_map(bytes)));
        Self(Arc::new((digest.into(), ranges)))
    }

    pub fn ranges(&self) -> &BTreeSet<IpNet> {
        &self.0.1
    }

    pub fn is_closed(&self) -> bool {
        self.ranges().is_empty()
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        lies_in(self.ranges(), client.into())
    }

    /// Whether it admits all that `other` does.
    fn covers(&self, other: &Self) -> bool {
        let merged = || IpNet::aggregate(&Vec::from_iter(self.ranges().iter().copied()));
        self == other || {
            let merged = BTreeSet::from_iter(merged());
            other.ranges().iter().all(|&range| lies_in(&merged, range))
        }
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl PartialOrd for Filter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Filter {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.0.cmp(&other.0.0)
    }
}

pub(super) fn lies_in(ranges: &BTreeSet<IpNet>, range: IpNet) -> bool {
    iter::successors(Some(range), IpNet::supernet).any(|outer| ranges.contains(&outer))
}

/// The filter of each port in each family. One that has none admits everyone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filters(BTreeMap<(Family, Protocol, u16), Filter>);

impl Filters {
    /// The filters of `policy`, narrowed to the clients that a `later` version admits too. `None`
    /// if they are past a limit.
    pub fn of(policy: &Policy, later: Option<&Policy>) -> Option<Self> {
        let versions = || iter::once(policy).chain(later).filter(|it| it.is_filtered());
        if versions().next().is_none() {
            return Some(Self::default());
        }
        if versions().flat_map(|it| &it.source_ranges).any(|it| it.len() > limits::SOURCE_RANGES) {
            return None;
        }
        let (mut filters, mut known) = (BTreeMap::new(), BTreeMap::new());
        let (mut distinct, mut ranges) = (BTreeSet::new(), 0);
        for (frontend, _) in policy.frontends() {
            let rules = Vec::from_iter(versions().map(|it| it.rules_for(frontend)));
            let filter = known.entry((Family::of(frontend.address), rules)).or_insert_with(|| {
                let admitted = versions().filter_map(|it| it.admitted(frontend));
                Filter::new(admitted.reduce(|a, b| intersection(&a, &b)).unwrap_or_default())
            });
            if distinct.insert(filter.clone()) {
                ranges += filter.ranges().len();
            }
            if ranges > limits::FILTER_RANGES {
                return None;
            }
            filters.insert(key(frontend), filter.clone());
        }
        Some(Self(filters))
    }

    /// Filters that admit nobody to any port of `policy`.
    pub fn closing(policy: &Policy) -> Self {
        let closed = Filter::new(BTreeSet::new());
        Self(policy.frontends().map(|(frontend, _)| (key(frontend), closed.clone())).collect())
    }

    pub fn get(&self, frontend: Frontend) -> Option<&Filter> {
        self.0.get(&key(frontend))
    }

    /// How many ranges the kernel has to hold for them.
    pub fn range_count(&self) -> usize {
        BTreeSet::from_iter(self.0.values()).into_iter().map(|it| it.ranges().len()).sum()
    }

    /// A frontend of `policy` that they open to a client whom the `earlier` ones kept out.
    pub fn widening(&self, earlier: &Self, policy: &Policy) -> Option<Frontend> {
        let mut compared = BTreeSet::new();
        policy.frontends().map(|(frontend, _)| frontend).find(|&frontend| {
            match (earlier.get(frontend), self.get(frontend)) {
                (Some(old), Some(new)) => compared.insert((old, new)) && !old.covers(new),
                (old, _) => old.is_some(),
            }
        })
    }
}

fn key(frontend: Frontend) -> (Family, Protocol, u16) {
    (Family::of(frontend.address), frontend.protocol, frontend.port)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ServicePort;

    fn policy(ranges: Option<&[&str]>) -> Policy {
        let port = |port| ServicePort { name: String::new(), protocol: Protocol::Tcp, port };
        Policy {
            addresses: vec![[192, 0, 2, 200].into()],
            ports: (1..=100).map(port).collect(),
            source_ranges: ranges.map(|all| all.iter().map(|it| it.parse().unwrap()).collect()),
            ..Policy::default()
        }
    }

    fn filters(ranges: Option<&[&str]>) -> Filters {
        Filters::of(&policy(ranges), None).unwrap()
    }

    #[test]
    fn ports_that_admit_the_same_clients_count_once() {
        assert_eq!(filters(Some(&["10.0.0.0/8", "11.0.0.0/24"])).range_count(), 2);
        assert_eq!(filters(None).range_count(), 0);
    }

    #[test]
    fn only_a_new_client_makes_an_edit_a_widening() {
        let widens = |old, new| filters(new).widening(&filters(old), &policy(None)).is_some();
        let (halves, whole) = (&["10.0.0.0/9", "10.128.0.0/9"][..], &["10.0.0.0/8"][..]);
        assert!(!widens(Some(halves), Some(whole)));
        assert!(!widens(Some(whole), Some(&halves[..1])));
        assert!(!widens(None, Some(whole)));
        assert!(widens(Some(&halves[..1]), Some(whole)));
        assert!(widens(Some(whole), None));
    }

    #[test]
    fn a_later_version_narrows_an_earlier_one_and_never_widens_it() {
        let (wide, narrow) = (Some(&["10.0.0.0/8"][..]), Some(&["10.1.0.0/16"][..]));
        let both = |earlier, later| Filters::of(&policy(earlier), Some(&policy(later))).unwrap();
        for (earlier, later) in [(None, narrow), (wide, narrow), (narrow, wide), (narrow, None)] {
            assert_eq!(both(earlier, later), filters(narrow));
        }
    }
}
