//! Tells the controller whether a pod on this node would serve, were its readiness gate opened.

use super::reconcile::Agent;
use crate::{
    api::{GatedPod, Verdict},
    plan::Target,
};

impl Agent {
    pub(super) fn vouch_for(&self, GatedPod { service, addresses }: &GatedPod) -> Verdict {
        let entry = self
            .services
            .entries
            .get(service)
            .filter(|entry| self.state.ready && entry.served.is_some());
        let entry = entry.ok_or("its node does not serve the Service yet")?;
        entry.error.clone().map_or(Ok(()), Err)?;
        if self.services.is_waiting(service) {
            return Err("its node waits for the kernel's maps to grow".into());
        }

        let mut verdict = Err("it is not among the Service's backends yet".to_owned());
        for plan in &entry.plan.frontends {
            for backend in
                plan.backends.iter().filter(|backend| addresses.contains(&backend.address.ip()))
            {
                self.probes.vouch_for(
                    service,
                    &Target { protocol: plan.frontend.protocol, backend: backend.address },
                )?;
                verdict = Ok(());
            }
        }
        verdict
    }
}
