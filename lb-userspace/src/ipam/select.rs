//! Finds the address of one family that a Service could have.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::IpNet;
use itertools::Itertools;
use lb_common::net::Family;

use super::{Error, Phase, Reason, Result, ServiceRequest, allocations::Allocations};
use crate::{
    model::{AddressPool, Subject},
    policy::{self, PoolChoice},
};

impl<'a> Allocations<'a> {
    /// In this order: the one that it asks for, the one that it had, a sharer's, or a free one.
    pub fn find_address(&mut self, service: &ServiceRequest, family: Family) -> Result<IpAddr> {
        let request = service.request;
        if let Some((key, address)) = request.addresses.get(&family) {
            let explained = |Error { reason, message }| reason.because(format!("{key}: {message}"));
            return self.check(service, *address).map_err(explained);
        }
        if let PoolChoice::Missing(problem) = &request.pools {
            return Err(Reason::NoPool.because(problem));
        }
        let own = self.address_of(service.name, family);
        if own.is_none()
            && let Some(previous) = self.previous(service, family)?
        {
            return Ok(previous);
        }
        let keys = request.sharing.iter().map(|key| (&*service.name.namespace, key.as_str()));
        let sharers = keys.filter_map(|key| self.sharers.get(&key)).flatten();
        let mut shared = sharers.filter_map(|name| self.address_of(name, family));
        match shared.find(|&address| Some(address) != own) {
            Some(address) => self.check_implicit(service, address),
            None => self.first_free(service, family),
        }
    }

    /// A Service that another balancer served is not renumbered just because a pool is late.
    fn previous(&self, service: &ServiceRequest, family: Family) -> Result<Option<IpAddr>> {
        let is_candidate =
            |&it: &IpAddr| Family::of(it) == family && !self.rules.is_node_address(it);
        if let Some(address) = service.in_status.iter().copied().find(is_candidate) {
            let Err(Error { message, .. }) = self.check_implicit(service, address) else {
                return Ok(Some(address));
            };
            if service.is_inherited && !service.request.has_own_pool_key {
                return Err(Reason::InheritedAddress.because(format!(
                    "it has {address} from another balancer and cannot keep it: {message}. To take another \
                     address instead, ask for one, or name a pool in the annotation penstock.dev/pool"
                )));
            }
        }
        let annotated = service.request.previous.filter(is_candidate);
        Ok(annotated.and_then(|address| self.check_implicit(service, address).ok()))
    }

    /// An address that the Service did not ask for must lie in the pools that it names.
    fn check_implicit(&self, service: &ServiceRequest, address: IpAddr) -> Result<IpAddr> {
        self.check(service, address)?;
        if self.is_in_named_pool(service, &Subject::Address(address)) {
            return Ok(address);
        }
        Err(Reason::AddressNotAllowed.because(format!(
            "{address} lies outside the pool that the Service names; name the same one as its sharers do, or add the address to it"
        )))
    }

    pub fn is_in_named_pool(&self, service: &ServiceRequest, subject: &Subject) -> bool {
        match &service.request.pools {
            PoolChoice::Automatic => true,
            PoolChoice::Named(names) => {
                self.pools_at(subject).iter().any(|pool| names.contains(&pool.name))
            }
            PoolChoice::Missing(_) => false,
        }
    }

    fn check(&self, service: &ServiceRequest, address: IpAddr) -> Result<IpAddr> {
        self.check_pools(service, address).map_err(|it| Reason::AddressNotAllowed.because(it))?;
        self.check_holders(service, address).map_err(|it| Reason::AddressTaken.because(it))?;
        for &port in &service.request.ports {
            self.check_port(service, &Subject::Address(address), port, None)?;
        }
        Ok(address)
    }

    /// Where pools overlap, each must allow the address.
    pub fn check_pools(&self, service: &ServiceRequest, address: IpAddr) -> Result<(), String> {
        if let Some(whose) = self.rules.reserved.get(&address) {
            return Err(format!(
                "{address} is {whose}; choose another, or use a pool with spec.nodeAddresses"
            ));
        }
        let (pools, namespace) =
            (self.pools_at(&Subject::Address(address)), &service.name.namespace);
        if let Some(closed) = pools.iter().find(|pool| !pool.is_open_to(namespace)) {
            return Err(policy::closed_pool_problem(address, closed, namespace));
        }
        if let Some(public) = pools.iter().find(|pool| service.request.internal && !pool.internal) {
            return Err(format!(
                "the Service is to be internal, but {address} lies in the public AddressPool {}; choose one from an internal pool",
                public.name
            ));
        }
        if pools.is_empty() { Err(policy::no_pool_problem(address, self.rules)) } else { Ok(()) }
    }

