//! The agent: starts the tasks at the edges, and reconciles whenever one of them has news.

pub mod checkpoint;
mod checkpoint_writer;
mod drain;
mod handle;
mod http;
pub mod keys;
mod loads;
mod membership;
mod metrics;
mod network;
mod options;
mod owners;
pub mod pools;
mod readiness;
mod reconcile;
mod relays;
mod retry;
mod routing;
mod services;
mod source;
mod status;
mod symptoms;
mod vips;

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    pin::{Pin, pin},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use lb_common::wire::claim::NeighbourEvent;
use tokio::{
    sync::{mpsc, watch},
    task::{spawn_blocking, yield_now},
    time::{MissedTickBehavior, interval, interval_at},
};
use tracing::{info, warn};

pub use self::options::{Options, PinDir, StateDir};
use self::{
    checkpoint::Checkpoint,
    checkpoint_writer::CheckpointWriter,
    handle::{AgentHandle, Command, Commands},
    keys::KeyFile,
    membership::Membership,
    owners::Rivals,
    pools::Pools,
    reconcile::{Agent, Inputs, Outputs, State},
    retry::Retry,
    services::Services,
    source::Source,
};
use crate::{
    api::{
        DrainAction, MAX_SYMPTOMS, peer,
        status::{Sizes, Status},
    },
    cluster::{self, NodeState, Peers, Ports},
    dataplane::{
        announce::Announcer,
        bpf::{Datapath, Pins, PreallocatedMaps, gc::GcReport, sys},
        netlink::{self, groups::Groups, nat},
    },
    election::Election,
    health::{HealthChecker, Outcome},
    model::Host,
    monitoring::Watchdog,
    preflight, shutdown,
};

/// The pace of the lease, of announcements and of saving.
const TICK: Duration = Duration::from_millis(250);
/// When free memory is given back: once the start is over, and then now and again.
const FIRST_TRIM: Duration = Duration::from_secs(5);
const TRIM: Duration = Duration::from_secs(60);
/// How many frames about VIPs are taken at once, so that a flood holds nothing else up.
const MAX_HEARD: usize = 8192;

/// How much of a pass some news calls for, at the least.
#[derive(PartialEq)]
enum Due {
    Nothing,
    /// What else has changed shows in the [`Inputs`].
    Backends,
    Everything,
}

impl From<bool> for Due {
    fn from(is_due: bool) -> Self {
        if is_due { Self::Everything } else { Self::Nothing }
    }
}

/// Everything that the agent waits for.
struct Sources {
    objects: Source,
    host: watch::Receiver<Arc<Host>>,
    peers: watch::Receiver<Arc<Peers>>,
    outcomes: mpsc::Receiver<Outcome>,
    questions: Commands,
    swept: watch::Receiver<GcReport>,
    heard: mpsc::Receiver<NeighbourEvent>,
}

