//! Makes all of the agent's decisions. It does no I/O and reads no clock.
//!
//! [`Core::handle`] takes note of an [`Event`]. [`Core::poll`] then works out what follows, and
//! yields it as [`Effects`] until nothing is left. Each step redoes only what a change concerns:
//!
//! 1. [`node`]: what the Nodes, the peers and the host mean for this node;
//! 2. [`services`]: which version of each Service serves, and its plan, a slice at a time;
//! 3. [`vips`]: once that slice is in the kernel, the owner, routes and rules of its addresses.

mod checkpoint;
mod conflicts;
mod keys;
mod live_flows;
mod membership;
mod node;
mod readiness;
mod route_preference;
mod services;
mod status;
mod symptoms;
#[cfg(test)]
mod tests;
mod vips;

use std::{
    collections::BTreeSet,
    mem::{replace, take},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use lb_common::wire::claim::{NeighbourEvent, Term};
use tracing::{info, warn};

pub use self::{
    checkpoint::Checkpoint,
    keys::KeyRotation,
    membership::{Members, Membership},
};
use self::{
    conflicts::Conflicts,
    services::{Context, Pace, Services},
    vips::Vips,
};

use crate::{
    backoff::Backoff,
    cluster::{Key, NodeState, Peers, Rotation},
    election::Actions,
    health::{CheckResult, HealthTable},
    model::{Host, Name, Problem, Snapshot},
    plan::{
        Changes, DesiredState, KeyQuorum, Listener, Loads, Observed, ObservedNode, RoutePreference,
        Usage,
    },
};

/// How often [`Event::Tick`] comes.
pub const TICK: Duration = Duration::from_millis(250);
/// And [`Event::ElectionTick`].
pub const ELECTION_TICK: Duration = crate::cluster::TICK;
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// A failure that stands must not cost a write every second.
const LONGEST_RETRY: Duration = Duration::from_secs(16);

/// What the flags say.
pub struct Config {
    pub interfaces: Vec<String>,
    pub route_table: u32,
    /// The ports at which the agent or its programs may listen.
    pub own_ports: BTreeSet<u16>,
    /// What all Services together may be charged.
    pub ceiling: Usage,
}

/// What an earlier agent has left on this node.
#[derive(Default)]
pub struct Inheritance {
    pub checkpoint: Checkpoint,
    /// The VIPs that it has exported, each with its route's metric.
    pub exported: Vec<(IpAddr, u32)>,
    /// Its programs are gone.
    pub has_just_booted: bool,
}

#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    /// The Unix time, which a new claim has as its term.
    pub term: Term,
}

pub enum Event {
    Objects(Arc<Snapshot>),
    Host(Arc<Host>),
    Peers(Arc<Peers>),
    /// What the key file holds now, or why it cannot be read.
    Key(Result<Key, String>),
    HealthChecks(Vec<CheckResult>),
    /// This node's live flows, and how long it is between two counts of them.
    FlowCounts(Loads, Duration),
    /// ARP or NDP that others have sent about a VIP.
    Neighbours(Vec<NeighbourEvent>),
    Drain(bool),
    /// The HTTP listener has started, failed to, or is leaving.
    Listener(Result<Listener, Problem>),
    /// The dataplane has applied the last [`Effects::changes`].
    Observed(Observed),
    Tick,
    /// It comes only while [`Core::has_election_timers`].
    ElectionTick,
    /// The routes, addresses and neighbour entries that are ours have been read again.
    Netlink,
    /// Nothing else waits, so the backlog may have another slice.
    Idle,
}

/// What the agent is to do, in this order.
#[derive(Debug, Default, PartialEq)]
pub struct Effects {
    /// It must answer with [`Event::Listener`].
    pub start_listener: bool,
    /// The Services whose checks in [`Core::health`] may have changed.
    pub health_checks: Vec<Name>,
    /// It must answer with [`Event::Observed`] before the next poll.
    pub changes: Option<Changes>,
    /// [`Core::node_state`], or the membership, may have changed.
    pub publish: bool,
}

