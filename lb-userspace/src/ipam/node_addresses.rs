//! Services on the nodes' own addresses. They all share those, so what each gets is its ports.

use lb_common::net::Family;

use super::{Reason, Result, ServiceRequest, allocations::Allocations};
use crate::model::{AddressPool, Subject};

impl Allocations<'_> {
    pub fn move_onto_nodes(&mut self, service: &ServiceRequest, pool: &AddressPool) -> Result<()> {
        let subject = Subject::Nodes(service.name.clone());
        for &port in &service.request.ports {
            self.check_port(service, &subject, port, Some(pool))?;
        }
        self.subjects_of(service.name).iter().for_each(|old| self.release(old, service.name));
        self.take(&subject, service).pool.clone_from(&pool.name);
        Ok(())
    }

    /// Keeps the Service's addresses equal to those of the nodes that take its traffic.
    pub fn follow_nodes(&mut self, service: &ServiceRequest, subject: &Subject) -> Result<()> {
        if subject.address().is_some() {
            return Ok(());
        }
        let (rules, request) = (self.rules, service.request);
        let pool = self.pools_at(subject).first().copied();
        let vips = pool.map(|pool| rules.node_vips(pool, &request.nodes, &request.families));
        let mut addresses = vips.unwrap_or_default();
        addresses.retain(|&address| !self.reservations.contains_key(&Subject::Address(address)));
        let Some(spec) = self.reservations.get_mut(subject) else { return Ok(()) };
        if pool.is_none() {
            spec.node_addresses.retain(|&address| rules.is_node_address(address));
            return Err(Reason::NoPool.because(format!(
                "AddressPool {} is gone, so the Service gets no further nodes or ports; restore it, or name another in the annotation penstock.dev/pool",
                spec.pool
            )));
        }
        spec.node_addresses = addresses;

        let families: Vec<_> = spec.node_addresses.iter().copied().map(Family::of).collect();
        let has_all = request.families.iter().all(|family| families.contains(family));
        if families.is_empty() || (request.needs_all_families && !has_all) {
            return Err(Reason::NoNodes.because(format!(
                "the nodes that take its traffic lack the addresses that it needs from AddressPool {}; check its \
                 spec.ipFamilies, its node selector, and the label node.kubernetes.io/exclude-from-external-load-balancers",
                spec.pool
            )));
        }
        Ok(())
    }
}
