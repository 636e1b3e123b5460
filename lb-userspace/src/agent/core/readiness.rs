//! Tells the controller whether a pod on this node would serve, were its readiness gate opened.

use super::Core;
use crate::{
    api::{GatedPod, Readiness},
    plan::Target,
};

impl Core {
    pub fn readiness(&self, GatedPod { service, addresses }: &GatedPod) -> Readiness {
        let entry = self.services.entries.get(service).filter(|_| self.feedback.is_ready);
        let served = entry.filter(|entry| entry.served.is_some());
        let entry = served.ok_or("its node does not serve the Service yet")?;
        entry.error.as_ref().map_or(Ok(()), |problem| Err(problem.to_string()))?;
        if self.services.is_waiting(service) {
            return Err("its node waits for the kernel's maps to grow".into());
        }

        let mut readiness = Err("it is not among the Service's backends yet".to_owned());
        for plan in &entry.plan.frontends {
            for backend in plan.backends.iter().filter(|it| addresses.contains(&it.address.ip())) {
                let target = Target { protocol: plan.frontend.protocol, backend: backend.address };
                self.health.has_passed(service, &target)?;
                readiness = Ok(());
            }
        }
        readiness
    }
}