/// Runs until it is told to stop. The programs go on forwarding after that.
pub async fn run(options: Options) -> Result<()> {
    preflight::kernel()?;
    preflight::privileges()?;
    let netlink = netlink::connect()?;
    let first_look = netlink::read_host(&netlink).await?;
    options.interfaces.iter().try_for_each(|name| network::check_interface(&first_look, name))?;

    let state_dir = &options.state.state_dir;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(state_dir)
        .with_context(|| format!("cannot make {}", state_dir.display()))?;
    let _state_lock = preflight::lock(state_dir)?;
    let has_pins = || Pins::existing(&options.pins.pin_dir).is_some();
    let blanks = (!has_pins()).then(|| PreallocatedMaps::begin(options.limits));
    let mut saved = Checkpoint::load(state_dir);
    let mut objects = source::open(&options, &mut saved).await?;

    let (asker, mut questions) = handle::channel();
    let meters = Arc::new(metrics::Meters::new(options.metrics_limit));
    let watchdog = Watchdog::default();
    http::serve(options.metrics_addr, asker.clone(), meters.clone(), watchdog.clone()).await?;
    crate::api::local::serve(state_dir, asker.clone())?;

    let name = match &options.node_name {
        Some(name) => name.clone(),
        None => nix::unistd::gethostname()?.to_string_lossy().to_lowercase(),
    };
    let mut stop = pin!(shutdown::requested()?);
    tokio::select! {
        () = source::complete(&mut objects, &name, &options, &mut questions) => {}
        () = &mut stop => return Ok(()),
        error = shutdown::failure() => return Err(error),
    }
    saved.reports.retain(|service, _| objects.borrow().catalog.services.contains_key(service));
    let ports = Ports { tunnel: options.tunnel_port, membership: options.membership_port };
    let mut key_file = KeyFile::new(options.key_file.clone(), state_dir);
    // A node on its own may well have none.
    let _ = key_file.read();
    let mut membership = Membership::new(name, ports, options.timing, key_file);
    membership.members = saved.members;
    let host = netlink::read_host(&netlink).await?;
    membership.adopt(&objects.borrow().catalog.nodes, &host)?;

    let has_just_booted = !saved.served.is_empty() && !has_pins();
    let pins = Pins::prepare(&options.pins.pin_dir)?;
    let _pin_lock = preflight::lock(pins.dir())?;
    let sizes = Sizes::for_start(&objects.borrow().catalog, options.limits.ceiling());
    let datapath = Datapath::load(
        pins,
        options.attach,
        (&options.limits, sizes),
        blanks,
        options.timers,
        options.trace_packets,
    )?;

    let (sweeping, swept) = datapath.sweeper(options.timers)?.start();
    let outputs = Outputs {
        roster: watch::Sender::new(membership.roster()),
        word: watch::Sender::new(NodeState {
            reports: saved.reports.clone(),
            ..NodeState::default()
        }),
        peer_addresses: watch::Sender::new(membership.peer_addresses()),
        post: watch::Sender::new(None),
        sweeping,
    };
    shutdown::spawn_vital(
        "the server for other agents' questions",
        peer::serve(outputs.post.subscribe(), asker),
    );
    let (mut probes, outcomes) = HealthChecker::new(saved.reports);
    probes.has_just_booted = has_just_booted;
    let heard = datapath.heard()?;
    let host = netlink::watch(netlink.clone(), outputs.peer_addresses.subscribe()).await?;
    let mut agent = Agent {
        interfaces: options.interfaces.clone(),
        route_table: options.route_table,
        own_ports: options.own_ports(),
        services: Services::new(
            saved.served,
            saved.shares,
            saved.histories,
            options.limits.ceiling(),
        ),
        election: Election::new(saved.holdings),
        rivals: Rivals::default(),
        announcer: Announcer::new(options.announce_interval)?,
        groups: Groups::default(),
        nat: nat::Rules::default(),
        pools: Pools::new(&options.http, state_dir),
        state: State::default(),
        membership,
        probes,
        datapath,
        netlink,
        outputs,
    };
    (agent.state.key_census, agent.state.kept_in_a_tie) = (saved.key_census, saved.kept_in_a_tie);
    agent.set_draining(saved.is_draining);
    // The first word must already be true, or peers would move this node's addresses away.
    agent
        .reconcile(Inputs {
            objects: objects.borrow().clone(),
            host: host.borrow().clone(),
            peers: Arc::default(),
        })
        .await?;
    let peers = cluster::watch(agent.outputs.roster.subscribe(), agent.outputs.word.subscribe());
    let sources = Sources { objects, host, peers, outcomes, questions, swept, heard };
    serve(agent, sources, (&meters, watchdog), &options, stop).await
}

