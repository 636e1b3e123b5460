//! Decides which version of each Service serves.

use std::{collections::BTreeSet, mem::replace, net::IpAddr, sync::Arc};

use itertools::Itertools;
use tracing::{info, warn};

use super::{ServiceEntry, Services, entry::Served};
use crate::{
    model::{Name, Service, Store, changes},
    policy::{self, Candidate, Effect, Filters, Policy, Rules, ServiceVerdict, Version},
};

impl Services {
    /// Follows a change of the store or of the rules, but for the EndpointSlices.
    pub fn select_versions(&mut self, before: &Store, store: &Store, rules: Rules) {
        let reserved = replace(&mut self.rules, rules).differences(&self.rules);
        let mut names = Vec::from_iter(changes(&before.services, &store.services).map(|it| it.0));
        names.extend(changes(&before.grants, &store.grants).map(|it| it.0));
        if reserved.as_ref().is_none_or(|reserved| !reserved.is_empty()) {
            let is_concerned = |name: &&Name| {
                let both = reserved.as_ref().zip(self.entries.get(name));
                both.is_none_or(|(reserved, entry)| entry.depends_on(reserved))
            };
            names.extend(store.services.keys().filter(is_concerned));
        }
        if names.is_empty() {
            return self.inherited.clear();
        }

        let lenient = self.rules.lenient();
        // A Service may get a frontend at an address that another one leaves.
        let mut addresses = BTreeSet::new();
        let (mut evaluated, mut edited, mut earlier) = (Vec::new(), Vec::new(), Vec::new());
        for name in BTreeSet::from_iter(names) {
            addresses.extend(self.entries.get(name).into_iter().flat_map(|it| &it.addresses));
            let Some(service) = store.services.get(name) else {
                self.remove(name);
                continue;
            };
            let (is_edited, filters) = self.evaluate(name, service, store, &lenient);
            addresses.extend(self.index_addresses(name).into_iter().flat_map(|it| &it.addresses));
            evaluated.push(name);
            edited.extend(is_edited.then_some(name));
            earlier.extend(filters.map(|filters| (name, filters)));
        }
        self.inherited.clear();

        let changed = self.settle_clashes(self.neighbours(&evaluated, addresses), edited);
        let others = changed.iter().filter(|name| evaluated.binary_search(name).is_err());
        for name in evaluated.iter().copied().chain(others) {
            self.reindex(name);
            self.mark_dirty(name);
        }
        for (name, earlier) in earlier {
            let served = self.entries.get(name).and_then(|entry| entry.served.as_ref());
            if let Some(frontend) = served.and_then(|it| it.filters.widening(&earlier, &it.policy))
            {
                warn!("Service {name}: an edit widens who may connect to {frontend}");
            }
        }
    }

    /// Judges a Service's latest version, and its last good one again. Returns whether the former
    /// comes to anything new, and the filters that were in force.
    fn evaluate(
        &mut self,
        name: &Name,
        service: &Arc<Service>,
        store: &Store,
        lenient: &Rules,
    ) -> (bool, Option<Arc<Filters>>) {
        let grant = store.grant(name);
        let keep = |service: Arc<Service>, latest: Option<&Policy>| {
            let policy = policy::evaluate(&service, grant, lenient).policy?;
            Some(Served::new(service, policy, latest))
        };
        let entry = self.entries.entry(name.clone()).or_insert_with(|| {
            let (earlier, quota) = self.inherited.remove(name).unzip();
            let (served, quota) =
                (earlier.and_then(|it| keep(it, None)), quota.unwrap_or_default());
            self.total = self.total + quota.usage;
            let slices = store.slices.get(name).cloned().unwrap_or_default();
            Box::new(ServiceEntry { served, quota, slices, ..ServiceEntry::default() })
        });
        let evaluation = policy::evaluate(service, grant, &self.rules);
        let is_edited = evaluation.policy.as_ref() != entry.wanted.as_ref().map(|it| &*it.policy)
            || evaluation.findings != entry.own_findings;
        let filters = entry.served.as_ref().map(|served| served.filters.clone());
        let latest = evaluation.policy.as_ref().or(evaluation.refused.as_deref());
        entry.served = entry.served.take().and_then(|served| keep(served.service, latest));
        let exposes =
            |served: &mut Served| evaluation.is_exposed_by(&served.policy, grant, &self.rules);
        if entry.served.take_if(exposes).is_some() {
            warn!("Service {name} is to be internal, so its public version is withdrawn");
        }
        entry.grant = store.grants.get(name).cloned();
        entry.wanted = evaluation.policy.map(|it| Served::new(service.clone(), it, None));
        (entry.own_findings, entry.deny_all_reason) =
            (evaluation.findings, evaluation.deny_all_reason);
        (is_edited, filters)
    }

