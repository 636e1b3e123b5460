//! The two reasons to stop: a request, and the end of a task that the process cannot do without.

use std::{io, sync::LazyLock};

use anyhow::anyhow;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// The first vital task that has ended.
static ENDED: LazyLock<watch::Sender<Option<&'static str>>> = LazyLock::new(Default::default);

/// Listens from now on. The result ends with the first SIGTERM or SIGINT. The first process of a
/// container gets no signal that it does not handle.
pub fn requested() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Held by a task or a thread for as long as it runs.
#[must_use]
pub struct Vital(&'static str);

/// However its holder ends, by a panic too, [`failure`] tells of it. The process had better exit
/// and be started again than go on looking healthy.
pub fn vital(task: &'static str) -> Vital {
    Vital(task)
}

pub fn spawn_vital(task: &'static str, work: impl Future + Send + 'static) {
    let vital = vital(task);
    tokio::spawn(async move {
        let _vital = vital;
        work.await;
    });
}

impl Vital {
    /// The task is no longer needed.
    pub fn dismiss(self) {
        std::mem::forget(self);
    }
}

impl Drop for Vital {
    fn drop(&mut self) {
        ENDED.send_modify(|ended| *ended = ended.or(Some(self.0)));
    }
}

/// Ends once a vital task has.
pub async fn failure() -> anyhow::Error {
    let task = ENDED.subscribe().wait_for(Option::is_some).await.ok().and_then(|task| *task);
    anyhow!("{} has ended, which is a bug in Penstock; start it again", task.unwrap_or("a task"))
}
