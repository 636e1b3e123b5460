//! What the steward makes sure of before it acts on an allocation. Each of its copies may be behind,
//! another replica may lead too, and a write that was given up on may still arrive.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};

use super::{
    reconciler::CONCURRENCY,
    reservations::{Recorded, Shortfall},
    service_state::{Desk, ServiceState},
};
use crate::{
    ipam::{Allocation, Stance},
    model::{Grant, Name, Subject},
    source::kubernetes::Failure,
};

pub struct Preconditions<'a> {
    pub cases: &'a BTreeMap<Name, ServiceState>,
    pub recorded: &'a Recorded<'a>,
    pub desk: &'a Desk,
}

impl Preconditions<'_> {
    /// Returns the Services that must be left as they are for now.
    pub async fn settle(&self, allocation: &mut Allocation) -> Shortfall {
        self.keep_the_undecided(allocation);
        let (allocation, losers) = (&*allocation, self.recorded.losers(&allocation.ledger));
        let check = async |name: &Name| {
            if losers.contains(name) {
                self.confirm_service(name).await?;
            }
            self.confirm_reservations(name, allocation).await
        };
        let names: BTreeSet<_> = self.cases.keys().chain(&losers).collect();
        let outcomes: Vec<_> =
            stream::iter(&names).map(|name| check(name)).buffered(CONCURRENCY).collect().await;
        let doubts = names.into_iter().zip(outcomes);
        let (services, failures) =
            doubts.filter_map(|(name, outcome)| Some((name.clone(), outcome.err()?))).unzip();
        Shortfall { services, failures }
    }

    /// Two leaders may each have given a new Service an address, and either may be about to show.
    /// The write that gets through decides, and only then does the other address go.
    fn keep_the_undecided(&self, allocation: &mut Allocation) {
        let is_undecided = |name: &Name| {
            self.cases.get(name).is_some_and(ServiceState::shows_nothing)
                && allocation.outcomes.get(name).is_some_and(|it| !it.grant.addresses.is_empty())
        };
        for (place, terms) in &self.recorded.ledger {
            if terms.holders().any(|(name, _)| is_undecided(&name)) {
                allocation.ledger.entry(place.clone()).or_insert_with(|| terms.clone());
            }
        }
    }

    /// Before a Service loses an address: is it still as we think, or gone?
    async fn confirm_service(&self, name: &Name) -> Result<(), Failure> {
        self.desk.services.refresh(name).await?;
        let now = self.desk.services.get(name).map(|latest| latest.version);
        let is_unchanged = now.as_ref() == self.cases.get(name).map(|case| &case.version);
        if is_unchanged { Ok(()) } else { Err(Failure::Stale(format!("Service {name}"))) }
    }

    /// Before a Service's status changes: are the reservations that it goes by?
    async fn confirm_reservations(&self, name: &Name, wanted: &Allocation) -> Result<(), Failure> {
        let Some(case) = self.cases.get(name) else { return Ok(()) };
        let (claim, nothing) = (case.claim(name), Grant::default());
        if !matches!(claim.stance, Stance::Asks | Stance::Refused) || claim.is_inherited {
            return Ok(());
        }
        let grant = wanted.outcomes.get(name).map_or(&nothing, |outcome| &outcome.grant);
        let noted = claim.request.former.filter(|_| !grant.addresses.is_empty());
        for address in claim.shown.iter().copied().chain(noted).collect::<BTreeSet<_>>() {
            if !grant.addresses.contains(&address) && !grant.node_addresses.contains(&address) {
                self.recorded.confirm(&Subject::Address(address)).await?;
            }
        }
        // One that was there before may be a namesake's, and its deletion under way.
        for &address in grant.addresses.iter().filter(|_| case.shows_nothing()) {
            let place = Subject::Address(address);
            if self.recorded.ledger.get(&place) == wanted.ledger.get(&place) {
                self.recorded.renew(&place, case.observed.uid()).await?;
            }
        }
        Ok(())
    }
}
