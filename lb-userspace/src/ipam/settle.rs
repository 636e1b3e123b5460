//! One Service's turn: it keeps what suits it, and takes what it lacks.

use lb_common::net::Family;

use super::{Failure, Outcome, Reason, ServiceRequest, allocations::Allocations};
use crate::{
    model::{AddressPool, Port, Subject},
    policy::{self, Pools},
};

impl Allocations<'_> {
    pub fn settle(&mut self, claim: &ServiceRequest) -> Outcome {
        let mut outcome = Outcome::default();
        outcome.trouble = self.fill(claim, &mut outcome.warnings).err();
        for place in self.places_of(claim.name) {
            let upkeep = self.extend_ports(claim, &place).and(self.follow_nodes(claim, &place));
            outcome.trouble = outcome.trouble.or(upkeep.err());
            if let Some(problem) =
                place.address().and_then(|address| self.check_pools(claim, address).err())
            {
                outcome.warnings.push(format!("it keeps its address, though {problem}"));
            }
        }
        outcome
    }

    fn fill(&mut self, claim: &ServiceRequest, warnings: &mut Vec<String>) -> Result<(), Failure> {
        let ServiceRequest { name, request, .. } = *claim;
        let held = self.places_of(name);
        let suiting: Vec<_> = held.iter().filter(|place| self.confirm(claim, place)).collect();
        let is_met = |family: &Family| {
            suiting.iter().any(|place| place.family().is_none_or(|own| own == *family))
        };
        let lacking: Vec<_> =
            request.families.iter().copied().filter(|family| !is_met(family)).collect();
        self.check_families(claim, warnings)?;
        if lacking.is_empty() {
            return Ok(());
        }

        let (mut offers, mut troubles) = (Vec::new(), Vec::new());
        for family in lacking {
            match self.offer(claim, family) {
                Ok(address) => offers.push(address),
                Err(trouble) => troubles.push(trouble),
            }
        }
        let is_shortage =
            |trouble: &Failure| matches!(trouble.reason, Reason::NoPool | Reason::PoolFull);
        let has_nothing = suiting.is_empty() && offers.is_empty();
        if has_nothing
            && troubles.iter().all(is_shortage)
            && let Some(pool) =
                self.eligible_pools(claim)?.into_iter().find(|pool| pool.is_of_nodes())
        {
            return self.move_onto_nodes(claim, pool);
        }
        // PreferDualStack takes what there is.
        if !has_nothing && !request.needs_all_families {
            let shortages = troubles.extract_if(.., |trouble| is_shortage(trouble));
            warnings.extend(shortages.map(|trouble| trouble.message));
        }

        // A Service begins whole or not at all. One that is serving takes what it can.
        if troubles.is_empty() || held.iter().any(|place| place.address().is_some()) {
            for address in offers {
                let is_replaced =
                    |old: &&Subject| old.family().is_none_or(|old| old == Family::of(address));
                held.iter().filter(is_replaced).for_each(|old| self.release(old, name));
                self.take(&Subject::Address(address), claim);
            }
        }
        troubles.into_iter().max_by_key(|trouble| trouble.reason).map_or(Ok(()), Err)
    }

    /// Whether a place still suits the Service. If so, its present wishes go on record.
    fn confirm(&mut self, claim: &ServiceRequest, place: &Subject) -> bool {
        let request = claim.request;
        let (is_as_named, is_internal) = (self.is_as_named(claim, place), self.is_internal(place));
        let Some(holder) = self.holder(place, claim.name) else { return false };
        let asked = match place.family() {
            Some(family) => request.addresses.get(&family),
            None => request.addresses.values().next(),
        };
        let has_gone_public = holder.internal && !request.internal;
        let suits = match asked {
            Some(&(_, asked)) => *place == Subject::Address(asked),
            None if has_gone_public && request.pools == Pools::Automatic => !is_internal,
            None => is_as_named || (holder.asked == request.asked && !has_gone_public),
        };
        if suits {
            holder.internal = request.internal;
            holder.asked.clone_from(&request.asked);
        }
        suits
    }

    /// A Service has endpoints only in its own families.
    fn check_families(
        &self,
        claim: &ServiceRequest,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let request = claim.request;
        let stray = request.addresses.iter().find(|(family, _)| !request.families.contains(family));
        let Some((_, (key, address))) = stray else { return Ok(()) };
        let problem = format!(
            "{key}: {address} is of none of the Service's spec.ipFamilies; add its family, or remove it"
        );
        if request.addresses.len() == 1 {
            return Err(Reason::AddressNotAllowed.because(problem));
        }
        warnings.push(problem);
        Ok(())
    }

    /// Gives it each port that it has come to want, and that is to be had.
    fn extend_ports(&mut self, claim: &ServiceRequest, place: &Subject) -> Result<(), Failure> {
        let pool = self.pools_at(place).first().copied();
        // With a pool of nodes goes the list of the hosts' own ports.
        if place.address().is_none() && pool.is_none() {
            return Ok(());
        }
        let mut outcome = Ok(());
        for &port in &claim.request.ports {
            let check = self.check_port(claim, place, port, pool);
            let Some(holder) = self.holder(place, claim.name) else { break };
            if check.is_ok() {
                holder.ports.insert(port);
            } else {
                holder.ports.remove(&port);
            }
            outcome = outcome.and(check);
        }
        outcome
    }

    pub fn check_port(
        &self,
        claim: &ServiceRequest,
        place: &Subject,
        port: Port,
        pool: Option<&AddressPool>,
    ) -> Result<(), Failure> {
        let problem = match (self.rival_for(port, place, claim.name), pool) {
            (Some(rival), _) => {
                format!("{port} of {place} belongs to Service {rival}; choose another port")
            }
            (None, Some(pool)) if pool.reserves(port.number) => policy::hosts_port(port, pool),
            _ => return Ok(()),
        };
        Err(Reason::PortTaken.because(problem))
    }
}
