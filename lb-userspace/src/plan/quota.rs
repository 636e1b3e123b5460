//! Shares the kernel's maps out among the Services.
//!
//! A Service is charged by its manifest and its number of endpoints, and never by their health. So
//! it can always fail over, and replace any endpoint, within what it holds. Only growth needs room:
//! a new Service gets all that it asks for or nothing, and one that is being served keeps what it
//! has and follows every other edit.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::{Add, Sub},
    sync::Arc,
};

use lb_common::{
    maps::{
        Backend,
        table::{Line, bucket_lines, slot_lines},
    },
    net::Family,
};
use serde::{Deserialize, Serialize};

use super::maglev;
use crate::{
    model::{Endpoint, EndpointSlice, Frontend},
    policy::{Balancing, Filters, Policy, Rules, limits},
};

/// So many of each Service's ranges are not charged, so that a short filter always has room.
const FREE_RANGES: usize = 64;

/// An amount of each thing that Services take in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub frontends: usize,
    pub backends: usize,
    pub table_bytes: usize,
    pub ranges: usize,
}

impl Usage {
    /// What all Services together may take, unless flags say otherwise.
    pub const CEILING: Self =
        Self { frontends: 1 << 17, backends: 1 << 19, table_bytes: 512 << 20, ranges: 1 << 20 };

    fn zip(self, other: Self, each: fn(usize, usize) -> usize) -> Self {
        Self {
            frontends: each(self.frontends, other.frontends),
            backends: each(self.backends, other.backends),
            table_bytes: each(self.table_bytes, other.table_bytes),
            ranges: each(self.ranges, other.ranges),
        }
    }

    pub fn is_within(self, limit: Self) -> bool {
        self - limit == Self::default()
    }

    /// Of so many `frontends`, with so many `backends` among them.
    pub fn of_frontends(frontends: usize, backends: usize) -> Self {
        // A Service that has lost its last endpoint must be able to get another.
        let backends = backends.max(frontends);
        let each = backends.div_ceil(frontends.max(1));
        let lines = slot_lines::<Backend>(each) + bucket_lines(each, maglev::size_for(each));
        Self { frontends, backends, table_bytes: frontends * lines * size_of::<Line>(), ranges: 0 }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, usize::saturating_add)
    }
}

/// No amount goes below zero.
impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, usize::saturating_sub)
    }
}

/// What a Service holds, and may keep however full the maps are.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Quota {
    pub usage: Usage,
    /// If it has been cut down, the endpoints that it has kept.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub endpoints: BTreeSet<IpAddr>,
}

/// All that a Service is planned from.
#[derive(Clone)]
pub struct PlanInput<'a> {
    pub policy: Cow<'a, Policy>,
    pub filters: Cow<'a, Filters>,
    pub slices: Cow<'a, [Arc<EndpointSlice>]>,
}

/// Where a Service stands as it asks.
pub struct Account {
    pub ceiling: Usage,
    /// What all Services take, this one included.
    pub total: Usage,
    pub held: Usage,
}

impl Account {
    fn allowance(&self) -> Usage {
        let share = Usage { backends: limits::BACKENDS, ..self.ceiling };
        let room = self.ceiling - (self.total - self.held);
        room.zip(share, usize::min).zip(self.held, usize::max)
    }

    /// Why it cannot have all that is `wanted`, and what to do about that.
    pub fn shortage(&self, wanted: Usage) -> Option<String> {
        let (excess, Usage { frontends, backends, table_bytes, ranges }) =
            (wanted - self.allowance(), self.ceiling);
        let no_room = |what, advice| format!("there is no room for more than {what}; {advice}");
        Some(if excess.backends > 0 && wanted.backends > limits::BACKENDS {
            format!(
                "its frontends have {} backends together, over the limit of {} for one Service; split it",
                wanted.backends,
                limits::BACKENDS
            )
        } else if excess.frontends > 0 {
            no_room(format!("{frontends} frontends"), "raise --max-frontends")
        } else if excess.ranges > 0 {
            no_room(format!("{ranges} source ranges of all Services together"), "merge some")
        } else if excess.backends > 0 {
            no_room(format!("{backends} backends"), "raise --max-backends")
        } else if excess.table_bytes > 0 {
            no_room(format!("{} MiB of tables", table_bytes >> 20), "raise --table-memory")
        } else {
            return None;
        })
    }
}

