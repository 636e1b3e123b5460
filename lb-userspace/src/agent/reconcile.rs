//! One pass from the inputs to the kernel. It compares what should be with what is, so it may run
//! at any time, and for any reason.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use lb_common::net::time::Timestamp;
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    membership::Membership,
    owners::Rivals,
    pools::Pools,
    routing,
    services::{Applied, Context, Pace, Services},
};
use crate::{
    api::peer::AgentEndpoint,
    cluster::{MemberList, NodeState, Peer, Peers, Rotation},
    dataplane::{
        announce::Announcer,
        bpf::{Datapath, gc},
        netlink::{addresses, groups, nat, routes},
    },
    election::{Election, OwnedVips},
    health::HealthChecker,
    model::{Host, Snapshot},
    plan::{self, Cluster, FrontendPlan, KeyQuorum, Links, Loads, Reach, RoutePreference},
    policy::Rules,
};

/// The latest of everything that the agent follows.
#[derive(Clone)]
pub struct Inputs {
    pub objects: Arc<Snapshot>,
    pub host: Arc<Host>,
    pub peers: Arc<Peers>,
}

impl Inputs {
    /// Whether they have the same to say of all but endpoints, their health and their load.
    fn differ_only_in_backends(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.objects, &other.objects);
        Arc::ptr_eq(&self.host, &other.host)
            && (Arc::ptr_eq(&self.peers, &other.peers)
                || self.peers.differ_only_in_backends(&other.peers))
            && ours.problems == theirs.problems
            && ours.catalog.differs_only_in_slices(&theirs.catalog)
    }
}

/// What the tasks at the edges are told.
pub struct Outputs {
    pub roster: watch::Sender<Option<MemberList>>,
    pub word: watch::Sender<NodeState>,
    pub peer_addresses: watch::Sender<BTreeSet<IpAddr>>,
    pub post: watch::Sender<Option<AgentEndpoint>>,
    pub sweeping: std::sync::mpsc::Sender<gc::GcSettings>,
}

pub struct Agent {
    pub interfaces: Vec<String>,
    pub route_table: u32,
    /// Those that its flags name.
    pub own_ports: BTreeSet<u16>,
    pub membership: Membership,
    pub services: Services,
    pub probes: HealthChecker,
    pub datapath: Datapath,
    pub pools: Pools,
    pub election: Election,
    pub rivals: Rivals,
    pub announcer: Announcer,
    pub groups: groups::Groups,
    pub nat: nat::Rules,
    pub netlink: rtnetlink::Handle,
    pub outputs: Outputs,
    pub state: State,
}

/// What the last pass found.
#[derive(Default)]
pub struct State {
    pub inputs: Option<Inputs>,
    pub links: Links,
    pub cluster: Cluster,
    /// Each VIP that is announced, and the node that answers for it.
    pub owners: BTreeMap<IpAddr, Option<String>>,
    /// Those that were this node's.
    pub holdings: OwnedVips,
    pub key_census: KeyQuorum,
    /// See [`super::saved::Saved::kept_in_a_tie`].
    pub kept_in_a_tie: Option<BTreeSet<IpAddr>>,
    pub draining_since: Option<Timestamp>,
    /// The keys that the attached programs have.
    rotation: Option<Rotation>,
    /// This node's live flows, and how long it is between two counts of them.
    pub loads: (Loads, Duration),
    pub bid: RoutePreference,
    orders: Option<gc::GcSettings>,
    pub problems: BTreeSet<String>,
    /// Some of those are writes that failed, and that are worth trying again. All else stands until
    /// there is news.
    pub has_failures: bool,
    /// The VIPs that the host cannot have because netfilter does not guard them, and why it does not.
    pub unguarded: Option<(BTreeSet<IpAddr>, String)>,
    pub save_failure: Option<String>,
    /// A node has changed since the last election.
    is_hurried: bool,
    /// The first full state is in the kernel.
    pub ready: bool,
    /// All of the last one is.
    pub is_enacted: bool,
    /// Something worth saving has changed.
    pub unsaved: bool,
}

