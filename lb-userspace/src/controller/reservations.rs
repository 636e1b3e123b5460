//! Reads the reservations, and writes what the allocator has made of them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::concurrently;
use crate::{
    ipam::Reservations,
    model::{Manifest, Name, Object, ReservationSpec, Subject},
    source::kubernetes::{Failure, ReadResult, Reflector, Versioned},
};

/// The UID of the last Service that adopted an existing reservation.
const RENEWED_FOR: &str = "penstock.dev/renewed-for";

type Change<'a> = (&'a Subject, BTreeSet<Name>, BTreeSet<Name>);

/// The reservations as the API server has them.
pub struct Stored<'a> {
    pub reservations: Reservations,
    versions: BTreeMap<Subject, String>,
    reflector: &'a Reflector<ReadResult>,
}

/// The Services whose reservations could not be brought up to date, and why.
pub struct Blocked {
    pub services: BTreeSet<Name>,
    pub failures: Vec<Failure>,
}

impl<'a> Stored<'a> {
    pub fn read(reflector: &'a Reflector<ReadResult>) -> Self {
        let mut stored =
            Self { reservations: Reservations::new(), versions: BTreeMap::new(), reflector };
        for (_, Versioned { version, value }) in reflector.all() {
            if let Ok(Manifest { object: Object::AddressReservation(reservation), .. }) = value {
                stored.reservations.insert(reservation.subject.clone(), reservation.spec.clone());
                stored.versions.insert(reservation.subject.clone(), version);
            }
        }
        stored
    }

    pub fn holders(&self) -> impl Iterator<Item = Name> {
        self.reservations.values().flat_map(ReservationSpec::holder_names)
    }

    /// Each reservation that is to change, with the Services that hold it before and after.
    fn changes<'b>(&'b self, wanted: &'b Reservations) -> impl Iterator<Item = Change<'b>> {
        let change = |subject| {
            let (before, after) = (self.reservations.get(subject), wanted.get(subject));
            (before != after).then(|| (subject, holders(before), holders(after)))
        };
        let subjects: BTreeSet<_> = self.reservations.keys().chain(wanted.keys()).collect();
        subjects.into_iter().filter_map(change)
    }

    /// The Services that are to lose a reservation.
    pub fn losers(&self, wanted: &Reservations) -> BTreeSet<Name> {
        self.changes(wanted).flat_map(|(_, before, after)| &before - &after).collect()
    }

    /// Fails unless the API server has the same version of a reservation, or lacks it too.
    pub async fn confirm(&self, subject: &Subject) -> Result<(), Failure> {
        let name = Name::new("", &subject.name());
        self.reflector.refresh(&name).await?;
        let now = self.reflector.get(&name).filter(|latest| latest.value.is_ok());
        let is_unchanged = now.map(|latest| latest.version).as_ref() == self.versions.get(subject);
        let stale = Failure::Stale(format!("AddressReservation {name}"));
        if is_unchanged { Ok(()) } else { Err(stale) }
    }

    /// Gives a reservation a new version, so that no write that was decided on before gets through.
    pub async fn renew(&self, subject: &Subject, uid: &str) -> Result<(), Failure> {
        let Some(version) = self.versions.get(subject) else { return Ok(()) };
        let changes = json!({"metadata": {"annotations": {RENEWED_FOR: uid}}});
        self.reflector.patch(&Name::new("", &subject.name()), version, changes).await.map(drop)
    }

    /// Skips the reservations of the `blocked` Services, and adds those whose writes fail. So a
    /// Service that moves loses its old address only once it has the new.
    pub async fn update(&self, wanted: &Reservations, blocked: &mut Blocked) {
        let (others, gains): (Vec<_>, Vec<_>) =
            self.changes(wanted).partition(|(_, before, after)| after.is_subset(before));
        for changes in [gains, others] {
            let (ready, waiting): (Vec<_>, Vec<_>) = (changes.into_iter())
                .map(|(subject, before, after)| (subject, &before | &after))
                .partition(|(_, affected)| affected.is_disjoint(&blocked.services));
            blocked.services.extend(waiting.into_iter().flat_map(|(_, affected)| affected));
            let write = async |(subject, affected)| (affected, self.write(subject, wanted).await);
            for (affected, result) in concurrently(ready.into_iter().map(write)).await {
                if let Err(failure) = result {
                    blocked.services.extend(affected);
                    blocked.failures.push(failure);
                }
            }
        }
    }

    async fn write(&self, subject: &Subject, wanted: &Reservations) -> Result<(), Failure> {
        let name = Name::new("", &subject.name());
        match (self.versions.get(subject).map(String::as_str), wanted.get(subject)) {
            (Some(version), None) => self.reflector.delete(&name, version).await,
            (version, spec) => self.reflector.upsert(&name, version, json!({"spec": spec})).await,
        }
    }
}

fn holders(spec: Option<&ReservationSpec>) -> BTreeSet<Name> {
    spec.into_iter().flat_map(ReservationSpec::holder_names).collect()
}