impl PlanInput<'_> {
    /// Its charge. Tables that the datapath manages to share are charged all the same.
    pub fn usage(&self, rules: &Rules) -> Usage {
        let policy = &*self.policy;
        let is_stateful = policy.affinity.is_some()
            || policy.connection_limit.is_some()
            || !matches!(policy.balancing, Balancing::Hash(_));
        let nodes = rules.nodes.len().max(1);
        // The nodes that choose and their total, and the listeners.
        let helpers =
            usize::from(is_stateful) * (nodes + 1) + usize::from(policy.http.is_some()) * nodes;
        let of_family = |family| {
            let addresses = policy.addresses.iter().filter(|&&it| Family::of(it) == family);
            let has_a_stand_in = addresses.clone().any(|&address| rules.is_node_address(address));
            let addresses = addresses.count() + usize::from(has_a_stand_in);
            let ports = policy.ports.len();
            let slices = self.slices.iter().filter(|slice| slice.family == family);
            let endpoints: usize =
                slices.map(|it| it.ports.len().min(ports) * it.endpoints.len()).sum();
            let backends = endpoints.max(ports) + ports * helpers;
            Usage::of_frontends(addresses * ports, addresses * backends)
        };
        let usage = of_family(Family::V4) + of_family(Family::V6);
        Usage {
            table_bytes: usage.table_bytes << usize::from(is_stateful || policy.local),
            ranges: self.filters.range_count().saturating_sub(FREE_RANGES),
            ..usage
        }
    }

    /// Cuts a Service that is being served down to what it may have. It keeps as many ports and
    /// addresses as the frontends that it `holds` have, and the endpoints of the highest `rank`. A
    /// filter that has no room closes it.
    pub fn fit<R: Ord>(
        mut self,
        account: &Account,
        rules: &Rules,
        holds: &[Frontend],
        rank: impl Fn(&Endpoint) -> R,
    ) -> Self {
        let allowance = account.allowance();
        if self.usage(rules).ranges > allowance.ranges {
            self.filters = Cow::Owned(Filters::closing(&self.policy));
        }
        let fits = |input: &PlanInput| input.usage(rules).is_within(allowance);
        // No held frontend loses an endpoint for the sake of a new one.
        if !fits(&self) {
            let (addresses, ports): (BTreeSet<_>, BTreeSet<_>) =
                holds.iter().map(|it| (it.address, (it.protocol, it.port))).unzip();
            let policy = self.policy.to_mut();
            policy.addresses.sort_by_key(|address| !addresses.contains(address));
            policy.addresses.truncate(addresses.len());
            policy.ports.sort_by_key(|port| !ports.contains(&(port.protocol, port.port)));
            policy.ports.truncate(ports.len());
        }
        if fits(&self) {
            return self;
        }

        let positions = positions(&self.slices, rank);
        let with = |count: usize| {
            let cut = |slice: &Arc<EndpointSlice>| {
                let mut slice = EndpointSlice::clone(slice);
                slice.endpoints.retain(|endpoint| positions[&endpoint.address] < count);
                Arc::new(slice)
            };
            PlanInput {
                policy: Cow::Borrowed(&*self.policy),
                filters: Cow::Borrowed(&*self.filters),
                slices: self.slices.iter().map(cut).collect(),
            }
        };
        let counts = Vec::from_iter(1..=positions.len());
        let most = counts.partition_point(|&count| fits(&with(count)));
        self.slices = with(most.max(1)).slices.into_owned().into();
        self
    }
}

