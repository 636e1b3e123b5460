//! Reads the reservations, and writes what the allocator has made of them.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::reconciler::CONCURRENCY;
use crate::{
    ipam::Reservations,
    model::{Manifest, Name, Object, Subject},
    source::kubernetes::{Failure, Reading, Reflector, Versioned},
};

/// The UID of the last Service that found a reservation ready-made.
const RENEWED_FOR: &str = "penstock.dev/renewed-for";

/// The ledger as the API server has it.
pub struct Recorded<'a> {
    pub ledger: Reservations,
    versions: BTreeMap<Subject, String>,
    mirror: &'a Reflector<Reading>,
}

/// What is not on record as the allocator would have it.
pub struct Shortfall {
    pub services: BTreeSet<Name>,
    pub failures: Vec<Failure>,
}

impl<'a> Recorded<'a> {
    pub fn read(mirror: &'a Reflector<Reading>) -> Self {
        let mut recorded = Self { ledger: Reservations::new(), versions: BTreeMap::new(), mirror };
        for (_, Versioned { version, value }) in mirror.all() {
            if let Ok(Manifest { object: Object::AddressReservation(reservation), .. }) = value {
                recorded.ledger.insert(reservation.place.clone(), reservation.terms.clone());
                recorded.versions.insert(reservation.place.clone(), version);
            }
        }
        recorded
    }

    pub fn holders(&self) -> impl Iterator<Item = Name> {
        self.ledger.values().flat_map(|terms| terms.holders()).map(|(name, _)| name)
    }

    /// The Services that have a place which they are not to have.
    pub fn losers(&self, wanted: &Reservations) -> BTreeSet<Name> {
        let changed = self.ledger.iter().filter(|&(place, terms)| wanted.get(place) != Some(terms));
        changed
            .flat_map(|(place, _)| &holders(&self.ledger, place) - &holders(wanted, place))
            .collect()
    }

    /// Fails unless the API server has a reservation as we do, or lacks it too.
    pub async fn confirm(&self, place: &Subject) -> Result<(), Failure> {
        let name = Name::new("", &place.name());
        self.mirror.refresh(&name).await?;
        let now = self.mirror.get(&name).filter(|latest| latest.value.is_ok());
        let is_unchanged = now.map(|latest| latest.version).as_ref() == self.versions.get(place);
        let stale = Failure::Stale(format!("AddressReservation {name}"));
        if is_unchanged { Ok(()) } else { Err(stale) }
    }

    /// Gives a reservation a new version, so that no write that was decided on before gets through.
    pub async fn renew(&self, place: &Subject, uid: &str) -> Result<(), Failure> {
        let Some(version) = self.versions.get(place) else { return Ok(()) };
        let changes = json!({"metadata": {"annotations": {RENEWED_FOR: uid}}});
        self.mirror.patch(&Name::new("", &place.name()), version, changes).await.map(drop)
    }

    /// Touches no reservation of a Service that is in the `shortfall`, and adds to that. So one that
    /// moves loses its old address only once it has the new.
    pub async fn update(&self, wanted: &Reservations, shortfall: &mut Shortfall) {
        let places: BTreeSet<_> = self.ledger.keys().chain(wanted.keys()).collect();
        let changed =
            places.into_iter().filter(|place| self.ledger.get(place) != wanted.get(place));
        let (gains, others): (Vec<_>, Vec<_>) = changed
            .partition(|place| !holders(wanted, place).is_subset(&holders(&self.ledger, place)));

        for mut places in [gains, others] {
            let affected =
                |place: &Subject| &holders(&self.ledger, place) | &holders(wanted, place);
            let waiting: Vec<_> = places
                .extract_if(.., |place| !affected(place).is_disjoint(&shortfall.services))
                .collect();
            shortfall.services.extend(waiting.into_iter().flat_map(affected));
            let writes = stream::iter(places)
                .map(|place| async move { (place, self.write(place, wanted).await) });
            for (place, outcome) in writes.buffer_unordered(CONCURRENCY).collect::<Vec<_>>().await {
                if let Err(failure) = outcome {
                    shortfall.services.extend(affected(place));
                    shortfall.failures.push(failure);
                }
            }
        }
    }

    async fn write(&self, place: &Subject, wanted: &Reservations) -> Result<(), Failure> {
        let name = Name::new("", &place.name());
        match (self.versions.get(place), wanted.get(place)) {
            (Some(version), None) => self.mirror.delete(&name, version).await,
            (version, terms) => {
                self.mirror.upsert(&name, version.map(String::as_str), json!({"spec": terms})).await
            }
        }
    }
}

fn holders(ledger: &Reservations, place: &Subject) -> BTreeSet<Name> {
    ledger.get(place).into_iter().flat_map(|terms| terms.holders()).map(|(name, _)| name).collect()
}
