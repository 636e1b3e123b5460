//! Plans the queued Services and writes them, a slice at a time.
//!
//! Between two slices the agent is free for elections and for more urgent Services. So neither
//! thousands of new Services nor the rebuilding after a node's death holds those up.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use tracing::warn;

use super::{Entry, Services, Shortage, queue::Ticket};
use crate::{
    cluster::NodeState,
    dataplane::bpf::{Datapath, Full},
    health::HealthChecker,
    model::{Endpoint, Frontend, Name},
    plan::{
        self, Account, Cluster, Failure, FrontendPlan, History, Reach, ServicePlan, Share, Spec,
        TableInputs, Usage,
    },
};

/// The frontends and backends of one slice, which take some tens of milliseconds.
const SLICE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// All at once, for an agent whose programs are not attached yet.
    Starting,
    /// One slice, or one Service that is larger.
    Usual,
    /// Not even that Service: an election is waiting.
    Hurried,
}

/// How far the effects of [`Services::apply`] go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Applied {
    Nothing,
    Backends,
    Footprints,
}

/// What Services are planned against, and written to.
pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub peers: BTreeMap<&'a str, &'a NodeState>,
    pub probes: &'a mut HealthChecker,
    pub datapath: &'a mut Datapath,
}

impl Entry {
    fn spec(&self) -> Option<Spec<'_>> {
        let served = self.served.as_ref()?;
        Some(Spec {
            policy: Cow::Borrowed(&served.policy),
            filters: Cow::Borrowed(&served.filters),
            slices: Cow::Borrowed(&self.slices),
        })
    }
}

impl Services {
    pub fn apply(&mut self, pace: Pace, mut context: Context) -> Applied {
        if context.datapath.reclaim(Instant::now()) {
            self.resume();
        }
        let (mut slice, mut spent, mut newcomers) = (Vec::new(), 0, Usage::default());
        let mut applied = Applied::Nothing;
        self.queue.begin_slice(pace == Pace::Usual);
        while let Some(name) = self.queue.first() {
            let spec = self.entries.get(name).and_then(|entry| entry.spec());
            let wanted = spec.map(|spec| spec.usage(&self.rules)).unwrap_or_default();
            let is_first = spent == 0;
            spent += 1 + wanted.frontends + wanted.backends;
            let goes_on =
                spent <= SLICE || pace == Pace::Starting || (is_first && pace == Pace::Usual);
            let Some(name) = goes_on.then(|| self.queue.pop()).flatten() else { break };
            self.waiting.remove(&name);
            self.failed.remove(&name);
            if !self.entries.contains_key(&name) {
                context.probes.set(&name, &BTreeMap::new());
                applied = Applied::Footprints;
            } else if self.plan(&name, wanted, pace, &mut newcomers, &mut context) {
                slice.push(name);
            }
        }

        let plans = slice.iter().flat_map(|name| &self.entries[name].plan.frontends);
        let mut outlines =
            plan::outlines(plans.map(|plan| self.history_for(plan, context.cluster)).collect());
        for name in &slice {
            applied = applied.max(self.write(name, &mut outlines, &mut context));
        }
        self.remove_the_vacated(context.datapath);
        context.datapath.grow();
        if std::mem::take(&mut self.lacking_has_changed) { Applied::Footprints } else { applied }
    }

    /// The frontends that clients may be using.
    fn holds(&self, entry: &Entry, pace: Pace) -> Vec<Frontend> {
        let installed = entry.footprints.iter().filter(|it| it.reach != Reach::StandIn);
        let mut holds = Vec::from_iter(installed.map(|it| it.frontend));
        if let Some(served) =
            entry.served.as_ref().filter(|_| holds.is_empty() && pace == Pace::Starting)
        {
            let all = served.policy.frontends().map(|(frontend, _)| frontend);
            holds.extend(all.filter(|frontend| self.histories.contains_key(frontend)));
        }
        holds
    }

    /// Charges a Service that `wants` so much, and plans what it gets. Returns whether that is to be
    /// written now.
    fn plan(
        &mut self,
        name: &Name,
        wants: Usage,
        pace: Pace,
        newcomers: &mut Usage,
        context: &mut Context,
    ) -> bool {
        let entry = &self.entries[name];
        let account = Account { ceiling: self.ceiling, total: self.total, held: entry.share.usage };
        let holds = self.holds(entry, pace);
        let shortage = account.shortage(wants).map(|why| Shortage::new(why, holds.is_empty()));
        let spec = match &shortage {
            None => entry.spec(),
            Some(Shortage::LeftOut(_)) => None,
            Some(Shortage::CutDown(_)) => {
                let rank = rank(entry, context.cluster);
                entry.spec().map(|spec| spec.fit(&account, &self.rules, &holds, rank))
            }
        };
        let usage = spec.as_ref().map(|spec| spec.usage(&self.rules)).unwrap_or_default();
        let waits = spec.is_some()
            && holds.is_empty()
            && !context.datapath.frontends.has_room_for(*newcomers + usage);
        if holds.is_empty() && !waits {
            *newcomers = *newcomers + usage;
        }
        let plan = match spec.filter(|_| !waits) {
            Some(spec) => self.make_plan(name, &spec, context),
            None => {
                context.probes.set(name, &BTreeMap::new());
                ServicePlan::default()
            }
        };

        let Some(entry) = self.entries.get_mut(name) else { return false };
        self.has_freed_room |= !entry.share.usage.is_within(usage);
        self.total = self.total - entry.share.usage + usage;
        let endpoints = if shortage.is_some() { plan.endpoints() } else { BTreeSet::new() };
        entry.share = Share { usage, endpoints };
        if let Some(shortage) = shortage.as_ref().filter(|_| shortage != entry.shortage) {
            warn!("Service {name}: {shortage}");
        }
        let was_left_out = entry.is_left_out();
        entry.shortage = shortage;
        self.lacking_has_changed |= was_left_out != entry.is_left_out();
        plan.warnings
            .difference(&entry.plan.warnings)
            .for_each(|warning| warn!("Service {name}: {warning}"));
        let old = std::mem::replace(&mut entry.plan, plan);
        self.vacated
            .extend(old.frontends.iter().map(|it| ((it.frontend, name.clone()), Ticket::LAST)));
        for plan in &entry.plan.frontends {
            self.vacated.remove(&(plan.frontend, name.clone()));
        }
        if waits {
            self.waiting.insert(name.clone());
        }
        !waits
    }

