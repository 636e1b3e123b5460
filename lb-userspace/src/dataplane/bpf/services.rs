//! Writes a batch of Services, and says what has become of each.

use anyhow::Result;

use super::{
    Bpf,
    allocator::Full,
    histories::{TableInputs, table_inputs},
};
use crate::{
    model::{Frontend, Problem, cause},
    plan::{DesiredState, FrontendPlan, ObservedService, ServiceChange, WriteFailure},
};

impl Bpf {
    /// An agent that `is_starting` waits for the maps to grow: it has only guessed at their sizes.
    pub fn write_services(
        &mut self,
        desired: &DesiredState,
        batch: &[ServiceChange],
        is_starting: bool,
    ) -> Vec<ObservedService> {
        let plans_of =
            |it: &ServiceChange| desired.services.get(&it.name).map_or(&[][..], |it| &it.frontends);
        let this = &desired.node.cluster.this;
        let mut inputs = table_inputs(&self.histories, batch.iter().flat_map(plans_of), this);
        let write = |change: &ServiceChange| {
            let plans = plans_of(change);
            let mut result =
                self.install(change, plans, inputs.by_ref().take(plans.len()).collect());
            while is_starting && result.as_ref().is_err_and(|it| it.is::<Full>()) && self.grow() {
                self.finish_growing();
                let inputs = table_inputs(&self.histories, plans.iter(), this);
                result = self.install(change, plans, inputs.collect());
            }
            let Err(error) = result else { return ObservedService::default() };
            let failure = match error.is::<Full>() {
                true => WriteFailure::Full,
                false => WriteFailure::Refused(Problem::ServiceWrite {
                    service: change.name.clone(),
                    cause: cause(error),
                }),
            };
            let absent = plans.iter().map(|it| it.frontend).filter(|&it| !self.frontends.has(it));
            ObservedService { failure: Some(failure), absent: absent.collect() }
        };
        batch.iter().map(write).collect()
    }

    fn install(
        &mut self,
        change: &ServiceChange,
        plans: &[FrontendPlan],
        inputs: Vec<TableInputs>,
    ) -> Result<()> {
        let histories = Vec::from_iter(inputs.iter().map(|inputs| inputs.history.clone()));
        self.frontends.install(&change.name, change.new_usage, plans, inputs, &self.nodes)?;
        self.histories.extend(plans.iter().map(|plan| plan.frontend).zip(histories));
        Ok(())
    }

    pub fn remove_frontend(&mut self, frontend: Frontend) {
        self.frontends.remove(frontend);
        self.histories.remove(&frontend);
    }

    /// Drops what an earlier agent knew of frontends that this one does not serve.
    pub fn forget_the_unserved(&mut self) {
        self.histories.retain(|&frontend, _| self.frontends.has(frontend));
    }
}
