//! Finds the address of one family that a Service could have.

use std::net::IpAddr;

use lb_common::net::Family;

use super::{
    Failure, Reason, ServiceRequest, Stance,
    allocations::Allocations,
    usable::{NO_HOSTS, after, is_usable},
};
use crate::{
    model::{AddressPool, Subject},
    policy::{self, Pools},
};

impl<'a> Allocations<'a> {
    /// In this order: the one that it asks for, the one that it had, a sharer's, or a free one.
    pub fn offer(&mut self, claim: &ServiceRequest, family: Family) -> Result<IpAddr, Failure> {
        let request = claim.request;
        if let Some((key, address)) = request.addresses.get(&family) {
            let explained =
                |trouble: Failure| trouble.reason.because(format!("{key}: {}", trouble.message));
            return self.check(claim, *address).map_err(explained);
        }
        if let Pools::Missing(problem) = &request.pools {
            return Err(Reason::NoPool.because(problem));
        }
        if self.address_of(claim.name, family).is_none()
            && let Some(former) = self.former(claim, family)?
        {
            return Ok(former);
        }
        let keys = request.sharing.iter().map(|key| (claim.name.namespace.as_str(), key.as_str()));
        let sharers = keys.filter_map(|key| self.sharers.get(&key)).flatten();
        let mut shared = sharers
            .filter(|&&name| name != claim.name)
            .filter_map(|name| self.address_of(name, family));
        match shared.find(|&address| Some(address) != self.address_of(claim.name, family)) {
            Some(address) => self.check_unasked(claim, address),
            None => self.first_free(claim, family),
        }
    }

    /// A Service that another balancer served is not renumbered just because a pool is late.
    fn former(&self, claim: &ServiceRequest, family: Family) -> Result<Option<IpAddr>, Failure> {
        let is_candidate = |address: &IpAddr| {
            Family::of(*address) == family && !self.rules.is_node_address(*address)
        };
        match claim.shown.iter().copied().find(is_candidate).map(|shown| (shown, self.check_unasked(claim, shown))) {
            Some((_, Ok(address))) => Ok(Some(address)),
            Some((shown, Err(trouble))) if claim.is_inherited && !claim.request.is_deliberate => {
                Err(Reason::InheritedAddress.because(format!(
                    "it has {shown} from another balancer and cannot keep it: {}. To take another address \
                     instead, ask for one, or name a pool in the annotation penstock.dev/pool",
                    trouble.message
                )))
            }
            _ => Ok(claim.request.former.filter(is_candidate).and_then(|former| self.check_unasked(claim, former).ok())),
        }
    }

    /// One that it did not name must also lie in the pools that it did.
    fn check_unasked(&self, claim: &ServiceRequest, address: IpAddr) -> Result<IpAddr, Failure> {
        self.check(claim, address)?;
        if self.is_as_named(claim, &Subject::Address(address)) {
            return Ok(address);
        }
        let problem = format!(
            "{address} lies outside the pool that the Service names; name the same one as its sharers do, or add the address to it"
        );
        Err(Reason::AddressNotAllowed.because(problem))
    }

    pub fn is_as_named(&self, claim: &ServiceRequest, place: &Subject) -> bool {
        match &claim.request.pools {
            Pools::Automatic => true,
            Pools::Named(names) => {
                self.pools_at(place).iter().any(|pool| names.contains(&pool.name))
            }
            Pools::Missing(_) => false,
        }
    }

    fn check(&self, claim: &ServiceRequest, address: IpAddr) -> Result<IpAddr, Failure> {
        self.check_pools(claim, address)
            .map_err(|problem| Reason::AddressNotAllowed.because(problem))?;
        self.check_holders(claim, address)
            .map_err(|problem| Reason::AddressTaken.because(problem))?;
        for &port in &claim.request.ports {
            self.check_port(claim, &Subject::Address(address), port, None)?;
        }
        Ok(address)
    }

    /// Where pools overlap, each has its say.
    pub fn check_pools(&self, claim: &ServiceRequest, address: IpAddr) -> Result<(), String> {
        if let Some(whose) = self.rules.reserved.get(&address) {
            return Err(format!(
                "{address} is {whose}; choose another, or use a pool with spec.nodeAddresses"
            ));
        }
        let (pools, namespace) = (self.pools_at(&Subject::Address(address)), &claim.name.namespace);
        if let Some(closed) = pools.iter().find(|pool| !pool.is_open_to(namespace)) {
            return Err(policy::closed_pool(address, closed, namespace));
        }
        if let Some(public) = pools.iter().find(|pool| claim.request.internal && !pool.internal) {
            return Err(format!(
                "the Service is to be internal, but {address} lies in the public AddressPool {}; choose one from an internal pool",
                public.name
            ));
        }
        if pools.is_empty() { Err(policy::outside_the_pools(address, self.rules)) } else { Ok(()) }
    }