/// Each address's position among those of its family, from the highest `rank` down.
fn positions<R: Ord>(
    slices: &[Arc<EndpointSlice>],
    rank: impl Fn(&Endpoint) -> R,
) -> BTreeMap<IpAddr, usize> {
    let mut endpoints = Vec::from_iter(slices.iter().flat_map(|slice| &slice.endpoints));
    endpoints.sort_by_cached_key(|it| (std::cmp::Reverse(rank(it)), it.address));
    let (mut positions, mut counts) = (BTreeMap::new(), [0; 2]);
    for Endpoint { address, .. } in endpoints {
        let count = &mut counts[Family::of(*address).index()];
        positions.entry(*address).or_insert_with(|| std::mem::replace(count, *count + 1));
    }
    positions
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Name, Protocol, ServicePort};

    /// With the ports from 1 on, the endpoints from 10.244.0.1 on, and so many source ranges.
    fn spec(ports: u16, endpoints: u8, ranges: u16) -> PlanInput<'static> {
        let port = |port| ServicePort { name: format!("p{port}"), protocol: Protocol::Tcp, port };
        let range = |n: u16| format!("11.{}.{}.0/25", n >> 8, n & 255).parse().unwrap();
        let policy = Policy {
            addresses: vec![[192, 0, 2, 200].into()],
            ports: (1..=ports).map(port).collect(),
            source_ranges: (ranges > 0).then(|| (0..ranges).map(range).collect()),
            ..Policy::default()
        };
        let endpoint = |n| Endpoint {
            address: [10, 244, 0, n].into(),
            node: None,
            name: None,
            ready: true,
            serving: true,
            terminating: false,
        };
        let slice = EndpointSlice {
            service: Name::default(),
            family: Family::V4,
            ports: policy.ports.clone(),
            endpoints: (1..=endpoints).map(endpoint).collect(),
        };
        let filters = Cow::Owned(Filters::of(&policy, None).unwrap());
        PlanInput { policy: Cow::Owned(policy), filters, slices: vec![slice.into()].into() }
    }

    fn usage(spec: &PlanInput) -> Usage {
        spec.usage(&Rules::default())
    }

    /// That of a Service with two ports and three endpoints, when no room at all is left.
    fn full() -> Account {
        Account { ceiling: Usage::CEILING, total: Usage::CEILING, held: usage(&spec(2, 3, 0)) }
    }

    fn fitted(spec: PlanInput) -> PlanInput {
        let holds = Vec::from_iter(self::spec(2, 3, 0).policy.frontends().map(|(it, _)| it));
        spec.fit(&full(), &Rules::default(), &holds, |it| it.address)
    }

    #[test]
    fn with_no_room_left_a_service_can_still_change_within_what_it_holds() {
        for edit in [spec(2, 3, 0), spec(1, 6, 0), spec(2, 0, 0), spec(2, 3, 64)] {
            assert_eq!(full().shortage(usage(&edit)), None);
        }
        let newcomer = Account { held: Usage::default(), ..full() };
        assert!(newcomer.shortage(usage(&spec(1, 0, 0))).unwrap().contains("--max-frontends"));
    }

    #[test]
    fn one_that_grows_past_the_room_keeps_its_ports_and_its_best_endpoints() {
        let fitted = fitted(spec(5, 9, 10));
        assert!(fitted.policy.ports.iter().map(|it| it.port).eq([1, 2]));
        let kept = fitted.slices[0].endpoints.iter().map(|it| it.address);
        assert!(kept.eq([7, 8, 9].map(|n| IpAddr::from([10, 244, 0, n]))));
        assert_eq!(fitted.filters.range_count(), 10);
    }

    #[test]
    fn a_filter_that_has_no_room_closes_its_service() {
        let wanted = spec(2, 3, 65);
        assert!(full().shortage(usage(&wanted)).unwrap().contains("1048576 source ranges"));
        let PlanInput { policy, filters, .. } = fitted(wanted);
        let closed = policy.frontends().filter(|(it, _)| filters.get(*it).unwrap().is_closed());
        assert_eq!(closed.count(), 2);
    }

    #[test]
    fn no_service_takes_more_than_its_share_of_the_backends() {
        let empty = Account { total: Usage::default(), held: Usage::default(), ..full() };
        assert_eq!(empty.shortage(usage(&spec(1024, 128, 0))), None);
        let shortage = empty.shortage(usage(&spec(1025, 128, 0))).unwrap();
        assert!(shortage.contains("131200 backends together, over the limit of 131072"));
    }
}
