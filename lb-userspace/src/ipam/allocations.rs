//! The ledger while it is being changed, with the indexes that keep one Service's turn short.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::net::Family;

use super::{Reservations, ServiceRequest, Stance};
use crate::{
    model::{AddressPool, Holder, Name, Port, ReservationSpec, Subject},
    policy::Rules,
};

pub struct Allocations<'a> {
    pub rules: &'a Rules,
    pub ledger: Reservations,
    pub claims: BTreeMap<&'a Name, &'a ServiceRequest<'a>>,
    /// The Services whose status has each address.
    pub showing: BTreeMap<IpAddr, Vec<&'a ServiceRequest<'a>>>,
    /// By namespace and key.
    pub sharers: BTreeMap<(&'a str, &'a str), Vec<&'a Name>>,
    /// Given up in this turn. Nobody gets one before that is on record.
    pub released: BTreeSet<Subject>,
    /// By the start of a range: all addresses before this one are taken.
    pub cursors: BTreeMap<IpAddr, IpAddr>,
    held: BTreeMap<Name, BTreeSet<Subject>>,
}

impl<'a> Allocations<'a> {
    pub fn open(claims: &'a [ServiceRequest<'a>], ledger: &Reservations, rules: &'a Rules) -> Self {
        let mut books = Self {
            rules,
            ledger: ledger.clone(),
            claims: claims.iter().map(|claim| (claim.name, claim)).collect(),
            showing: BTreeMap::new(),
            sharers: BTreeMap::new(),
            released: BTreeSet::new(),
            cursors: BTreeMap::new(),
            held: BTreeMap::new(),
        };
        for claim in claims {
            for &address in claim.shown {
                books.showing.entry(address).or_default().push(claim);
            }
            for key in &claim.request.sharing {
                books.sharers.entry((&claim.name.namespace, key)).or_default().push(claim.name);
            }
        }
        for (place, terms) in ledger {
            for (name, _) in terms.holders() {
                books.held.entry(name).or_default().insert(place.clone());
            }
        }
        books
    }

    pub fn close(mut self) -> Reservations {
        for (place, terms) in &mut self.ledger {
            if let Subject::Address(address) = place
                && let Some(pool) = self.rules.pools.iter().find(|pool| pool.contains(*address))
            {
                terms.pool.clone_from(&pool.name);
            }
        }
        self.ledger
    }

    pub fn places_of(&self, service: &Name) -> Vec<Subject> {
        self.held.get(service).into_iter().flatten().cloned().collect()
    }

    pub fn address_of(&self, service: &Name, family: Family) -> Option<IpAddr> {
        self.held.get(service)?.iter().find(|place| place.family() == Some(family))?.address()
    }

    pub fn pools_at(&self, place: &Subject) -> Vec<&'a AddressPool> {
        let is_at = |pool: &&AddressPool| match place {
            Subject::Address(address) => pool.contains(*address),
            Subject::Nodes(_) => {
                pool.is_of_nodes()
                    && self.ledger.get(place).is_some_and(|terms| terms.pool == pool.name)
            }
        };
        self.rules.pools.iter().map(|pool| &**pool).filter(is_at).collect()
    }

    pub fn is_internal(&self, place: &Subject) -> bool {
        let pools = self.pools_at(place);
        !pools.is_empty() && pools.iter().all(|pool| pool.internal)
    }

    pub fn holder(&mut self, place: &Subject, service: &Name) -> Option<&mut Holder> {
        self.ledger.get_mut(place)?.services.iter_mut().find(|holder| holder.name == service.name)
    }

    /// Who else has a port there. All Services on the nodes' addresses count as sharing one.
    pub fn rival_for(&self, port: Port, place: &Subject, service: &Name) -> Option<Name> {
        let all_on_nodes =
            self.ledger.range(Subject::Nodes(Name::default())..).map(|(_, terms)| terms);
        let neighbours: Vec<_> = match place {
            Subject::Address(_) => self.ledger.get(place).into_iter().collect(),
            Subject::Nodes(_) => all_on_nodes.collect(),
        };
        let mut holders = neighbours.into_iter().flat_map(ReservationSpec::holders);
        holders
            .find(|(name, holder)| name != service && holder.ports.contains(&port))
            .map(|(name, _)| name)
    }

    pub fn take(&mut self, place: &Subject, claim: &ServiceRequest) -> &mut ReservationSpec {
        let ServiceRequest { name, request, .. } = *claim;
        self.held.entry(name.clone()).or_default().insert(place.clone());
        let terms = self.ledger.entry(place.clone()).or_default();
        terms.namespace = name.namespace.to_string();
        terms.permanent &= request.keep != Some(false);
        terms.services.retain(|holder| holder.name != name.name);
        terms.services.push(Holder {
            name: name.name.to_string(),
            ports: request.ports.clone(),
            keep: request.keep == Some(true),
            internal: request.internal,
            asked: request.asked.clone(),
        });
        terms
    }

    /// The reservation goes with its last Service, unless it is to be kept.
    pub fn release(&mut self, place: &Subject, service: &Name) {
        let is_kept = self.holder(place, service).is_some_and(|holder| holder.keep);
        self.held.entry(service.clone()).or_default().remove(place);
        let Some(terms) = self.ledger.get_mut(place) else { return };
        terms.services.retain(|holder| holder.name != service.name);
        if terms.services.is_empty() {
            self.released.insert(place.clone());
            if !(is_kept || terms.permanent) || place.address().is_none() {
                self.ledger.remove(place);
            }
        } else {
            // The wish must outlive the sharers too.
            terms.permanent |= is_kept;
        }
    }

    /// Gives up all that a Service may no longer have, whether or not it will get something else.
    pub fn shed(&mut self, claim: &ServiceRequest) {
        let ServiceRequest { name, stance, request, .. } = *claim;
        let mut places = self.places_of(name);
        // A move may have been cut short, or two leaders may each have given it one.
        places.sort_by_cached_key(|place| {
            let is_as_asked = |holder: &mut Holder| {
                holder.asked == request.asked && holder.internal == request.internal
            };
            let is_named =
                request.addresses.values().any(|&(_, named)| place.address() == Some(named));
            let is_shown = place.address().is_some_and(|address| claim.shown.contains(&address));
            // The note is written just before the status.
            let is_noted = request.former.is_some() && request.former == place.address();
            let is_as_asked = self.holder(place, name).is_some_and(is_as_asked);
            Reverse((is_named, is_as_asked, is_shown, is_noted))
        });
        let mut kept: Vec<Subject> = Vec::new();
        for place in places {
            let is_internal = self.is_internal(&place);
            if let Some(terms) = self.ledger.get_mut(&place) {
                terms.permanent &= request.keep != Some(false);
            }
            let Some(holder) = self.holder(&place, name) else { continue };
            // One that has vanished or cannot be read says nothing, and its last word stands.
            if !request.ports.is_empty() {
                holder.keep = request.keep == Some(true);
            }
            holder.internal |= request.internal && is_internal;
            let is_exposed = request.internal && !holder.internal;
            let is_wanted = match stance {
                Stance::Leaves | Stance::Foreign => false,
                Stance::Refused => true,
                Stance::Asks => {
                    holder.ports.retain(|port| request.ports.contains(port));
                    place.family().is_none_or(|family| request.families.contains(&family))
                }
            };
            let is_second =
                |first: &Subject| first.family().zip(place.family()).is_none_or(|(a, b)| a == b);
            if is_wanted && !is_exposed && !kept.iter().any(is_second) {
                kept.push(place);
            } else {
                self.release(&place, name);
            }
        }
    }
}