    fn check_holders(&self, claim: &ServiceRequest, address: IpAddr) -> Result<(), String> {
        let place = Subject::Address(address);
        let terms = self.ledger.get(&place);
        let holders: Vec<_> =
            terms.iter().flat_map(|terms| terms.holders()).map(|(name, _)| name).collect();
        if let Some(terms) = terms.filter(|terms| terms.namespace != claim.name.namespace) {
            let whose = holders
                .first()
                .map_or(format!("namespace {}", terms.namespace), |name| format!("Service {name}"));
            return Err(format!(
                "{address} belongs to {whose}, and no other namespace can have it; choose another"
            ));
        }
        let shares = |name| {
            self.claims
                .get(name)
                .is_some_and(|holder| !holder.request.sharing.is_disjoint(&claim.request.sharing))
        };
        if let Some(first) = holders.first().filter(|_| !holders.iter().any(shares)) {
            return Err(format!(
                "{address} belongs to Service {first}; choose another, or give both the same annotation penstock.dev/sharing-key"
            ));
        }
        // Two Services that shared it under another balancer both show it, and may go on sharing.
        let blocks = |other: &&&ServiceRequest| {
            let came_together = claim.shown.contains(&address) && other.stance != Stance::Foreign;
            other.name != claim.name && !holders.contains(other.name) && !came_together
        };
        let mut others = self.showing.get(&address).into_iter().flatten();
        if let Some(other) = others.find(blocks).filter(|_| holders.is_empty()) {
            let other = other.name;
            return Err(format!("{address} is in the status of Service {other}; choose another"));
        }
        if self.released.contains(&place) {
            return Err(format!("{address} is just being released"));
        }
        Ok(())
    }

    /// The pools that it may take an address from without naming one, or why there is none.
    pub fn eligible_pools(&self, claim: &ServiceRequest) -> Result<Vec<&'a AddressPool>, Failure> {
        let (request, namespace) = (claim.request, &claim.name.namespace);
        let mut pools: Vec<_> = self.rules.pools.iter().map(|pool| &**pool).collect();
        let mut narrow = |is_fit: &dyn Fn(&AddressPool) -> bool, problem: &str| {
            pools.retain(|pool| is_fit(pool));
            if pools.is_empty() { Err(Reason::NoPool.because(problem)) } else { Ok(()) }
        };
        match &request.pools {
            Pools::Missing(problem) => narrow(&|_| false, problem)?,
            Pools::Named(names) => {
                let named = Vec::from_iter(names.clone()).join(" and ");
                let public = format!(
                    "the Service is to be internal, but AddressPool {named} is public; name an internal one"
                );
                let closed = format!(
                    "AddressPool {named} is closed to namespace {namespace}; add that to its spec.namespaces"
                );
                narrow(
                    &|it| names.contains(&it.name) && (it.internal || !request.internal),
                    &public,
                )?;
                narrow(&|pool| pool.is_open_to(namespace), &closed)?;
            }
            Pools::Automatic => {
                let kind = if request.internal { "internal" } else { "public" };
                let how = if request.internal { " with `internal: true`" } else { "" };
                let none = format!("there is no {kind} AddressPool; create one{how}");
                let closed = format!(
                    "no {kind} AddressPool is open to namespace {namespace}; add that to the spec.namespaces of one"
                );
                let manual = format!(
                    "no {kind} AddressPool is automatic; name one in the annotation penstock.dev/pool"
                );
                narrow(&|pool| pool.internal == request.internal, &none)?;
                narrow(&|pool| pool.is_open_to(namespace), &closed)?;
                narrow(&|pool| pool.automatic, &manual)?;
            }
        }
        Ok(pools)
    }

    fn first_free(&mut self, claim: &ServiceRequest, family: Family) -> Result<IpAddr, Failure> {
        let eligible = self.eligible_pools(claim)?;
        let in_family = |pool: &&'a AddressPool| {
            pool.ranges.iter().filter(move |range| Family::of(*range.start()) == family)
        };
        let is_barred = |pool: &&AddressPool| match claim.request.pools {
            Pools::Automatic => !eligible.contains(pool),
            _ => {
                !pool.is_open_to(&claim.name.namespace)
                    || (claim.request.internal && !pool.internal)
            }
        };
        let others = self.rules.pools.iter().map(|pool| &**pool).filter(is_barred);
        let barred: Vec<_> = others.flat_map(|pool| pool.ranges.clone()).chain(NO_HOSTS).collect();

        for range in eligible.iter().flat_map(in_family) {
            let cursor = self.cursors.entry(*range.start()).or_insert(*range.start());
            while let Some(next) =
                after(*cursor).filter(|_| self.ledger.contains_key(&Subject::Address(*cursor)))
            {
                *cursor = next;
            }
            let mut candidate = Some(*cursor);
            while let Some(address) = candidate.filter(|address| range.contains(address)) {
                // An IPv6 range is too long to walk through.
                let skipped = barred.iter().find(|barred| barred.contains(&address));
                if skipped.is_none() && self.is_free(address) {
                    return Ok(address);
                }
                candidate = after(skipped.map_or(address, |barred| *barred.end()));
            }
        }
        let version = if family == Family::V4 { "IPv4" } else { "IPv6" };
        let full = eligible.iter().filter(|pool| in_family(pool).next().is_some());
        let full: Vec<_> = full.map(|pool| pool.name.as_str()).collect();
        Err(if full.is_empty() {
            Reason::NoPool.because(format!(
                "no AddressPool that the Service may use has {version} addresses; add some to one"
            ))
        } else {
            Reason::PoolFull.because(format!(
                "AddressPool {} has no free {version} address; add some, or delete an AddressReservation that has no Service",
                full.join(" and ")
            ))
        })
    }

    fn is_free(&self, address: IpAddr) -> bool {
        let place = Subject::Address(address);
        is_usable(address, self.rules)
            && !self.ledger.contains_key(&place)
            && !self.released.contains(&place)
            && !self.showing.contains_key(&address)
    }
}
