//! Reads the checkpoint from its file, and writes it there in the background, one write at a time.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::FutureExt;
use tokio::task::{JoinError, JoinHandle, spawn_blocking};
use tracing::warn;

use super::core::{Checkpoint, Core};
use crate::{
    dataplane::bpf::Histories,
    model::{Problem, cause},
    private_file,
};

pub const FILE: &str = "state.json";
/// With thousands of Services a write takes a while, and is followed by a pause this many times as
/// long.
const PAUSE: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);

pub fn load(dir: &Path) -> Checkpoint {
    let path = dir.join(FILE);
    let saved = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Checkpoint::default(),
        bytes => bytes.and_then(|bytes| Checkpoint::parse(&bytes)),
    };
    let saved = saved
        .inspect_err(|error| warn!("starting without {}: {error}", path.display()))
        .unwrap_or_default();
    let written = || fs::metadata(&path).and_then(|file| file.modified()).ok();
    Checkpoint { stale_since: saved.stale_since.or_else(written), ..saved }
}

/// Keeps the result of writing a file as a problem for the status, and logs one that is new.
pub fn note_failure(known: &mut Option<Problem>, result: Result<()>) {
    let failure = result.err().map(|error| Problem::StateFile { cause: cause(error) });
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
    pub failure: Option<Problem>,
}

impl CheckpointWriter {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, running: None, rests_until: Instant::now(), busy_since: None, failure: None }
    }

    pub fn save_if_idle(&mut self, core: &mut Core, histories: &Histories) {
        if let Some(done) = self.running.as_mut().and_then(FutureExt::now_or_never) {
            self.conclude(done);
        }
        // Without a backlog, what is saved is in the kernel too.
        let now = Instant::now();
        self.busy_since = core.has_backlog().then(|| self.busy_since.unwrap_or(now));
        let may_wait = self.busy_since.is_some_and(|since| now < since + LONGEST_PAUSE);
        if self.running.is_none() && self.rests_until <= now && !may_wait {
            self.start(core, histories);
        }
    }

    pub async fn finish(&mut self, core: &mut Core, histories: &Histories) {
        self.wait().await;
        self.start(core, histories);
        self.wait().await;
    }

    async fn wait(&mut self) {
        if let Some(running) = &mut self.running {
            let done = running.await;
            self.conclude(done);
        }
    }

    fn conclude(&mut self, done: Result<(Instant, Result<()>), JoinError>) {
        let (rests_until, result) =
            done.unwrap_or_else(|error| (Instant::now(), Err(error.into())));
        (self.running, self.rests_until) = (None, rests_until);
        if result.is_err() {
            self.rests_until += RETRY;
        }
        note_failure(&mut self.failure, result);
    }

    fn start(&mut self, core: &mut Core, histories: &Histories) {
        if !core.take_unsaved() && self.failure.is_none() {
            return;
        }
        let ((checkpoint, objects), histories, dir) =
            (core.checkpoint(), histories.clone(), self.dir.clone());
        self.running = Some(spawn_blocking(move || {
            let (began, cluster) = (Instant::now(), objects.in_use().cloned().collect());
            let checkpoint =
                Checkpoint { files: objects.files.clone(), cluster, histories, ..checkpoint };
            let result = private_file::write(&dir.join(FILE), |out| checkpoint.write(out));
            (Instant::now() + LONGEST_PAUSE.min(PAUSE * began.elapsed()), result)
        }));
    }
}
