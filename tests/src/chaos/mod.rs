//! Faults of every kind, overlapping at random, under a [`Load`](crate::load::Load).
//!
//! A [`Schedule`] is drawn from a seed, a [`Run`] inflicts it on a cluster with a real API server,
//! and a [`Report`] tells what the clients saw. `docs/reliability.md` has the method.

mod deployment;
mod fault;
mod journal;
mod report;
mod schedule;
pub mod soak;
mod stage;
mod wiring;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use self::{fault::Episode, stage::Stage};
pub use self::{report::Report, schedule::Schedule};
use crate::{
    Attach, Lab,
    load::{Load, Shape},
};

const NODES: usize = 5;
/// TCP may wait two minutes before it sends a segment again.
const LONGEST_BACKOFF: Duration = Duration::from_secs(130);

pub struct Setup {
    pub attach: Attach,
    /// Of every agent.
    pub flags: Vec<&'static str>,
    /// Another release, which nodes change to and from as they are upgraded.
    pub against: Option<PathBuf>,
    pub load: Shape,
}

impl From<Attach> for Setup {
    fn from(attach: Attach) -> Self {
        let load = Shape { streams: 1_000, pause: Duration::from_secs(1), rate: 100 };
        Self { attach, flags: Vec::new(), against: None, load }
    }
}

pub struct Run {
    stage: Arc<Stage>,
    began: Instant,
    workers: Vec<Worker>,
}

/// The thread that inflicts one target's faults.
struct Worker {
    done: mpsc::Receiver<Vec<Episode>>,
    /// The programs that a thread starts die with it, so it stays until this is dropped.
    _keep: mpsc::Sender<()>,
}

impl Run {
    /// Returns once the load runs and the faults have begun.
    pub fn start(setup: Setup, schedule: &Schedule) -> Self {
        let (stage, began) = (Arc::new(Stage::set(setup)), Instant::now());
        let mut workers = BTreeMap::<_, Vec<_>>::new();
        for entry in &schedule.entries {
            workers.entry(entry.fault.target()).or_default().push(entry.clone());
        }
        let work = |entries: Vec<schedule::Entry>| {
            let ((finish, done), (_keep, kept)) = (mpsc::channel(), mpsc::channel());
            let stage = Arc::clone(&stage);
            thread::spawn(move || {
                let inflict = move |entry: schedule::Entry| {
                    sleep_until(began + entry.begins);
                    stage.inflict(entry.fault, entry.lasts)
                };
                let _ = finish.send(entries.into_iter().map(inflict).collect());
                let _ = kept.recv();
            });
            Worker { done, _keep }
        };
        let workers = workers.into_values().map(work).collect();
        Self { stage, began, workers }
    }

    pub fn lab(&self) -> &Lab {
        &self.stage.cluster.lab
    }

    pub fn load(&self) -> &Load {
        &self.stage.load
    }

    /// Waits until every fault is over, and every stream has had its chance to go on.
    pub fn finish(&mut self) -> Report {
        let outcomes: Vec<_> = self.workers.iter().map(|worker| worker.done.recv().ok()).collect();
        let episodes = outcomes.into_iter().collect::<Option<Vec<_>>>();
        let episodes = episodes.expect("a fault could not be inflicted").concat();
        self.lab().settle();
        let calm = Instant::now();
        while self.load().stalled(calm) > 0 && calm.elapsed() < LONGEST_BACKOFF {
            thread::sleep(Duration::from_millis(100));
        }
        self.report(episodes, calm)
    }

    /// Judges only breaks and losses, at once, for a test that has done harm of its own.
    pub fn review(&self) -> Report {
        self.report(Vec::new(), self.began)
    }

    /// A stream has stalled if nothing that it sent since `calm` has come back.
    fn report(&self, episodes: Vec<Episode>, calm: Instant) -> Report {
        let load = self.load();
        let attempts = load.attempts(self.began, self.began.elapsed());
        Report::new(episodes, attempts, load.broken(), load.stalled(calm), load.longest_wait())
    }

    /// The faults, what the clients lost and every agent's log, in the order of time.
    pub fn history(&self, report: &Report) -> String {
        let own = self.stage.journal.lines().into_iter();
        let losses = report.losses().map(|(at, what)| journal::line(at, &what));
        let agents = self.lab().nodes.iter().flat_map(|node| {
            let log = node.agent.log();
            let signed = |line: &str| line.replacen(' ', &format!(" {} ", node.name()), 1);
            log.lines().map(signed).collect::<Vec<_>>()
        });
        let mut lines: Vec<_> = own.chain(losses).chain(agents).collect();
        lines.sort();
        lines.join("\n") + "\n"
    }
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}
