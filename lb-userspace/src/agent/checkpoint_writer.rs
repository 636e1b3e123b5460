//! Writes the saved state in the background, one write at a time.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::task::{JoinError, JoinHandle, spawn_blocking};
use tracing::warn;

use super::{checkpoint::Checkpoint, reconcile::Agent};

/// With thousands of Services a write takes a while, and is followed by a pause this many times as
/// long.
const PAUSE: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);

/// Keeps the outcome of writing a file as a problem for the status, and logs one that is new.
pub fn note_failure(known: &mut Option<String>, outcome: Result<()>) {
    let failure = outcome.err().map(|error| {
        format!("{error:#}; mend that before the agent restarts, or it forgets what has changed")
    });
    failure.iter().filter(|_| failure != *known).for_each(|failure| warn!("{failure}"));
    *known = failure;
}

pub struct CheckpointWriter {
    dir: PathBuf,
    /// It tells when the next may begin.
    running: Option<JoinHandle<(Instant, Result<()>)>>,
    rests_until: Instant,
    /// Since when Services have been waiting in the queue.
    busy_since: Option<Instant>,
}

impl CheckpointWriter {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, running: None, rests_until: Instant::now(), busy_since: None }
    }

    pub fn save_if_idle(&mut self, agent: &mut Agent) {
        if let Some(done) = self.running.as_mut().and_then(FutureExt::now_or_never) {
            self.conclude(done, agent);
        }
        // Without a backlog, what is saved is in the kernel too.
        let now = Instant::now();
        self.busy_since = agent.services.has_backlog().then(|| self.busy_since.unwrap_or(now));
        let may_wait = self.busy_since.is_some_and(|since| now < since + LONGEST_PAUSE);
        if self.running.is_none() && self.rests_until <= now && !may_wait {
            self.start(agent);
        }
    }

    pub async fn finish(&mut self, agent: &mut Agent) {
        self.wait(agent).await;
        self.start(agent);
        self.wait(agent).await;
    }

    async fn wait(&mut self, agent: &mut Agent) {
        if let Some(running) = &mut self.running {
            let done = running.await;
            self.conclude(done, agent);
        }
    }

    fn conclude(&mut self, done: Result<(Instant, Result<()>), JoinError>, agent: &mut Agent) {
        let (rests_until, outcome) =
            done.unwrap_or_else(|error| (Instant::now(), Err(error.into())));
        (self.running, self.rests_until) = (None, rests_until);
        if outcome.is_err() {
            (agent.state.unsaved, self.rests_until) = (true, rests_until + RETRY);
        }
        note_failure(&mut agent.state.save_failure, outcome);
    }

    fn start(&mut self, agent: &mut Agent) {
        let is_due = agent.state.ready && agent.state.unsaved;
        let Some(inputs) = agent.state.inputs.as_ref().filter(|_| is_due) else { return };
        let served = agent.services.entries.iter().filter_map(|(name, entry)| {
            Some((name.clone(), entry.served.as_ref()?.service.clone()))
        });
        let saved = Checkpoint {
            stale_since: inputs.objects.stale_since,
            served: served.collect(),
            histories: agent.services.histories.clone(),
            reports: agent.probes.reports().clone(),
            holdings: agent.state.holdings.clone(),
            shares: agent
                .services
                .entries
                .iter()
                .map(|(name, it)| (name.clone(), it.share.clone()))
                .collect(),
            key_census: agent.state.key_census.clone(),
            kept_in_a_tie: agent.state.kept_in_a_tie.clone(),
            is_draining: agent.state.draining_since.is_some(),
            members: agent.membership.members.clone(),
            ..Checkpoint::default()
        };
        let (dir, objects) = (self.dir.clone(), inputs.objects.clone());
        self.running = Some(spawn_blocking(move || {
            let (began, cluster) = (Instant::now(), objects.catalogued().cloned().collect());
            let outcome = Checkpoint { files: objects.files.clone(), cluster, ..saved }.store(&dir);
            (Instant::now() + LONGEST_PAUSE.min(PAUSE * began.elapsed()), outcome)
        }));
        agent.state.unsaved = false;
    }
}