impl Agent {
    /// A pass over the Services whose backends have changed, and nothing else. Returns whether that
    /// was enough.
    pub fn follow_backends(&mut self, inputs: &Inputs) -> bool {
        let is_near =
            |before: &mut Inputs| self.state.is_enacted && inputs.differ_only_in_backends(before);
        let Some(before) = self.state.inputs.take_if(is_near) else { return false };
        self.services.follow_slices(&before.objects.catalog, &inputs.objects.catalog);
        self.state.unsaved |= !Arc::ptr_eq(&before.objects, &inputs.objects);
        touch_the_reported(&mut self.services, &before.peers, &inputs.peers);
        let applied = self.apply(&inputs.peers);
        if self.outputs.word.borrow().reports != *self.probes.reports() {
            self.speak();
        }
        self.state.inputs = Some(inputs.clone());
        applied < Applied::Footprints
    }

    /// Fails only before the agent is ready. After that, whatever goes wrong is a problem to
    /// report.
    pub async fn reconcile(&mut self, inputs: Inputs) -> Result<()> {
        let mut problems: BTreeSet<_> =
            inputs.objects.problems.iter().chain(&inputs.peers.problem).cloned().collect();
        if let Err(error) = self.membership.adopt(&inputs.objects.catalog.nodes, &inputs.host) {
            problems.insert(format!("{error:#}; the earlier list of nodes is still in use"));
        }
        self.membership.key_file.follow(&inputs.peers);
        self.state.unsaved |= self.membership.enrol(&inputs.peers);
        let mut failures = BTreeSet::new();
        self.understand(&inputs, &mut failures);
        if inputs.peers.settled {
            self.state.unsaved |= self.state.key_census.follow(&self.state.cluster);
        }
        problems
            .extend(self.membership.problems(&inputs.peers, self.state.key_census.acceptance()));
        problems.extend(self.state.links.outage(&inputs.host));
        self.report_rivals(Instant::now(), &mut problems);

        // An agent changes nothing before it has the whole picture.
        if !self.state.ready {
            if let Some(problem) = &inputs.peers.problem {
                bail!("{problem}");
            }
            if !inputs.peers.settled {
                self.state.inputs = Some(inputs);
                return Ok(());
            }
        }
        let enacted = self.enact(&inputs, &mut problems, &mut failures).await;
        self.state.is_enacted = enacted.is_ok();
        match enacted {
            Err(error) if !self.state.ready => return Err(error),
            Err(error) => drop(failures.insert(format!("{error:#}"))),
            Ok(()) if !self.state.ready => {
                self.state.ready = true;
                self.services.forget_the_unserved(&self.datapath);
                info!("node {} is ready", self.membership.name);
            }
            Ok(()) => {}
        }
        self.speak();
        self.state.has_failures = !failures.is_empty();
        problems.extend(failures);
        problems.difference(&self.state.problems).for_each(|problem| warn!("{problem}"));
        (self.state.problems, self.state.inputs) = (problems, Some(inputs));
        Ok(())
    }

