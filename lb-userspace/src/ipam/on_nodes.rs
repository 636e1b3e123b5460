//! Services on the nodes' own addresses. They all share those, so what each gets is its ports.

use lb_common::net::Family;

use super::{Failure, Reason, ServiceRequest, allocations::Allocations};
use crate::model::{AddressPool, Subject};

impl Allocations<'_> {
    pub fn move_onto_nodes(
        &mut self,
        claim: &ServiceRequest,
        pool: &AddressPool,
    ) -> Result<(), Failure> {
        let place = Subject::Nodes(claim.name.clone());
        for &port in &claim.request.ports {
            self.check_port(claim, &place, port, Some(pool))?;
        }
        self.places_of(claim.name).iter().for_each(|old| self.release(old, claim.name));
        self.take(&place, claim).pool.clone_from(&pool.name);
        Ok(())
    }

    /// Keeps its addresses those of the nodes that take its traffic.
    pub fn follow_nodes(&mut self, claim: &ServiceRequest, place: &Subject) -> Result<(), Failure> {
        if place.address().is_some() {
            return Ok(());
        }
        let (rules, request) = (self.rules, claim.request);
        let pool = self.pools_at(place).first().copied();
        let mut lent = pool
            .map(|pool| rules.lent_by(pool, &request.nodes, &request.families))
            .unwrap_or_default();
        lent.retain(|&address| !self.ledger.contains_key(&Subject::Address(address)));
        let Some(terms) = self.ledger.get_mut(place) else { return Ok(()) };
        if pool.is_none() {
            terms.node_addresses.retain(|&address| rules.is_node_address(address));
            return Err(Reason::NoPool.because(format!(
                "AddressPool {} is gone, so the Service gets no further nodes or ports; restore it, or name another in the annotation penstock.dev/pool",
                terms.pool
            )));
        }
        terms.node_addresses = lent;

        let has = |family: &Family| {
            terms.node_addresses.iter().any(|&address| Family::of(address) == *family)
        };
        if terms.node_addresses.is_empty()
            || (request.needs_all_families && !request.families.iter().all(has))
        {
            return Err(Reason::NoNodes.because(format!(
                "the nodes that take its traffic lack the addresses that it needs from AddressPool {}; check its \
                 spec.ipFamilies, its node selector, and the label node.kubernetes.io/exclude-from-external-load-balancers",
                terms.pool
            )));
        }
        Ok(())
    }
}
