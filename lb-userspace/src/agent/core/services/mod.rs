//! The Services: which version of each serves ([`versions`]), its plan ([`schedule`]), and which of its
//! frontends are in the kernel ([`installed`]). No step looks at a Service that it does not concern.

mod entry;
mod installed;
mod queue;
mod schedule;
mod versions;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use itertools::Itertools;

use self::queue::{Priority, Queue, Ticket};
pub use self::{
    entry::ServiceEntry,
    schedule::{BatchLimit, Context},
};
use super::set_contains;
use crate::{
    model::{Frontend, Name, Service, Store, changes},
    plan::{FrontendSummary, Quota, Usage},
    policy::Rules,
};

#[derive(Default)]
pub struct Services {
    pub entries: BTreeMap<Name, Box<ServiceEntry>>,
    pub rules: Rules,
    /// What an earlier agent served, and its frontends, until the first objects have been planned.
    inherited: BTreeMap<Name, (Arc<Service>, Quota)>,
    inherited_frontends: BTreeSet<Frontend>,

    /// Indexes of the entries: by [`ServiceEntry::addresses`], by [`ServiceEntry::unserved_at`], and those that
    /// are HTTP pools.
    by_address: BTreeSet<(IpAddr, Name)>,
    unserved: BTreeMap<Name, Vec<IpAddr>>,
    http_pools: BTreeSet<Name>,

    /// What all Services may be charged, and what they are.
    pub ceiling: Usage,
    pub total: Usage,
    has_freed_room: bool,

    queue: Queue,
    /// The batch that the dataplane has been given.
    in_flight: Vec<Name>,
    /// Those that wait for the maps to grow, and those that the kernel has refused.
    waiting: BTreeSet<Name>,
    failed: BTreeSet<Name>,
    installed: BTreeMap<Frontend, Box<FrontendSummary>>,
    /// Frontends that these Services have given up, and when.
    vacated: BTreeMap<(Frontend, Name), Ticket>,

    /// For the core to take: the VIPs that a change has concerned, and whether [`Self::unserved`]
    /// has changed.
    pub dirty_vips: BTreeSet<IpAddr>,
    pub has_new_unserved: bool,
}

impl Services {
    /// With what an earlier agent has saved.
    pub fn new(
        served: BTreeMap<Name, Arc<Service>>,
        mut quotas: BTreeMap<Name, Quota>,
        inherited_frontends: BTreeSet<Frontend>,
        ceiling: Usage,
    ) -> Self {
        let with_quota = |(name, service)| {
            let quota = quotas.remove(&name).unwrap_or_default();
            (name, (service, quota))
        };
        let inherited = served.into_iter().map(with_quota).collect();
        Self { inherited, inherited_frontends, ceiling, ..Self::default() }
    }

    pub fn follow_endpoint_slices(&mut self, before: &Store, store: &Store) {
        for (name, _, slices) in changes(&before.slices, &store.slices) {
            let slices = slices.map_or(&[][..], Vec::as_slice);
            if let Some(entry) = self.entries.get_mut(name).filter(|it| it.slices != slices) {
                entry.slices = slices.to_vec();
                self.mark_dirty(name);
            }
        }
    }

    pub fn mark_dirty(&mut self, name: &Name) {
        let is_new = self.entries.get(name).is_some_and(|entry| self.is_new(name, entry));
        self.queue.push(name, if is_new { Priority::New } else { Priority::Edit });
    }

    /// For a change that is not about any one of these Services.
    pub fn mark_all_dirty(&mut self, is_concerned: fn(&ServiceEntry) -> bool) {
        for (name, entry) in self.entries.iter().filter(|(_, entry)| is_concerned(entry)) {
            let priority = if self.is_new(name, entry) { Priority::New } else { Priority::Cluster };
            self.queue.push(name, priority);
        }
    }

    /// A Service with no frontend in use gets the lowest priority, whatever has changed.
    fn is_new(&self, name: &Name, entry: &ServiceEntry) -> bool {
        let is_in_use =
            |it| self.installed.contains_key(&it) || self.inherited_frontends.contains(&it);
        let mut frontends = entry.served.iter().flat_map(|served| served.policy.frontends());
        self.installed_of(name, entry).next().is_none() && !frontends.any(|(it, _)| is_in_use(it))
    }