    /// Works out what the inputs mean, and marks the Services that they affect.
    fn understand(
        &mut self,
        Inputs { objects, host, peers }: &Inputs,
        failures: &mut BTreeSet<String>,
    ) {
        let before = self.state.inputs.clone();
        let mut rules =
            Rules { own_ports: self.own_ports.clone(), ..Rules::new(&objects.catalog, true) };
        let of_peers = peers.nodes.iter().flat_map(|(name, peer)| {
            peer.state
                .network
                .addresses
                .iter()
                .map(move |&address| (address, format!("an address of node {name}")))
        });
        for (address, whose) in host.reserved().chain(of_peers) {
            rules.reserved.entry(address).or_insert(whose);
        }
        let has_news = before.as_ref().is_none_or(|before| !Arc::ptr_eq(&before.objects, objects));
        if has_news || rules != *self.services.rules() {
            self.services.admit(&objects.catalog, rules);
            self.state.unsaved = true;
        }

        failures.extend(self.start_listener().err().map(|error| format!("{error:#}")));

        let vips = self.services.addresses();
        self.state.links =
            self.state.links.next(host, &self.interfaces, self.membership.own_addresses(), &vips);
        let cluster = self.membership.view(
            peers,
            host,
            &self.state.links,
            self.state.draining_since.is_some(),
            self.pools.listener(),
        );
        if cluster != self.state.cluster {
            log_changes(&self.state.cluster, &cluster, self.state.ready);
            (self.state.cluster, self.state.is_hurried) = (cluster, true);
            self.services.touch_all();
            self.announcer.repeat(Instant::now());
        }
        self.introduce_listener();
        let nobody = Peers::default();
        touch_the_reported(
            &mut self.services,
            before.as_ref().map_or(&nobody, |it| &it.peers),
            peers,
        );

        self.state.bid = routing::bid(host, peers, &self.membership.members);
        publish(&self.outputs.peer_addresses, self.membership.peer_addresses());
        self.speak();
        publish(&self.outputs.roster, self.membership.roster());
        publish(&self.outputs.post, self.membership.post());
    }

    pub(super) fn speak(&self) {
        let network =
            self.state.cluster.nodes.get(&self.membership.name).map(|this| this.network.clone());
        let word = NodeState {
            forwarding: self.state.ready,
            network: network.unwrap_or_default(),
            reports: self.probes.reports().clone(),
            loads: self.state.loads.0.clone(),
            unserved: self.services.lacking().map(|(name, _)| name.clone()).collect(),
            route_preference: self.state.bid,
            owned_vips: self.election.holdings(),
            is_draining: self.state.draining_since.is_some(),
            keys: self.state.rotation.clone(),
            listener: self.pools.listener(),
            address_conflicts: self.rivals.strangers(),
        };
        publish(&self.outputs.word, word);
    }

    /// Maps first, then the hooks that read them, then the routes and announcements that bring
    /// packets to the hooks.
    async fn enact(
        &mut self,
        inputs: &Inputs,
        problems: &mut BTreeSet<String>,
        failures: &mut BTreeSet<String>,
    ) -> Result<()> {
        let Inputs { host, peers, .. } = inputs;
        self.write_network(inputs, problems)?;
        self.apply(peers);
        // The guess at the maps' sizes may have been too small.
        while !self.state.ready && self.services.has_waiting() && self.datapath.grow() {
            self.datapath.finish_growing();
            self.services.resume();
            self.apply(peers);
        }
        if let Some(failure) = self.datapath.growth_failure.as_ref().filter(|_| !self.state.ready) {
            ensure!(!self.services.has_waiting(), "{failure}");
        }
        self.probes.has_just_booted = false;

        self.order_sweeps();
        let mut local = self.local_vips();
        let guards = self.guards(&local);
        let changed = guards.iter().filter(|(socket, guard)| !self.nat.has(socket, guard));
        let changed = BTreeSet::from_iter(changed.map(|(socket, _)| socket.address));
        let wanted = nat::Wanted { redirects: self.redirects(host), guards };
        let failure = self.nat.reconcile(self.needs_nat(), wanted).err();
        self.state.unguarded = failure.map(|error| (&changed & &local, format!("{error:#}")));
        if let Some((vips, failure)) = &self.state.unguarded {
            // A filter that cannot be installed closes its Service, and no other.
            local.retain(|vip| !vips.contains(vip));
            failures.insert(failure.clone());
        }
        self.elect(peers);
        let held = std::mem::replace(&mut self.state.holdings, self.election.holdings());
        self.state.unsaved |= held != self.state.holdings;
        let (vips, claims) = (self.vips(), self.claims(host));
        // The host has a VIP only while the hooks guard it.
        let kept = &host.ours.addresses & &local;
        failures.extend(addresses::reconcile(&self.netlink, &host.ours.addresses, &kept));
        self.write_vips(host, &vips, &claims, &local)?;

        let links = &self.state.links;
        let sizes = self.datapath.frontends.sizes();
        self.datapath.attach(host, links).await?;
        if self.datapath.frontends.sizes() != sizes {
            self.services.resume();
        }
        failures.extend(self.datapath.growth_failure.clone());
        self.state.rotation = self.membership.key_file.rotation();
        problems.extend(self.datapath.hooks.conflicts());
        for (device, failure) in &self.datapath.hooks.failures {
            ensure!(self.state.ready || !links.uplinks.contains(device), "{failure}");
            failures.insert(failure.clone());
        }
        let wanted = (vips.iter().filter(|(_, reach)| **reach != Reach::Node))
            .filter_map(|(&vip, _)| Some((vip, links.toward(host, vip)?.index)))
            .collect();
        failures.extend(routes::reconcile(&self.netlink, &host.ours, &wanted));
        failures.extend(addresses::reconcile(&self.netlink, &kept, &local));
        self.announcer.set(&claims, Instant::now());
        let joined =
            claims.iter().filter_map(|(&vip, by)| Some((groups::proxy_for(vip)?, by.device)));
        failures.extend(self.groups.reconcile(&self.netlink, &host.ours.groups, joined.collect()));
        failures.extend(self.export_routes(host, peers));
        // Which devices run native XDP is known only now.
        self.write_network(inputs, problems)
    }