/// The latest of all that the agent follows.
#[derive(Clone, Default)]
struct Inputs {
    objects: Arc<Snapshot>,
    host: Arc<Host>,
    peers: Arc<Peers>,
}

pub struct Core {
    config: Config,
    inputs: Inputs,
    /// The inputs as of the last poll.
    seen: Inputs,
    pub membership: Membership,
    pub health: HealthTable,
    services: Services,
    vips: Vips,
    conflicts: Conflicts,
    key_quorum: KeyQuorum,
    route_preference: RoutePreference,
    /// This node's live flows, and how long it is between two counts of them.
    loads: (Loads, Duration),
    is_draining: bool,
    listener: Option<Result<Listener, Problem>>,

    desired: DesiredState,
    observed: ObservedNode,
    /// The keys that the attached programs have.
    keys_in_use: Option<Rotation>,
    /// The programs are attached, with a complete state.
    is_ready: bool,
    /// The dataplane could not finish the last changes.
    is_interrupted: bool,

    /// What is wrong with the inputs, and what with the writes.
    input_problems: BTreeSet<Problem>,
    dataplane_problems: BTreeSet<Problem>,
    backoff: Backoff,

    /// What the next polls have to do and to yield.
    is_node_stale: bool,
    may_plan: bool,
    may_start_listener: bool,
    /// A node has changed, so an election is waiting.
    is_hurried: bool,
    changes: Changes,
    effects: Effects,
    is_unsaved: bool,
}

impl Core {
    /// The `membership` has adopted the Nodes among the `objects`.
    pub fn new(
        config: Config,
        mut membership: Membership,
        (objects, host): (Arc<Snapshot>, Arc<Host>),
        Inheritance { checkpoint: mut saved, exported, has_just_booted }: Inheritance,
    ) -> Self {
        saved.reports.retain(|service, _| objects.store.services.contains_key(service));
        membership.members = saved.members;
        let route_metric = exported.iter().map(|&(_, metric)| metric).min();
        let exported = exported.into_iter().map(|(vip, _)| vip).collect();
        let mut core = Self {
            inputs: Inputs { objects, host, peers: Arc::default() },
            seen: Inputs::default(),
            membership,
            health: HealthTable::new(saved.reports, has_just_booted),
            services: Services::new(
                saved.served,
                saved.quotas,
                saved.histories.into_keys().collect(),
                config.ceiling,
            ),
            vips: Vips::new(saved.owned, saved.kept_in_a_tie, exported),
            conflicts: Conflicts::default(),
            key_quorum: saved.key_quorum,
            route_preference: RoutePreference::default(),
            loads: Default::default(),
            is_draining: false,
            listener: None,
            desired: DesiredState::default(),
            observed: ObservedNode { route_metric, ..ObservedNode::default() },
            keys_in_use: None,
            is_ready: false,
            is_interrupted: false,
            input_problems: BTreeSet::new(),
            dataplane_problems: BTreeSet::new(),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            is_node_stale: true,
            may_plan: true,
            may_start_listener: true,
            is_hurried: false,
            changes: Changes::default(),
            effects: Effects::default(),
            is_unsaved: true,
            config,
        };
        core.set_draining(saved.is_draining);
        core
    }

    /// Fails only before the agent is ready. After that, whatever goes wrong is a problem to report.
    pub fn handle(&mut self, event: Event, now: Now) -> Result<(), Problem> {
        // An election is not to wait for a slice of the backlog.
        self.may_plan |= matches!(
            event,
            Event::Objects(_)
                | Event::Host(_)
                | Event::Peers(_)
                | Event::HealthChecks(_)
                | Event::Idle
        );
        match event {
            Event::Objects(objects) => (self.inputs.objects, self.is_unsaved) = (objects, true),
            Event::Host(host) => self.inputs.host = host,
            Event::Peers(peers) => self.inputs.peers = peers,
            Event::Key(key) => self.is_node_stale |= self.membership.keys.offer(key),
            Event::HealthChecks(results) => {
                for service in self.health.observe(results) {
                    self.services.mark_dirty(&service);
                    self.effects.publish = true;
                }
            }
            Event::FlowCounts(loads, period) => {
                self.effects.publish |= loads != self.loads.0;
                self.loads = (loads, period);
            }
            Event::Neighbours(frames) => self.hear(frames, now.instant),
            Event::Drain(is_draining) => self.set_draining(is_draining),
            Event::Listener(listener) => {
                (self.listener, self.is_node_stale) = (Some(listener), true)
            }
            Event::Observed(observed) => return self.observe(observed),
            Event::Tick => self.tick(now.instant),
            Event::ElectionTick => {
                let actions = self.vips.election.tick();
                self.act(actions);
            }
            Event::Netlink => self.changes.netlink = true,
            Event::Idle => {}
        }
        Ok(())
    }