    /// Requeues the Services that wait for space in the maps. New ones may not use what an edit has
    /// freed.
    pub fn resume(&mut self, new_ones_too: bool) {
        let is_installed = |name: &Name| {
            self.entries.get(name).is_some_and(|it| self.installed_of(name, it).next().is_some())
        };
        let due = self.waiting.iter().filter(|name| new_ones_too || is_installed(name));
        Vec::from_iter(due.cloned()).iter().for_each(|name| self.mark_dirty(name));
    }

    /// Requeues the Services that were past a ceiling, if others have given some room up.
    pub fn requeue_over_quota(&mut self) {
        if take(&mut self.has_freed_room) {
            self.mark_all_dirty(|entry| entry.shortage.is_some());
        }
    }

    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty() || !self.waiting.is_empty()
    }

    pub fn retry(&mut self) {
        self.resume(true);
        take(&mut self.failed).iter().for_each(|name| self.mark_dirty(name));
    }

    pub fn has_backlog(&self) -> bool {
        self.queue.first().is_some()
    }

    pub fn is_waiting(&self, name: &Name) -> bool {
        self.waiting.contains(name)
    }

    /// Whether the kernel has yet to get the latest about it.
    pub fn is_pending(&self, name: &Name) -> bool {
        self.is_waiting(name) || self.queue.contains(name)
    }

    pub fn has_an_http_pool(&self) -> bool {
        !self.http_pools.is_empty()
    }

    /// The Services that other nodes may serve, and this one does not.
    pub fn unserved(&self) -> impl Iterator<Item = &Name> {
        self.unserved.keys()
    }

    /// How many of those have this address.
    pub fn unserved_at(&self, vip: IpAddr) -> usize {
        let has_it = |name| self.unserved.get(name).is_some_and(|it| it.contains(&vip));
        self.between(vip, vip).filter(|(_, name)| has_it(name)).count()
    }

    /// Whether any Service is served at an address of this subnet.
    pub fn serves_in(&self, subnet: &IpNet) -> bool {
        self.between(subnet.network(), subnet.broadcast()).any(|(address, name)| {
            let served = self.entries.get(name).and_then(|entry| entry.served.as_ref());
            served.is_some_and(|served| served.policy.addresses.contains(address))
        })
    }

    fn between(&self, first: IpAddr, last: IpAddr) -> impl Iterator<Item = &(IpAddr, Name)> {
        self.by_address.range((first, Name::default())..).take_while(move |it| it.0 <= last)
    }

    /// Brings [`Self::by_address`] in line with a Service's entry, and returns the entry.
    fn index_addresses(&mut self, name: &Name) -> Option<&ServiceEntry> {
        let entry = self.entries.get_mut(name)?;
        let policies = entry.wanted.iter().chain(&entry.served).map(|it| &it.policy);
        let granted = entry.grant.iter().flat_map(|grant| &grant.addresses);
        let all = policies.flat_map(|it| &it.addresses).chain(granted).copied();
        let old = std::mem::replace(&mut entry.addresses, all.sorted().dedup().collect());
        if old != entry.addresses {
            old.into_iter().for_each(|it| _ = self.by_address.remove(&(it, name.clone())));
            self.by_address.extend(entry.addresses.iter().map(|&it| (it, name.clone())));
        }
        Some(entry)
    }

    /// Brings all the indexes in line with a Service's entry, or with its absence.
    fn reindex(&mut self, name: &Name) {
        let entry = self.index_addresses(name);
        let is_http = entry.is_some_and(|it| it.served.iter().any(|it| it.policy.http.is_some()));
        let unserved = entry.and_then(ServiceEntry::unserved_at);
        set_contains(&mut self.http_pools, name.clone(), is_http);
        if self.unserved.get(name) != unserved.as_ref() {
            self.dirty_vips.extend(self.unserved.remove(name).iter().chain(&unserved).flatten());
            self.unserved.extend(unserved.map(|addresses| (name.clone(), addresses)));
            self.has_new_unserved = true;
        }
    }
}