    fn apply(&mut self, peers: &Peers) -> Applied {
        let pace = match (self.state.ready, std::mem::take(&mut self.state.is_hurried)) {
            (false, _) => Pace::Starting,
            (true, true) => Pace::Hurried,
            (true, false) => Pace::Usual,
        };
        let context = Context {
            cluster: &self.state.cluster,
            peers: peers.nodes.iter().map(|(name, peer)| (name.as_str(), &*peer.state)).collect(),
            probes: &mut self.probes,
            datapath: &mut self.datapath,
        };
        let applied = self.services.apply(pace, context);
        if let Some((proxy, _)) = &mut self.pools.running {
            proxy.set_plans(&self.services.http);
        }
        self.state.unsaved |= applied != Applied::Nothing;
        applied
    }

    pub(super) fn plans(&self) -> impl Iterator<Item = &FrontendPlan> {
        self.services.entries.values().flat_map(|entry| &entry.plan.frontends)
    }

    fn needs_nat(&self) -> bool {
        let has_pods = !self.state.links.pods.is_empty();
        self.services.footprints().any(|it| it.masquerades || (it.exempts && has_pods))
    }

    fn order_sweeps(&mut self) {
        let orders =
            gc::GcSettings::of(self.services.footprints(), self.state.draining_since.is_some());
        if self.state.orders.as_ref() != Some(&orders) {
            let _ = self.outputs.sweeping.send(orders.clone());
            self.state.orders = Some(orders);
        }
    }
}

fn touch_the_reported(services: &mut Services, before: &Peers, peers: &Peers) {
    let silence = Arc::default();
    for (node, Peer { state: new, .. }) in &peers.nodes {
        let old = before.nodes.get(node).map_or(&silence, |peer| &peer.state);
        if !Arc::ptr_eq(old, new) {
            old.unserved.symmetric_difference(&new.unserved).for_each(|name| services.touch(name));
            let (old, new) = (&old.reports, &new.reports);
            let differing =
                old.keys().chain(new.keys()).filter(|name| old.get(name) != new.get(name));
            differing.for_each(|name| services.touch(name));
        }
    }
}

fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    channel.send_if_modified(|old| std::mem::replace(old, value) != *old);
}

fn log_changes(old: &Cluster, new: &Cluster, ready: bool) {
    for (name, peer) in new.peers().filter(|_| ready) {
        let state = |node: &plan::NodeView| (node.alive, node.agent_alive);
        match state(peer) {
            now if old.nodes.get(name).map(state) == Some(now) => {}
            (true, true) => info!("node {name} is up"),
            (true, false) => warn!(
                "the agent of node {name} is silent, or the membership port is blocked; its backends stay while its datapath answers"
            ),
            (false, _) if old.nodes.get(name).is_some_and(|before| !before.alive) => {}
            (false, _) => warn!("node {name} is down"),
        }
    }
}