    /// Fails as [`Self::handle`] does.
    pub fn poll(&mut self, now: Now) -> Result<Option<Effects>, Problem> {
        self.follow_inputs(now.instant)?;
        if self.services.has_an_http_pool() && take(&mut self.may_start_listener) {
            return Ok(Some(Effects { start_listener: true, ..Effects::default() }));
        }
        // An agent changes nothing before it has the whole picture.
        if self.is_ready || self.inputs.peers.settled {
            if let changes @ Some(_) = self.plan_a_slice() {
                let health_checks = take(&mut self.effects.health_checks);
                return Ok(Some(Effects { health_checks, changes, ..Effects::default() }));
            }
            self.effects.changes = self.complete(now);
        }
        Ok(Some(take(&mut self.effects)).filter(|effects| *effects != Effects::default()))
    }

    fn plan_a_slice(&mut self) -> Option<Changes> {
        if !take(&mut self.may_plan) {
            return None;
        }
        let pace = match (self.is_ready, take(&mut self.is_hurried)) {
            (false, _) => Pace::Starting,
            (true, true) => Pace::Hurried,
            (true, false) => Pace::Usual,
        };
        let cluster = self.desired.node.cluster.clone();
        let context = Context {
            cluster: &cluster,
            peers: &self.inputs.peers,
            health: &mut self.health,
            desired: &mut self.desired,
            effects: &mut self.effects,
        };
        let services = self.services.plan_a_slice(pace, context);
        self.health.has_just_booted = false;
        (!services.is_empty()).then(|| {
            (self.desired.is_complete, self.is_unsaved) = (false, true);
            Changes { node: take(&mut self.changes.node), services, ..Changes::default() }
        })
    }

    /// Brings the VIPs and the rules up to date with the Services that are in the kernel.
    fn complete(&mut self, now: Now) -> Option<Changes> {
        self.changes.removed_frontends = self.services.remove_the_vacated(&mut self.desired);
        self.effects.publish |= take(&mut self.services.has_new_unserved);
        self.vips.dirty.append(&mut self.services.dirty_vips);
        let (services, peers) = (&self.services, &self.inputs.peers);
        if self.vips.refresh(services, peers, now.term, &mut self.desired, &mut self.changes) {
            (self.effects.publish, self.is_unsaved) = (true, true);
        }
        self.desired.gc.is_draining = self.is_draining;
        let was_complete = replace(&mut self.desired.is_complete, true);
        Some(take(&mut self.changes))
            .filter(|changes| !was_complete || *changes != Changes::default())
    }

    fn observe(&mut self, mut observed: Observed) -> Result<(), Problem> {
        if let Some(problem) = observed.interruption.take_if(|_| !self.is_ready) {
            return Err(problem);
        }
        if observed.has_grown || observed.has_freed_room {
            self.services.resume(observed.has_grown);
        }
        self.services.observe(observed.services, &mut self.desired);
        self.is_interrupted = observed.interruption.is_some();
        observed.problems.extend(observed.interruption);
        report(&mut self.dataplane_problems, observed.problems);
        if !observed.is_forwarding {
            return Ok(());
        }
        if !replace(&mut self.is_ready, true) {
            info!("node {} is ready", self.membership.name);
            self.is_node_stale = true;
        }
        self.is_node_stale |= replace(&mut self.observed, observed.node) != self.observed;
        // Peers rotate on this node's say, so the programs must have the keys first.
        let keys = self.membership.keys.rotation();
        self.effects.publish |= replace(&mut self.keys_in_use, keys) != self.keys_in_use;
        Ok(())
    }

