//! Plans the queued Services, a batch at a time.
//!
//! Between two batches the agent is free for elections and for more urgent Services. So neither
//! thousands of new Services nor the rebuilding after a node's death holds those up.

use std::{collections::BTreeSet, mem::replace, sync::Arc};

use tracing::warn;

use super::{ServiceEntry, Services, entry::Shortage};
use crate::{
    agent::core::Effects,
    cluster::Peers,
    health::HealthTable,
    model::{Endpoint, Frontend, Name},
    plan::{
        self, Account, Cluster, DesiredState, Failure, PlanInput, Quota, Reach, ServiceChange,
        ServicePlan, Usage,
    },
    policy::{Effect, Finding},
};

/// The frontends and backends of one batch, which take some tens of milliseconds.
const BATCH_SIZE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchLimit {
    /// All at once, for an agent whose programs are not attached yet.
    Starting,
    /// One batch, or one Service that is larger.
    Usual,
    /// Not even that Service: an election is waiting.
    Hurried,
}

/// What Services are planned against, and where their plans go.
pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub peers: &'a Peers,
    pub health: &'a mut HealthTable,
    pub desired: &'a mut DesiredState,
    pub effects: &'a mut Effects,
}

impl Services {
    pub fn plan_a_batch(&mut self, limit: BatchLimit, mut context: Context) -> Vec<ServiceChange> {
        let (mut batch, mut spent) = (Vec::new(), 0);
        self.queue.begin_batch(limit == BatchLimit::Usual);
        while let Some(name) = self.queue.first() {
            let spec = self.entries.get(name).and_then(|entry| entry.spec());
            let wanted = spec.map(|spec| spec.usage(&self.rules)).unwrap_or_default();
            let is_first = spent == 0;
            spent += 1 + wanted.frontends + wanted.backends;
            let goes_on = spent <= BATCH_SIZE
                || limit == BatchLimit::Starting
                || (is_first && limit == BatchLimit::Usual);
            let Some(name) = goes_on.then(|| self.queue.pop()).flatten() else { break };
            self.waiting.remove(&name);
            self.failed.remove(&name);
            match self.plan(&name, wanted, &mut context) {
                Some(change) => batch.push(change),
                None => {
                    context.set_health_checks(&name, &ServicePlan::default());
                    context.desired.services.remove(&name);
                }
            }
            context.effects.health_checks.push(name);
        }
        self.inherited_frontends.clear();
        self.in_flight = batch.iter().map(|change| change.name.clone()).collect();
        batch
    }

    /// The frontends that clients may be using.
    fn in_use(&self, name: &Name, entry: &ServiceEntry) -> Vec<Frontend> {
        let installed = self.installed_of(name, entry).filter(|it| it.reach != Reach::StandIn);
        let served = entry.served.iter().flat_map(|served| served.policy.frontends());
        let inherited = served.map(|(it, _)| it).filter(|it| self.inherited_frontends.contains(it));
        installed.map(|it| it.frontend).chain(inherited).collect()
    }

    /// Charges a Service that `wants` so much, and plans what it gets, unless it is gone.
    fn plan(&mut self, name: &Name, wants: Usage, context: &mut Context) -> Option<ServiceChange> {
        let entry = self.entries.get(name)?;
        let account = Account { ceiling: self.ceiling, total: self.total, held: entry.quota.usage };
        let in_use = self.in_use(name, entry);
        let shortage = account.shortage(wants).map(|why| match in_use.is_empty() {
            true => Shortage::LeftOut(Finding::new("spec", Effect::Refused, why).into()),
            false => Shortage::CutDown(why),
        });
        let spec = match &shortage {
            None => entry.spec(),
            Some(Shortage::LeftOut(_)) => None,
            Some(Shortage::CutDown(_)) => {
                let rank = rank(entry, context.cluster);
                entry.spec().map(|spec| spec.fit(&account, &self.rules, &in_use, rank))
            }
        };
        let charge =
            |it: &PlanInput| if shortage.is_some() { it.usage(&self.rules) } else { wants };
        let charge = spec.as_ref().map(charge);
        let plan = Arc::new(self.plan_for(name, spec, context));

        let (entry, usage) = (self.entries.get_mut(name)?, charge.unwrap_or_default());
        self.has_freed_room |= !entry.quota.usage.is_within(usage);
        self.total = self.total - entry.quota.usage + usage;
        let endpoints = if shortage.is_some() { plan.endpoints() } else { BTreeSet::new() };
        entry.quota = Quota { usage, endpoints };
        for warning in plan.warnings.difference(&entry.plan.warnings) {
            warn!("Service {name}: {warning}");
        }
        let old = replace(&mut entry.plan, plan.clone());
        if replace(&mut entry.shortage, shortage) != entry.shortage {
            entry.shortage.iter().for_each(|shortage| warn!("Service {name}: {shortage}"));
            self.reindex(name);
        }

        self.vacate(name, &old);
        for it in &plan.frontends {
            self.vacated.remove(&(it.frontend, name.clone()));
            match &it.http {
                Some(http) => context.desired.http.insert(it.frontend, http.clone()),
                None => context.desired.http.remove(&it.frontend),
            };
        }
        context.desired.services.insert(name.clone(), plan);
        Some(ServiceChange { name: name.clone(), new_usage: charge.filter(|_| in_use.is_empty()) })
    }

    fn plan_for(&self, name: &Name, spec: Option<PlanInput>, context: &mut Context) -> ServicePlan {
        let Some(spec) = spec else {
            context.set_health_checks(name, &ServicePlan::default());
            return ServicePlan::default();
        };
        let peers = &context.peers.nodes;
        let without = peers.iter().filter(|(_, peer)| peer.state.unserved.contains(name));
        let without = Vec::from_iter(without.map(|(node, _)| node));
        let cluster = &*context.cluster.without(&without);
        let make = |health: &HealthTable| {
            let failures = |node: &str| -> &[Failure] {
                let reports = match *node == *cluster.this {
                    true => Some(health.reports()),
                    false => peers.get(node).map(|peer| &peer.state.reports),
                };
                reports.and_then(|reports| reports.get(name)).map_or(&[], |failures| failures)
            };
            plan::plan(name, &spec, &self.rules, cluster, failures)
        };
        let mut plan = make(context.health);
        if context.set_health_checks(name, &plan) {
            plan = make(context.health);
        }
        plan.excluded_nodes.extend(without.into_iter().cloned());
        plan
    }
}

impl Context<'_> {
    /// Sets a Service's health checks, and returns whether that has changed its report.
    fn set_health_checks(&mut self, name: &Name, plan: &ServicePlan) -> bool {
        let has_changed = self.health.set(name, &plan.health_checks);
        self.effects.publish |= has_changed;
        has_changed
    }
}

/// Which endpoints a Service keeps if it cannot have them all: those that work, and of those the ones
/// that it has, so that no flow moves without need.
fn rank(entry: &ServiceEntry, cluster: &Cluster) -> impl Fn(&Endpoint) -> [bool; 2] {
    let had = &entry.plan.endpoints() | &entry.quota.endpoints;
    move |endpoint| {
        let node = plan::locate(endpoint, cluster).and_then(|node| cluster.nodes.get(node));
        [endpoint.ready && node.is_none_or(|node| node.alive), had.contains(&endpoint.address)]
    }
}
