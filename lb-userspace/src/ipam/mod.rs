//! Decides which Service has which address. Nothing here does I/O.
//!
//! The reservations are its whole memory: given its own result, it changes nothing. A Service loses
//! an address only by an edit of its own, and gets the new one before it gives up the old.

mod allocations;
mod offer;
mod on_nodes;
mod settle;
#[cfg(test)]
mod tests;
mod usable;
mod usage;

use std::{collections::BTreeMap, net::IpAddr};

use self::allocations::Allocations;
pub use self::usage::Usage;
use crate::{
    model::{Grant, Name, ReservationSpec, Subject},
    policy::{Request, Rules},
};

/// All the reservations.
pub type Reservations = BTreeMap<Subject, ReservationSpec>;

/// A Service, as far as addresses go.
#[derive(Clone, Copy)]
pub struct ServiceRequest<'a> {
    pub name: &'a Name,
    pub stance: Stance,
    pub request: &'a Request,
    /// The addresses in its status.
    pub shown: &'a [IpAddr],
    /// Another balancer put them there.
    pub is_inherited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stance {
    Asks,
    /// It keeps what it has, for its last good version, and gets nothing more.
    Refused,
    /// It is deleted, or no longer ours.
    Leaves,
    /// It is another balancer's.
    #[default]
    Foreign,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Allocation {
    pub ledger: Reservations,
    pub outcomes: BTreeMap<Name, Outcome>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub grant: Grant,
    /// Why it lacks something that it needs.
    pub trouble: Option<Failure>,
    pub warnings: Vec<String>,
}

/// The `message` says what to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

/// Scripts read these names in a Service's condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// A key of its manifest is.
    Refused,
    NoPool,
    PoolFull,
    /// It lies outside the pools that the Service may use, or is a node's.
    AddressNotAllowed,
    AddressTaken,
    PortTaken,
    /// Another balancer gave it an address that it cannot keep.
    InheritedAddress,
    NoNodes,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { reason: self, message: message.into() }
    }
}

/// `claims` come oldest first. A holder that has none is left as it is.
pub fn allocate(claims: &[ServiceRequest], ledger: &Reservations, rules: &Rules) -> Allocation {
    let mut books = Allocations::open(claims, ledger, rules);
    // All give up before any takes, so that two Services can swap ports.
    claims.iter().for_each(|claim| books.shed(claim));

    // What is spoken for must not go to a Service that would take anything.
    let mut asking: Vec<_> = claims.iter().filter(|claim| claim.stance == Stance::Asks).collect();
    asking.sort_by_key(|claim| {
        (claim.shown.is_empty(), claim.request.addresses.is_empty(), claim.request.former.is_none())
    });
    let mut outcomes: BTreeMap<_, _> =
        asking.into_iter().map(|claim| (claim.name.clone(), books.settle(claim))).collect();

    let ledger = books.close();
    for (place, terms) in &ledger {
        for (name, holder) in terms.holders() {
            outcomes.entry(name).or_default().grant.add(place, terms, holder);
        }
    }
    Allocation { ledger, outcomes }
}