    fn tick(&mut self, now: Instant) {
        if !self.is_ready {
            return;
        }
        self.vips.election.rest(TICK.div_duration_f32(ELECTION_TICK).round() as u32);
        self.services.share_out();
        self.is_node_stale |= self.conflicts.has_news(now);
        (self.changes.tick, self.changes.live_flows) = (true, self.live_flows());
        let has_failures =
            self.services.has_failures() || self.problems().any(Problem::is_retryable);
        if self.backoff.is_due(has_failures, now) {
            self.services.retry();
            self.may_start_listener |= matches!(self.listener, Some(Err(_)));
            (self.changes.retry, self.may_plan) = (true, true);
        }
    }

    fn set_draining(&mut self, is_draining: bool) {
        if replace(&mut self.is_draining, is_draining) != is_draining {
            info!("{}", if is_draining { "draining" } else { "no longer draining" });
            (self.is_node_stale, self.is_unsaved) = (true, true);
        }
    }

    fn act(&mut self, Actions { probes, answers, mut changed }: Actions) {
        let probe = |vip| Some((vip, self.vips.announcement(vip)?));
        self.changes.frames.probes.extend(probes.into_iter().filter_map(probe));
        self.changes.frames.answers.extend(answers);
        if !changed.is_empty() {
            (self.effects.publish, self.is_unsaved) = (true, true);
        }
        self.vips.dirty.append(&mut changed);
    }

    pub fn desired(&self) -> &DesiredState {
        &self.desired
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Whether [`Event::Idle`] is wanted.
    pub fn has_backlog(&self) -> bool {
        self.is_ready && !self.is_interrupted && self.services.has_backlog()
    }

    pub fn has_election_timers(&self) -> bool {
        self.vips.election.has_timers()
    }

    /// Those that belong to no one Service.
    fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.input_problems.iter().chain(&self.dataplane_problems)
    }

    /// What this node gossips.
    pub fn node_state(&self) -> NodeState {
        let this = self.desired.node.cluster.nodes.get(&self.membership.name);
        NodeState {
            forwarding: self.is_ready,
            network: this.map(|this| this.network.clone()).unwrap_or_default(),
            reports: self.health.reports().clone(),
            loads: self.loads.0.clone(),
            unserved: self.services.unserved().cloned().collect(),
            route_preference: self.route_preference,
            owned_vips: self.vips.election.owned(),
            is_draining: self.is_draining,
            keys: self.keys_in_use.clone(),
            listener: this.and_then(|this| this.listener),
            address_conflicts: self.conflicts.hosts().collect(),
        }
    }

    /// Whether anything worth saving has changed since the last call.
    pub fn take_unsaved(&mut self) -> bool {
        self.is_ready && take(&mut self.is_unsaved)
    }

    /// All of it but the dataplane's histories and the objects, which come beside it.
    pub fn checkpoint(&self) -> (Checkpoint, Arc<Snapshot>) {
        let entries = || self.services.entries.iter();
        let served = entries().filter_map(|(name, entry)| {
            Some((name.clone(), entry.served.as_ref()?.service.clone()))
        });
        let checkpoint = Checkpoint {
            stale_since: self.seen.objects.stale_since,
            served: served.collect(),
            quotas: entries().map(|(name, entry)| (name.clone(), entry.quota.clone())).collect(),
            reports: self.health.reports().clone(),
            owned: self.vips.election.owned(),
            key_quorum: self.key_quorum.clone(),
            kept_in_a_tie: self.vips.kept_in_a_tie.clone(),
            is_draining: self.is_draining,
            members: self.membership.members.clone(),
            ..Checkpoint::default()
        };
        (checkpoint, self.seen.objects.clone())
    }
}

/// Replaces a set of problems, and logs those that are new.
fn report(known: &mut BTreeSet<Problem>, problems: BTreeSet<Problem>) {
    problems.difference(known).for_each(|problem| warn!("{problem}"));
    *known = problems;
}
