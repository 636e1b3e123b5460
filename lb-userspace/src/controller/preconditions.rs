//! What the reconciler checks before it acts on an allocation. Each reflector may be stale, another
//! replica may lead too, and a write that timed out may still arrive.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};

use super::{
    CONCURRENCY,
    reservations::{Blocked, Stored},
    service_state::{Clients, ServiceState},
};
use crate::{
    ipam::{Allocation, Phase},
    model::{Grant, Name, Subject},
    source::kubernetes::Failure,
};

pub struct Preconditions<'a> {
    pub states: &'a BTreeMap<Name, ServiceState>,
    pub stored: &'a Stored<'a>,
    pub clients: &'a Clients,
}

impl Preconditions<'_> {
    /// Returns the Services that must be left as they are for now.
    pub async fn check(&self, allocation: &mut Allocation) -> Blocked {
        self.keep_undecided(allocation);
        let (allocation, losers) = (&*allocation, self.stored.losers(&allocation.reservations));
        let check = async |name: &Name| {
            if losers.contains(name) {
                self.confirm_service(name).await?;
            }
            self.confirm_reservations(name, allocation).await
        };
        let names: BTreeSet<_> = self.states.keys().chain(&losers).collect();
        let results: Vec<_> =
            stream::iter(&names).map(|name| check(name)).buffered(CONCURRENCY).collect().await;
        let results = names.into_iter().zip(results);
        let (services, failures) =
            results.filter_map(|(name, result)| Some((name.clone(), result.err()?))).unzip();
        Blocked { services, failures }
    }

    /// Two leaders may each have given a new Service an address, and be about to write its status.
    /// The write that gets through decides, and only then does the other address go.
    fn keep_undecided(&self, allocation: &mut Allocation) {
        let is_undecided = |name: &Name| {
            self.states.get(name).is_some_and(ServiceState::awaits_address)
                && allocation.assignments.get(name).is_some_and(|it| !it.grant.addresses.is_empty())
        };
        for (subject, spec) in &self.stored.reservations {
            if spec.holder_names().any(|name| is_undecided(&name)) {
                allocation.reservations.entry(subject.clone()).or_insert_with(|| spec.clone());
            }
        }
    }

    /// Before a Service loses an address, checks that the reflector's copy of it is current.
    async fn confirm_service(&self, name: &Name) -> Result<(), Failure> {
        self.clients.services.refresh(name).await?;
        let now = self.clients.services.get(name).map(|latest| latest.version);
        let is_unchanged = now.as_ref() == self.states.get(name).map(|state| &state.version);
        if is_unchanged { Ok(()) } else { Err(Failure::Stale(format!("Service {name}"))) }
    }

    /// Before a Service's status changes, checks that the reservations behind it are current.
    async fn confirm_reservations(&self, name: &Name, wanted: &Allocation) -> Result<(), Failure> {
        let Some(state) = self.states.get(name) else { return Ok(()) };
        let (service, nothing) = (state.service_request(), Grant::default());
        if !matches!(service.phase, Phase::Active | Phase::Refused) || service.is_inherited {
            return Ok(());
        }
        let grant = wanted.assignments.get(name).map_or(&nothing, |assignment| &assignment.grant);
        let annotated = service.request.previous.filter(|_| !grant.addresses.is_empty());
        for address in service.in_status.iter().copied().chain(annotated).collect::<BTreeSet<_>>() {
            if !grant.addresses.contains(&address) && !grant.node_addresses.contains(&address) {
                self.stored.confirm(&Subject::Address(address)).await?;
            }
        }
        // An older reservation may be that of a deleted Service of this name, and about to go.
        for &address in grant.addresses.iter().filter(|_| state.awaits_address()) {
            let subject = Subject::Address(address);
            if self.stored.reservations.get(&subject) == wanted.reservations.get(&subject) {
                self.stored.renew(&subject, state.observed.uid()).await?;
            }
        }
        Ok(())
    }
}