    fn remove(&mut self, name: &Name) {
        let Some(gone) = self.entries.remove(name) else { return };
        info!("Service {name} is gone");
        gone.addresses.iter().for_each(|&it| _ = self.by_address.remove(&(it, name.clone())));
        self.vacate(name, &gone.plan);
        (self.total, self.has_freed_room) = (self.total - gone.quota.usage, true);
        self.reindex(name);
        self.mark_dirty(name);
    }

    /// These Services, those at these addresses, and all that share an address with any of those.
    fn neighbours(&self, names: &[&Name], mut addresses: BTreeSet<IpAddr>) -> BTreeSet<Name> {
        let mut found = BTreeSet::from_iter(names.iter().copied().cloned());
        let mut unvisited = Vec::from_iter(addresses.iter().copied());
        while let Some(address) = unvisited.pop().filter(|_| found.len() < self.entries.len()) {
            for (_, name) in self.between(address, address) {
                if found.insert(name.clone()) {
                    let own = self.entries[name].addresses.iter();
                    unvisited.extend(own.filter(|&&address| addresses.insert(address)));
                }
            }
        }
        found
    }

    /// Returns the Services that serve another version now.
    fn settle_clashes(&mut self, names: BTreeSet<Name>, edited: Vec<&Name>) -> Vec<Name> {
        let (mut changed, mut news) = (Vec::new(), BTreeSet::from_iter(edited));
        // One that gives its last good version up may free a frontend for an earlier one.
        loop {
            let candidate = |name| {
                let ServiceEntry { wanted, served, .. } = &*self.entries[name];
                let [wanted, current] =
                    [wanted, served].map(|it| it.as_ref().map(|it| &*it.policy));
                Candidate { name, wanted, current }
            };
            let settlements = policy::settle_clashes(&Vec::from_iter(names.iter().map(candidate)));
            let changed_before = changed.len();
            for (name, settlement) in names.iter().zip(settlements) {
                let Some(entry) = self.entries.get_mut(name) else { continue };
                let served = match settlement.version {
                    Version::Wanted => entry.wanted.clone(),
                    Version::Current => entry.served.clone(),
                    Version::Nothing => None,
                };
                if replace(&mut entry.clash, settlement.clash) != entry.clash {
                    news.insert(name);
                }
                if replace(&mut entry.served, served) != entry.served {
                    changed.push(name.clone());
                }
            }
            let has_a_clash = |name| self.entries[name].clash.is_some();
            if changed.len() == changed_before || !names.iter().any(has_a_clash) {
                break;
            }
        }
        news.into_iter().for_each(|name| log(name, &self.entries[name]));
        changed
    }
}

impl ServiceEntry {
    /// Whether it matters to this Service who has these addresses. A refused one may have asked for any.
    fn depends_on(&self, reserved: &BTreeSet<IpAddr>) -> bool {
        self.wanted.is_none() || self.addresses.iter().any(|address| reserved.contains(address))
    }
}

/// Whether it has room is decided later, and logged then.
fn log(name: &Name, entry: &ServiceEntry) {
    const SHOWN: usize = 8;

    let findings = || entry.own_findings.iter().chain(&entry.clash);
    for finding in findings().filter(|finding| finding.effect != Effect::Honoured) {
        warn!("Service {name}: {finding}");
    }
    match (&entry.served, ServiceVerdict::of(findings())) {
        (None, _) => warn!("Service {name} is not served"),
        (Some(_), ServiceVerdict::Refused) => {
            warn!("Service {name} keeps serving its last good version")
        }
        (Some(served), _) => {
            let mut frontends = served.policy.frontends().map(|(frontend, _)| frontend);
            let shown = frontends.by_ref().take(SHOWN).join(", ");
            match frontends.count() {
                0 => info!("Service {name} is to be served at {shown}"),
                more => info!("Service {name} is to be served at {shown}, and {more} more"),
            }
        }
    }
}
