//! Assigns one Service its addresses: it keeps those that suit it, and gets those that it lacks.

use lb_common::net::Family;

use super::{Assignment, Error, Reason, Result, ServiceRequest, allocations::Allocations};
use crate::{
    model::{AddressPool, Port, Subject},
    policy::{self, PoolChoice},
};

impl Allocations<'_> {
    pub fn assign(&mut self, service: &ServiceRequest) -> Assignment {
        let mut assignment = Assignment::default();
        assignment.error = self.fill(service, &mut assignment.warnings).err();
        for subject in self.subjects_of(service.name) {
            assignment.error = assignment.error.or(self.extend_ports(service, &subject).err());
            assignment.error = assignment.error.or(self.follow_nodes(service, &subject).err());
            let Some(address) = subject.address() else { continue };
            if let Err(problem) = self.check_pools(service, address) {
                assignment.warnings.push(format!("it keeps its address, though {problem}"));
            }
        }
        assignment
    }

    fn fill(&mut self, service: &ServiceRequest, warnings: &mut Vec<String>) -> Result<()> {
        let ServiceRequest { name, request, .. } = *service;
        let held = self.subjects_of(name);
        let suiting: Vec<_> =
            held.iter().filter(|subject| self.still_suits(service, subject)).collect();
        let mut lacking = request.families.clone();
        lacking.retain(|&family| !suiting.iter().any(|subject| subject.serves(family)));
        self.check_families(service, warnings)?;
        if lacking.is_empty() {
            return Ok(());
        }

        let (mut found, mut errors) = (Vec::new(), Vec::new());
        for family in lacking {
            match self.find_address(service, family) {
                Ok(address) => found.push(address),
                Err(error) => errors.push(error),
            }
        }
        let is_shortage = |error: &Error| matches!(error.reason, Reason::NoPool | Reason::PoolFull);
        let has_nothing = suiting.is_empty() && found.is_empty();
        if has_nothing
            && errors.iter().all(is_shortage)
            && let Some(pool) =
                self.eligible_pools(service)?.into_iter().find(|pool| pool.is_of_nodes())
        {
            return self.move_onto_nodes(service, pool);
        }
        // PreferDualStack takes what there is.
        if !has_nothing && !request.needs_all_families {
            let shortages = errors.extract_if(.., |error| is_shortage(error));
            warnings.extend(shortages.map(|error| error.message));
        }

        // A Service begins whole or not at all. One that is serving takes what it can.
        if errors.is_empty() || held.iter().any(|subject| subject.address().is_some()) {
            for address in found {
                let replaced = held.iter().filter(|old| old.serves(Family::of(address)));
                replaced.for_each(|old| self.release(old, name));
                self.take(&Subject::Address(address), service);
            }
        }
        errors.into_iter().max_by_key(|error| error.reason).map_or(Ok(()), Err)
    }

    /// Whether a reservation still suits the Service. If so, its current request is noted there.
    fn still_suits(&mut self, service: &ServiceRequest, subject: &Subject) -> bool {
        let request = service.request;
        let is_in_named_pool = self.is_in_named_pool(service, subject);
        let is_internal = self.is_internal(subject);
        let Some(holder) = self.holder(subject, service.name) else { return false };
        let asked = match subject.family() {
            Some(family) => request.addresses.get(&family),
            None => request.addresses.values().next(),
        };
        let has_gone_public = holder.internal && !request.internal;
        let suits = match asked {
            Some(&(_, asked)) => *subject == Subject::Address(asked),
            None if has_gone_public && request.pools == PoolChoice::Automatic => !is_internal,
            None => is_in_named_pool || (holder.asked == request.asked && !has_gone_public),
        };
        if suits {
            holder.internal = request.internal;
            holder.asked.clone_from(&request.asked);
        }
        suits
    }

    /// A Service has endpoints only in its own families.
    fn check_families(&self, service: &ServiceRequest, warnings: &mut Vec<String>) -> Result<()> {
        let request = service.request;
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

    /// Gives the Service each new port that is free.
    fn extend_ports(&mut self, service: &ServiceRequest, subject: &Subject) -> Result<()> {
        let pool = self.pools_at(subject).first().copied();
        // Without its pool, nothing says which ports are the hosts' own.
        if subject.address().is_none() && pool.is_none() {
            return Ok(());
        }
        let mut result = Ok(());
        for &port in &service.request.ports {
            let check = self.check_port(service, subject, port, pool);
            let Some(holder) = self.holder(subject, service.name) else { break };
            if check.is_ok() {
                holder.ports.insert(port);
            } else {
                holder.ports.remove(&port);
            }
            result = result.and(check);
        }
        result
    }

    pub fn check_port(
        &self,
        service: &ServiceRequest,
        subject: &Subject,
        port: Port,
        pool: Option<&AddressPool>,
    ) -> Result<()> {
        let problem = match (self.port_holder(port, subject, service.name), pool) {
            (Some(holder), _) => {
                format!("{port} of {subject} belongs to Service {holder}; choose another port")
            }
            (None, Some(pool)) if pool.reserves(port.number) => {
                policy::host_port_problem(port, pool)
            }
            _ => return Ok(()),
        };
        Err(Reason::PortTaken.because(problem))
    }
}
