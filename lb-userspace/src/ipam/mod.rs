//! Decides which Service has which address. Nothing here does I/O.
//!
//! The reservations are its only state: given its own result, it changes nothing. A Service loses
//! an address only by an edit of its own, and gets the new one before it gives up the old.

mod allocations;
mod assign;
mod node_addresses;
mod select;
#[cfg(test)]
mod tests;
mod usage;

use std::{collections::BTreeMap, net::IpAddr};

use self::allocations::Allocations;
pub use self::usage::Usage;
use crate::{
    model::{Grant, Name, ReservationSpec, Subject},
    policy::{AddressRequest, Rules},
};

/// All the reservations.
pub type Reservations = BTreeMap<Subject, ReservationSpec>;

/// A Service, as far as addresses go.
#[derive(Clone, Copy)]
pub struct ServiceRequest<'a> {
    pub name: &'a Name,
    pub phase: Phase,
    pub request: &'a AddressRequest,
    /// The addresses in its status.
    pub in_status: &'a [IpAddr],
    /// Another balancer put them there.
    pub is_inherited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    Active,
    /// Its manifest is refused. It keeps what its last good version has, and gets nothing more.
    Refused,
    /// It is deleted, or no longer ours.
    Releasing,
    /// It is another balancer's.
    #[default]
    Unmanaged,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Allocation {
    pub reservations: Reservations,
    pub assignments: BTreeMap<Name, Assignment>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub grant: Grant,
    /// Why the Service lacks an address or a port.
    pub error: Option<Error>,
    pub warnings: Vec<String>,
}

/// The `message` says what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub reason: Reason,
    pub message: String,
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Scripts read these names in a Service's condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// An annotation or a field of the Service is refused.
    Refused,
    NoPool,
    PoolFull,
    /// The address lies outside the pools that the Service may use, or is a node's.
    AddressNotAllowed,
    AddressTaken,
    PortTaken,
    /// Another balancer gave the Service an address that it cannot keep.
    InheritedAddress,
    NoNodes,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { reason: self, message: message.into() }
    }
}

/// `services` come oldest first. A holder that is not among them is left as it is.
pub fn allocate(services: &[ServiceRequest], current: &Reservations, rules: &Rules) -> Allocation {
    let mut allocations = Allocations::new(services, current, rules);
    // All release before any allocates, so that two Services can swap ports.
    services.iter().for_each(|service| allocations.release_unwanted(service));

    // An address that is in use or asked for must not go to a Service that would take anything.
    let mut active = Vec::from_iter(services.iter().filter(|it| it.phase == Phase::Active));
    active.sort_by_key(|ServiceRequest { in_status, request, .. }| {
        (in_status.is_empty(), request.addresses.is_empty(), request.previous.is_none())
    });
    let assignments = active.into_iter().map(|it| (it.name.clone(), allocations.assign(it)));
    let mut assignments = BTreeMap::from_iter(assignments);

    let mut reservations = allocations.reservations;
    for (subject, spec) in &mut reservations {
        if let Subject::Address(address) = subject
            && let Some(pool) = rules.pools.iter().find(|pool| pool.contains(*address))
        {
            spec.pool.clone_from(&pool.name);
        }
        for (name, holder) in spec.holders() {
            assignments.entry(name).or_default().grant.add(subject, spec, holder);
        }
    }
    Allocation { reservations, assignments }
}