async fn serve(
    mut agent: Agent,
    mut sources: Sources,
    (meters, watchdog): (&metrics::Meters, Watchdog),
    options: &Options,
    mut stop: Pin<&mut impl Future<Output = ()>>,
) -> Result<()> {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut rounds = interval(cluster::TICK);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut saver = CheckpointWriter::new(options.state.state_dir.clone());
    let (mut retry, mut failure) = (Retry::default(), pin!(shutdown::failure()));
    tokio::spawn(async {
        let mut trims = interval_at((Instant::now() + FIRST_TRIM).into(), TRIM);
        loop {
            trims.tick().await;
            let _ = spawn_blocking(sys::trim_heap).await;
        }
    });
    // Once the agent is told to stop, the HTTP requests that it waits for.
    let mut requests = None;
    loop {
        if agent.state.ready {
            watchdog.feed();
        }
        let due = tokio::select! {
            error = &mut failure => {
                saver.finish(&mut agent).await;
                return Err(error);
            }
            () = yield_now(), if agent.state.is_enacted && agent.services.has_backlog() => Due::Backends,
            Ok(()) = sources.objects.changed() => Due::Backends,
            Ok(()) = sources.peers.changed() => Due::Backends,
            Ok(()) = sources.host.changed() => Due::Everything,
            Some(outcome) = sources.outcomes.recv() => {
                let waiting = std::iter::from_fn(|| sources.outcomes.try_recv().ok());
                let changed = agent.probes.observe(std::iter::once(outcome).chain(waiting));
                changed.iter().for_each(|service| agent.services.touch(service));
                if changed.is_empty() { Due::Nothing } else { Due::Backends }
            }
            Ok(()) = sources.swept.changed() => {
                agent.take_count(&sources.swept.borrow_and_update());
                Due::Nothing
            }
            Some(question) = sources.questions.recv() => {
                answer(&mut agent, question, &sources.swept, &mut saver).await.into()
            }
            Some(first) = sources.heard.recv() => {
                let waiting = std::iter::from_fn(|| sources.heard.try_recv().ok());
                agent.hear(std::iter::once(first).chain(waiting).take(MAX_HEARD), Instant::now()).into()
            }
            _ = rounds.tick(), if agent.election.is_astir() => agent.tick_election().into(),
            _ = ticks.tick() => {
                saver.save_if_idle(&mut agent);
                (tick(&mut agent, &mut retry) | agent.datapath.patrol().await).into()
            }
            () = &mut stop, if requests.is_none() => {
                let Some(in_flight) = agent.pools.leave() else { break };
                requests = Some(Box::pin(in_flight));
                Due::Everything
            }
            Some(()) = OptionFuture::from(requests.as_mut()) => break,
        };
        if due != Due::Nothing {
            let started = Instant::now();
            let inputs = Inputs {
                objects: sources.objects.borrow_and_update().clone(),
                host: sources.host.borrow_and_update().clone(),
                peers: sources.peers.borrow_and_update().clone(),
            };
            if due == Due::Everything || !agent.follow_backends(&inputs) {
                agent.reconcile(inputs).await?;
            }
            if agent.state.ready && !meters.is_ready() {
                // Nobody listens unless systemd has started it.
                let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
            }
            meters.reconciled(started.elapsed(), agent.state.ready);
        }
    }
    saver.finish(&mut agent).await;
    info!("stopping; the datapath keeps forwarding until `penstock cleanup`");
    Ok(())
}

/// Returns whether a pass is due.
async fn answer(
    agent: &mut Agent,
    question: Command,
    swept: &watch::Receiver<GcReport>,
    saver: &mut CheckpointWriter,
) -> bool {
    let was_draining = agent.state.draining_since;
    match question {
        Command::Status(answer) => drop(answer.send(Status::of(agent, swept.borrow().census))),
        Command::Readiness(pods, answer) => {
            drop(answer.send(pods.iter().map(|pod| agent.vouch_for(pod)).collect()))
        }
        Command::Symptoms(after, answer) => drop(answer.send(agent.symptoms(&after, MAX_SYMPTOMS))),
        Command::Diagnostics(answer) => drop(answer.send(agent.diagnostics())),
        Command::Drain(request, answer) => {
            if let DrainAction::Drain | DrainAction::Undrain = request {
                agent.set_draining(matches!(request, DrainAction::Drain));
                // Whoever is told so may reboot the node at once.
                saver.finish(agent).await;
            }
            let _ = answer.send(agent.progress(&swept.borrow()));
        }
    }
    agent.state.draining_since != was_draining
}

/// Returns whether a pass is due.
fn tick(agent: &mut Agent, retry: &mut Retry) -> bool {
    if !agent.state.ready {
        return false;
    }
    let now = Instant::now();
    let lapsed = agent
        .datapath
        .renew_lease()
        .inspect_err(|error| warn!("cannot renew the lease: {error}"))
        .unwrap_or(false);
    if lapsed {
        agent.announcer.repeat(now);
    }
    agent.election.rest(TICK.div_duration_f32(cluster::TICK).round() as u32);
    agent.announcer.tick(now);
    agent.balance(now);
    let lost_rules = agent.nat.is_lost(now);
    if agent.datapath.reclaim(now) {
        agent.services.resume();
    }
    agent.services.share_out();
    // One that cannot be read just now is no reason to give up the last.
    let has_new_key = agent.membership.key_file.read().unwrap_or(false);
    let has_failures = agent.state.has_failures
        || agent.services.has_failures()
        || agent.datapath.growth_failure.is_some();
    let retries = retry.is_due(has_failures, now);
    if retries {
        agent.services.retry();
        agent.datapath.growth_failure = None;
    }
    lapsed || has_new_key || lost_rules || retries || agent.rivals.has_news(now)
}
