//! The reservations during one allocation pass, with indexes that keep each Service's step short.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::net::Family;

use super::{Phase, Reservations, ServiceRequest};
use crate::{
    model::{AddressPool, Holder, Name, Port, ReservationSpec, Subject},
    policy::Rules,
};

pub struct Allocations<'a> {
    pub rules: &'a Rules,
    pub reservations: Reservations,
    pub services: BTreeMap<&'a Name, &'a ServiceRequest<'a>>,
    /// The Services whose status has each address.
    pub by_status_address: BTreeMap<IpAddr, Vec<&'a ServiceRequest<'a>>>,
    /// The Services that may share an address, by namespace and sharing key.
    pub sharers: BTreeMap<(&'a str, &'a str), Vec<&'a Name>>,
    /// Released in this pass. No Service gets one before the release has been written.
    pub released: BTreeSet<Subject>,
    /// By the start of a range: all addresses before this one are taken.
    pub cursors: BTreeMap<IpAddr, IpAddr>,
    held: BTreeMap<Name, BTreeSet<Subject>>,
}

impl<'a> Allocations<'a> {
    pub fn new(
        services: &'a [ServiceRequest<'a>],
        current: &Reservations,
        rules: &'a Rules,
    ) -> Self {
        let mut new = Self {
            rules,
            reservations: current.clone(),
            services: services.iter().map(|service| (service.name, service)).collect(),
            by_status_address: BTreeMap::new(),
            sharers: BTreeMap::new(),
            released: BTreeSet::new(),
            cursors: BTreeMap::new(),
            held: BTreeMap::new(),
        };
        for service in services {
            for &address in service.in_status {
                new.by_status_address.entry(address).or_default().push(service);
            }
            for key in &service.request.sharing {
                new.sharers.entry((&service.name.namespace, key)).or_default().push(service.name);
            }
        }
        for (subject, spec) in current {
            for name in spec.holder_names() {
                new.held.entry(name).or_default().insert(subject.clone());
            }
        }
        new
    }

    pub fn subjects_of(&self, name: &Name) -> Vec<Subject> {
        self.held.get(name).into_iter().flatten().cloned().collect()
    }

    pub fn address_of(&self, name: &Name, family: Family) -> Option<IpAddr> {
        self.held.get(name)?.iter().find(|subject| subject.family() == Some(family))?.address()
    }

    pub fn pools_at(&self, subject: &Subject) -> Vec<&'a AddressPool> {
        let is_at = |pool: &&AddressPool| match subject {
            Subject::Address(address) => pool.contains(*address),
            Subject::Nodes(_) => {
                pool.is_of_nodes()
                    && self.reservations.get(subject).is_some_and(|spec| spec.pool == pool.name)
            }
        };
        self.rules.pools.iter().map(|pool| &**pool).filter(is_at).collect()
    }

    pub fn is_internal(&self, subject: &Subject) -> bool {
        let pools = self.pools_at(subject);
        !pools.is_empty() && pools.iter().all(|pool| pool.internal)
    }

    pub fn holder(&mut self, subject: &Subject, name: &Name) -> Option<&mut Holder> {
        let spec = self.reservations.get_mut(subject)?;
        spec.services.iter_mut().find(|holder| holder.name == name.name)
    }

    /// Another Service that has the port there. The nodes' addresses count as one.
    pub fn port_holder(&self, port: Port, subject: &Subject, name: &Name) -> Option<Name> {
        let neighbours = match subject {
            Subject::Address(_) => self.reservations.range(subject.clone()..=subject.clone()),
            Subject::Nodes(_) => self.reservations.range(Subject::Nodes(Name::default())..),
        };
        let holders = neighbours.flat_map(|(_, spec)| spec.holders());
        holders.filter(|(_, it)| it.ports.contains(&port)).map(|it| it.0).find(|it| it != name)
    }

    pub fn take(&mut self, subject: &Subject, service: &ServiceRequest) -> &mut ReservationSpec {
        let ServiceRequest { name, request, .. } = *service;
        self.held.entry(name.clone()).or_default().insert(subject.clone());
        let spec = self.reservations.entry(subject.clone()).or_default();
        spec.namespace = name.namespace.to_string();
        spec.permanent &= request.keep != Some(false);
        spec.services.retain(|holder| holder.name != name.name);
        spec.services.push(Holder {
            name: name.name.to_string(),
            ports: request.ports.clone(),
            keep: request.keep == Some(true),
            internal: request.internal,
            asked: request.asked.clone(),
        });
        spec
    }

    /// The reservation goes with its last Service, unless it is to be kept.
    pub fn release(&mut self, subject: &Subject, name: &Name) {
        let is_kept = self.holder(subject, name).is_some_and(|holder| holder.keep);
        self.held.entry(name.clone()).or_default().remove(subject);
        let Some(spec) = self.reservations.get_mut(subject) else { return };
        spec.services.retain(|holder| holder.name != name.name);
        if spec.services.is_empty() {
            self.released.insert(subject.clone());
            if !(is_kept || spec.permanent) || subject.address().is_none() {
                self.reservations.remove(subject);
            }
        } else {
            // The request to keep the address must outlive the other sharers too.
            spec.permanent |= is_kept;
        }
    }

    /// Releases all that a Service may no longer have, whether or not it will get something else.
    pub fn release_unwanted(&mut self, service: &ServiceRequest) {
        let ServiceRequest { name, phase, request, .. } = *service;
        let mut subjects = self.subjects_of(name);
        // A move may have been cut short, or two leaders may each have given it one.
        subjects.sort_by_cached_key(|subject| {
            let is_as_asked = |holder: &mut Holder| {
                holder.asked == request.asked && holder.internal == request.internal
            };
            let is_named =
                request.addresses.values().any(|&(_, named)| subject.address() == Some(named));
            let is_in_status = subject.address().is_some_and(|it| service.in_status.contains(&it));
            // The address annotation is written just before the status.
            let is_annotated = request.previous.is_some() && request.previous == subject.address();
            let is_as_asked = self.holder(subject, name).is_some_and(is_as_asked);
            Reverse((is_named, is_as_asked, is_in_status, is_annotated))
        });
        let mut kept: Vec<Subject> = Vec::new();
        for subject in subjects {
            let is_internal = self.is_internal(&subject);
            if let Some(spec) = self.reservations.get_mut(&subject) {
                spec.permanent &= request.keep != Some(false);
            }
            let Some(holder) = self.holder(&subject, name) else { continue };
            // A Service that has vanished or cannot be read keeps its last setting.
            if !request.ports.is_empty() {
                holder.keep = request.keep == Some(true);
            }
            holder.internal |= request.internal && is_internal;
            let is_exposed = request.internal && !holder.internal;
            let is_wanted = match phase {
                Phase::Releasing | Phase::Unmanaged => false,
                Phase::Refused => true,
                Phase::Active => {
                    holder.ports.retain(|port| request.ports.contains(port));
                    subject.family().is_none_or(|family| request.families.contains(&family))
                }
            };
            let is_second =
                |first: &Subject| first.family().zip(subject.family()).is_none_or(|(a, b)| a == b);
            if is_wanted && !is_exposed && !kept.iter().any(is_second) {
                kept.push(subject);
            } else {
                self.release(&subject, name);
            }
        }
    }
}
