//! Keeps track of the frontends that are in the kernel, from what the dataplane has observed.

use std::{mem::take, net::IpAddr};

use tracing::warn;

use super::{ServiceEntry, Services, queue::Ticket};
use crate::{
    model::{Frontend, Name, Protocol},
    plan::{DesiredState, FrontendSummary, GcSettings, ObservedService, ServicePlan, WriteFailure},
};

impl Services {
    pub fn installed_at(&self, vip: IpAddr) -> impl Iterator<Item = &FrontendSummary> {
        let first = Frontend { address: vip, port: 0, protocol: Protocol::Tcp };
        self.installed.range(first..).take_while(move |it| it.0.address == vip).map(|it| &**it.1)
    }

    /// Those of a Service's plan.
    pub fn installed_of(
        &self,
        name: &Name,
        entry: &ServiceEntry,
    ) -> impl Iterator<Item = &FrontendSummary> {
        let found = entry.plan.frontends.iter().filter_map(|it| self.installed.get(&it.frontend));
        found.map(|summary| &**summary).filter(move |summary| summary.service == *name)
    }

    /// Takes what has come of the batch that was in flight.
    pub fn observe(&mut self, results: Vec<ObservedService>, desired: &mut DesiredState) {
        let (mut results, cluster) = (results.into_iter(), desired.node.cluster.clone());
        for name in take(&mut self.in_flight) {
            let Some((ObservedService { failure, absent }, entry)) =
                results.next().zip(self.entries.get_mut(&name))
            else {
                self.mark_dirty(&name);
                continue;
            };
            let earlier = entry.error.take();
            match failure {
                Some(WriteFailure::Full) => _ = self.waiting.insert(name.clone()),
                Some(WriteFailure::Refused(problem)) => {
                    if earlier.as_ref() != Some(&problem) {
                        warn!("Service {name}: {problem}");
                    }
                    entry.error = Some(problem);
                    self.failed.insert(name.clone());
                }
                None => {}
            }
            let is_local = entry.served.as_ref().is_some_and(|served| served.policy.local);
            let summaries = entry.plan.summaries(&name, is_local, &self.rules, &cluster);
            for summary in Vec::from_iter(summaries) {
                let frontend = summary.frontend;
                let summary = (!absent.contains(&frontend)).then_some(summary);
                self.set(frontend, summary, &mut desired.gc);
            }
        }
    }

    fn set(&mut self, frontend: Frontend, new: Option<FrontendSummary>, gc: &mut GcSettings) {
        if self.installed.get(&frontend).map(|old| &**old) != new.as_ref() {
            self.dirty_vips.insert(frontend.address);
            gc.set(frontend, new.as_ref());
            match new {
                Some(new) => self.installed.insert(frontend, new.into()),
                None => self.installed.remove(&frontend),
            };
        }
    }

    /// Notes that a Service gives up the frontends of a plan.
    pub(super) fn vacate(&mut self, name: &Name, plan: &ServicePlan) {
        let frontends = plan.frontends.iter();
        self.vacated.extend(frontends.map(|it| ((it.frontend, name.clone()), Ticket::LAST)));
    }

    /// A frontend that passes from one Service to another must not be gone in between. So each stays
    /// until the edits are done that were waiting at the end of the batch in which it was given up.
    pub fn remove_the_vacated(&mut self, desired: &mut DesiredState) -> Vec<Frontend> {
        let is_due = |_: &_, since: &mut Ticket| {
            *since = self.queue.next_ticket().min(*since);
            !self.queue.has_an_edit_before(*since)
        };
        let is_unclaimed = |(frontend, name): &(Frontend, Name)| {
            self.installed.get(frontend).is_none_or(|summary| summary.service == *name)
        };
        let due = self.vacated.extract_if(.., is_due).map(|(key, _)| key);
        let removed = Vec::from_iter(due.filter(is_unclaimed).map(|(frontend, _)| frontend));
        for &frontend in &removed {
            self.set(frontend, None, &mut desired.gc);
            desired.http.remove(&frontend);
        }
        removed
    }
}