    fn check_holders(&self, service: &ServiceRequest, address: IpAddr) -> Result<(), String> {
        let subject = Subject::Address(address);
        let spec = self.reservations.get(&subject);
        let holders: Vec<_> = spec.iter().flat_map(|spec| spec.holder_names()).collect();
        if let Some(spec) = spec.filter(|spec| spec.namespace != service.name.namespace) {
            let namespace = format!("namespace {}", spec.namespace);
            let whose = holders.first().map_or(namespace, |name| format!("Service {name}"));
            return Err(format!(
                "{address} belongs to {whose}, and no other namespace can have it; choose another"
            ));
        }
        let mut requests = holders.iter().filter_map(|name| Some(self.services.get(name)?.request));
        let shares = requests.any(|held| !held.sharing.is_disjoint(&service.request.sharing));
        if let Some(first) = holders.first().filter(|_| !shares) {
            return Err(format!(
                "{address} belongs to Service {first}; choose another, or give both the same annotation penstock.dev/sharing-key"
            ));
        }
        // Two Services that shared it under another balancer both show it, and may go on sharing.
        let blocks = |other: &&&ServiceRequest| {
            let came_together =
                service.in_status.contains(&address) && other.phase != Phase::Unmanaged;
            other.name != service.name && !holders.contains(other.name) && !came_together
        };
        let mut others = self.by_status_address.get(&address).into_iter().flatten();
        if let Some(other) = others.find(blocks).filter(|_| holders.is_empty()) {
            let other = other.name;
            return Err(format!("{address} is in the status of Service {other}; choose another"));
        }
        if self.released.contains(&subject) {
            return Err(format!("{address} is just being released"));
        }
        Ok(())
    }

    /// The pools that it may take an address from without naming one, or why there is none.
    pub fn eligible_pools(&self, service: &ServiceRequest) -> Result<Vec<&'a AddressPool>> {
        let (request, namespace) = (service.request, &service.name.namespace);
        let mut pools: Vec<_> = self.rules.pools.iter().map(|pool| &**pool).collect();
        let mut narrow = |is_fit: &dyn Fn(&AddressPool) -> bool, problem: &str| {
            pools.retain(|pool| is_fit(pool));
            if pools.is_empty() { Err(Reason::NoPool.because(problem)) } else { Ok(()) }
        };
        match &request.pools {
            PoolChoice::Missing(problem) => narrow(&|_| false, problem)?,
            PoolChoice::Named(names) => {
                let named = names.iter().join(" and ");
                let public = format!(
                    "the Service is to be internal, but AddressPool {named} is public; name an internal one"
                );
                let closed = format!(
                    "AddressPool {named} is closed to namespace {namespace}; add that to its spec.namespaces"
                );
                narrow(&|pool| names.contains(&pool.name), &public)?;
                narrow(&|pool| pool.internal || !request.internal, &public)?;
                narrow(&|pool| pool.is_open_to(namespace), &closed)?;
            }
            PoolChoice::Automatic => {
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

    fn first_free(&mut self, service: &ServiceRequest, family: Family) -> Result<IpAddr> {
        let eligible = self.eligible_pools(service)?;
        let in_family = |pool: &&'a AddressPool| {
            pool.ranges.iter().filter(move |range| Family::of(*range.start()) == family)
        };
        let ServiceRequest { name, request, .. } = *service;
        let is_excluded = |pool: &&AddressPool| match request.pools {
            PoolChoice::Automatic => !eligible.contains(pool),
            _ => !pool.is_open_to(&name.namespace) || (request.internal && !pool.internal),
        };
        let others = self.rules.pools.iter().map(|pool| &**pool).filter(is_excluded);
        let excluded: Vec<_> =
            others.flat_map(|pool| pool.ranges.clone()).chain(non_host_ranges()).collect();

        for range in eligible.iter().flat_map(in_family) {
            let cursor = self.cursors.entry(*range.start()).or_insert(*range.start());
            while let Some(next) = after(*cursor)
                .filter(|_| self.reservations.contains_key(&Subject::Address(*cursor)))
            {
                *cursor = next;
            }
            let mut candidate = Some(*cursor);
            while let Some(address) = candidate.filter(|address| range.contains(address)) {
                // An IPv6 range is too long to walk through.
                let skipped = excluded.iter().find(|excluded| excluded.contains(&address));
                if skipped.is_none() && self.is_free(address) {
                    return Ok(address);
                }
                candidate = after(skipped.map_or(address, |excluded| *excluded.end()));
            }
        }
        let version = if family == Family::V4 { "IPv4" } else { "IPv6" };
        let full = eligible.iter().filter(|pool| in_family(pool).next().is_some());
        let full = full.map(|pool| &pool.name).join(" and ");
        Err(if full.is_empty() {
            Reason::NoPool.because(format!(
                "no AddressPool that the Service may use has {version} addresses; add some to one"
            ))
        } else {
            Reason::PoolFull.because(format!(
                "AddressPool {full} has no free {version} address; add some, or delete an AddressReservation that has no Service"
            ))
        })
    }

    /// Whether an address of a pool may go to a Service that did not ask for it.
    fn is_free(&self, address: IpAddr) -> bool {
        let subject = Subject::Address(address);
        !self.rules.reserved.contains_key(&address)
            && !self.rules.pools.iter().any(|pool| pool.subnet_addresses.contains(&address))
            && !self.reservations.contains_key(&subject)
            && !self.released.contains(&subject)
            && !self.by_status_address.contains_key(&address)
    }
}

/// Loopback, link-local, multicast and the like, which a wide CIDR may include.
fn non_host_ranges() -> impl Iterator<Item = RangeInclusive<IpAddr>> {
    let v4 = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"];
    let v6 = ["::/8", "fe80::/10", "ff00::/8"];
    let ranges = v4.into_iter().chain(v6).flat_map(str::parse::<IpNet>);
    ranges.map(|range| range.network()..=range.broadcast())
}

fn after(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().checked_add(1)?).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().checked_add(1)?).into(),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_non_host_range_parses() {
        assert_eq!(super::non_host_ranges().count(), 7);
    }
}