    fn make_plan(&self, name: &Name, spec: &Spec, context: &mut Context) -> ServicePlan {
        let Context { cluster, peers, probes, .. } = context;
        let lacking = peers.iter().filter(|(_, word)| word.unserved.contains(name));
        let lacking = Vec::from_iter(lacking.map(|(&node, _)| node));
        let cluster = &*cluster.without(&lacking);
        let make = |probes: &HealthChecker| {
            let failures = |node: &str| -> &[Failure] {
                let reports = if node == cluster.this {
                    Some(probes.reports())
                } else {
                    peers.get(node).map(|word| &word.reports)
                };
                reports.and_then(|reports| reports.get(name)).map_or(&[], |failures| failures)
            };
            plan::plan(name, spec, &self.rules, cluster, failures)
        };
        let mut plan = make(probes);
        if probes.set(name, &plan.probes) {
            plan = make(probes);
        }
        plan.barred.extend(lacking.into_iter().map(str::to_owned));
        plan
    }

    /// With whether that differs from the one in the kernel.
    fn history_for(&self, plan: &FrontendPlan, cluster: &Cluster) -> (Arc<History>, bool) {
        let homes = plan.homes();
        match self.histories.get(&plan.frontend) {
            Some(known) if known.is_at(plan.method, &homes) => (known.clone(), false),
            Some(known) => {
                let mut next = History::clone(known);
                next.advance(plan.method, homes);
                (next.into(), true)
            }
            None => (History::begin(plan.method, homes, &cluster.this).into(), true),
        }
    }

    /// Takes an outline for each of its frontends.
    fn write(
        &mut self,
        name: &Name,
        outlines: impl Iterator<Item = TableInputs>,
        Context { cluster, datapath, .. }: &mut Context,
    ) -> Applied {
        let Some(entry) = self.entries.get_mut(name) else { return Applied::Nothing };
        let plans = &entry.plan.frontends;
        let outlines = Vec::from_iter(outlines.take(plans.len()));
        let histories = Vec::from_iter(outlines.iter().map(|outline| outline.history.clone()));
        for plan in plans {
            match &plan.http {
                Some(http) => self.http.insert(plan.frontend, http.clone()),
                None => self.http.remove(&plan.frontend),
            };
        }
        let mut failure = None;
        match datapath.frontends.install(name, plans, outlines, &datapath.nodes) {
            Ok(()) => self.histories.extend(plans.iter().map(|it| it.frontend).zip(histories)),
            Err(error) if error.is::<Full>() => _ = self.waiting.insert(name.clone()),
            Err(error) => {
                self.failed.insert(name.clone());
                failure = Some(format!("it is not up to date in the kernel: {error:#}"));
            }
        }
        if let Some(failure) = failure.as_ref().filter(|_| entry.error != failure) {
            warn!("Service {name}: {failure}");
        }
        entry.error = failure;

        let is_local = entry.served.as_ref().is_some_and(|served| served.policy.local);
        let footprints = entry.plan.footprints(is_local, cluster);
        let mut written =
            Vec::from_iter(footprints.filter(|it| datapath.frontends.has(it.frontend)));
        written.shrink_to_fit();
        let is_same = std::mem::replace(&mut entry.footprints, written) == entry.footprints;
        if is_same { Applied::Backends } else { Applied::Footprints }
    }

    /// A frontend that passes from one Service to another must not be gone in between. So each stays
    /// until the edits are done that were waiting at the end of the slice in which it was given up.
    fn remove_the_vacated(&mut self, datapath: &mut Datapath) {
        let is_due = |_: &_, since: &mut Ticket| {
            *since = self.queue.next_ticket().min(*since);
            !self.queue.has_an_edit_before(*since)
        };
        for ((frontend, name), _) in self.vacated.extract_if(.., is_due) {
            if datapath.frontends.holder(frontend).is_none_or(|holder| *holder == name) {
                datapath.frontends.remove(frontend);
                self.histories.remove(&frontend);
                self.http.remove(&frontend);
            }
        }
    }

    /// Drops what an earlier agent knew of frontends that this one does not serve.
    pub fn forget_the_unserved(&mut self, datapath: &Datapath) {
        self.histories.retain(|&frontend, _| datapath.frontends.has(frontend));
    }
}

/// Which endpoints a Service keeps if it cannot have them all: those that work, and of those the ones
/// that it has, so that no flow moves without need.
fn rank(entry: &Entry, cluster: &Cluster) -> impl Fn(&Endpoint) -> [bool; 2] {
    let had = &entry.plan.endpoints() | &entry.share.endpoints;
    move |endpoint| {
        let node = plan::locate(endpoint, cluster).and_then(|node| cluster.nodes.get(node));
        [endpoint.ready && node.is_none_or(|node| node.alive), had.contains(&endpoint.address)]
    }
}
