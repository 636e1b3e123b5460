//! Garbage collection: removes the entries of flows that have ended or fallen silent, and counts the rest. During a
//! map migration it moves them too, so that nothing else in the agent touches the tables meanwhile.

mod pass;
mod resets;

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::{
    net::time::Timestamp,
    pinned::{counters::Event, flow::Detour, layout::Kind},
};
use tokio::sync::watch;
use tracing::warn;

use self::{
    pass::{Pass, PassCounts},
    resets::Resets,
};
use super::{Bpf, Timers, counters::Counters, migrate::Stage};
use crate::{
    api::status::FlowCounts,
    plan::{GcSettings, Loads},
    shutdown,
};

/// The shortest pause that a Service can ask for.
const MIN_PAUSE: Duration = Duration::from_millis(200);
/// No node establishes flows faster than one in this time.
const PER_FLOW: Duration = Duration::from_micros(5);
/// The shortest time between two looks at how full the table is.
const MIN_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Default)]
pub struct GcReport {
    /// What is left.
    pub counts: FlowCounts,
    pub loads: Loads,
    /// The live flows that came by an uplink, and when their count began.
    pub served: (u64, Timestamp),
    /// The time until the next.
    pub period: Duration,
}

pub struct FlowGc {
    stage: watch::Receiver<Arc<Stage>>,
    capacity: u64,
    counters: Counters,
    resets: Resets,
    timers: Timers,
    /// The half-open flows that are known to have been collected or evicted.
    accounted: Option<u64>,
    /// The count of [`Self::arrivals`] at which there was last no flow at all.
    empty_at: Option<u64>,
}

impl Bpf {
    pub fn flow_gc(&self, timers: Timers) -> Result<FlowGc> {
        Ok(FlowGc {
            stage: self.migration.follow(),
            capacity: self.flow_limits.established,
            counters: Counters::open(&self.ebpf)?,
            resets: Resets::new().context("cannot open a raw socket")?,
            accounted: None,
            empty_at: None,
            timers,
        })
    }
}

impl FlowGc {
    /// Runs on a thread of its own, since a full table takes a while. It begins with its first
    /// settings: without them, it might end flows that have longer to live.
    pub fn start(mut self) -> (mpsc::Sender<GcSettings>, watch::Receiver<GcReport>) {
        let (settings, inbox) = mpsc::channel();
        let (publisher, report) = watch::channel(GcReport::default());
        thread::spawn(move || {
            let _critical = shutdown::critical("the flow GC");
            self.run(&inbox, &publisher)
        });
        (settings, report)
    }

    fn run(
        &mut self,
        inbox: &Receiver<GcSettings>,
        publisher: &watch::Sender<GcReport>,
    ) -> Option<()> {
        let (mut settings, mut is_crowded) = (inbox.recv().ok()?, false);
        loop {
            let (started, before) = (Instant::now(), self.arrivals());
            let stage = self.stage.borrow().clone();
            let report =
                stage.carry_over().and_then(|()| self.collect(&stage, &settings, is_crowded));
            // Short timeouts and counts call for more passes, up to a tenth of a CPU's time.
            let took = started.elapsed();
            let wanted = if stage.is_moving() { Duration::ZERO } else { settings.pause() };
            let pause = wanted.max(MIN_PAUSE).max(9 * took).min(self.timers.sweep_interval);
            match report {
                Ok(report) => drop(publisher.send(GcReport { period: pause + took, ..report })),
                Err(error) => warn!("the flow GC has failed: {error}"),
            }

            // So does a table that fills up, up to half.
            let room =
                (self.capacity * 3 / 4).saturating_sub(publisher.borrow().counts.established);
            let poll = PER_FLOW.saturating_mul(room as u32).max(MIN_POLL).max(took);
            let due = Instant::now() + pause;
            is_crowded = loop {
                match inbox.recv_timeout(poll.min(due.saturating_duration_since(Instant::now()))) {
                    Ok(newer) => settings = inbox.try_iter().last().unwrap_or(newer),
                    Err(RecvTimeoutError::Disconnected) => return None,
                    Err(_) if self.arrivals().saturating_sub(before) > room => break true,
                    Err(_) if Instant::now() < due => continue,
                    Err(_) => {}
                }
                break room == 0;
            };
        }
    }

    /// How often a flow has sought a place in the established table.
    fn arrivals(&self) -> u64 {
        self.counters.event(Event::Established) + self.counters.event(Event::TableFull)
    }

    /// In a crowded table, the flows that have ended do not linger.
    fn collect(
        &mut self,
        stage: &Stage,
        settings: &GcSettings,
        is_crowded: bool,
    ) -> io::Result<GcReport> {
        let linger = if is_crowded { Duration::ZERO } else { self.timers.linger };
        let (now, timers) = (super::now(), Timers { linger, ..self.timers });
        let mut pass = Pass { now, timers, settings, resets: &self.resets, loads: Loads::new() };
        let (flows, detours) = (stage.table(Kind::Flows), stage.table::<Detour>(Kind::Detours));
        // Even empty, the table has two million buckets to walk.
        let arrivals = Some(self.arrivals()).filter(|_| !stage.is_moving());
        let established = match arrivals {
            Some(_) if arrivals == self.empty_at => PassCounts::default(),
            _ => pass.collect_from(&flows, None)?,
        };
        let opened = self.counters.event(Event::Opened);
        let half_open = pass.collect_from(&stage.table(Kind::HalfOpen), Some(&flows))?;

        let mut counts =
            FlowCounts { established: established.left, half_open: half_open.left, detours: 0 };
        detours.for_each(|key, detour| {
            if detour.seen + pass.idle(key.protocol, settings.get(key)) < now {
                detours.take(key);
            } else {
                counts.detours += 1;
            }
        })?;
        let loads = pass.loads;
        self.empty_at = arrivals.filter(|_| !established.found_any && !half_open.found_any);
        self.count_evictions(opened, &half_open);
        self.counters.add_events(Event::Expired, established.expired + half_open.expired);
        let served = (established.served + half_open.served, now);
        Ok(GcReport { counts, loads, served, period: Duration::ZERO })
    }

    /// The kernel does not say what it evicts. But a flow that was `opened` before the pass, and
    /// has not been settled by now, must have been found by it.
    fn count_evictions(&mut self, opened: u64, pass: &PassCounts) {
        let settled = self.counters.event(Event::Settled);
        let missing = opened.wrapping_sub(settled).wrapping_sub(pass.left + pass.removed);
        // The first pass sets the mark, high enough for whatever was under way.
        let under_way = || 2 * self.counters.event(Event::Opened).saturating_sub(opened);
        let known = self.accounted.unwrap_or_else(|| missing.wrapping_add(under_way()));
        let evicted = missing.wrapping_sub(known).cast_signed().max(0).cast_unsigned();
        self.counters.add_events(Event::Evicted, evicted);
        self.accounted = Some(known.wrapping_add(evicted + pass.removed));
    }
}
