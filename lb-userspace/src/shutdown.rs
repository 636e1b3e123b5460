//! The two reasons to stop: a request, and the end of a task that the process cannot do without.

use std::{future::pending, io, sync::LazyLock};

use anyhow::anyhow;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

static TASKS: LazyLock<Tasks> = LazyLock::new(Tasks::default);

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

/// However its holder ends, by a panic too, [`failure`] tells of it. The process had better exit
/// and be started again than go on looking healthy.
pub fn critical(task: &'static str) -> CriticalTask {
    TASKS.critical(task)
}

pub fn spawn_critical(task: &'static str, work: impl Future + Send + 'static) {
    spawn_critical_until(task, work, pending());
}

/// Once `stop` ends, the work is dropped, and that is no failure.
pub fn spawn_critical_until(
    task: &'static str,
    work: impl Future + Send + 'static,
    stop: impl Future<Output = ()> + Send + 'static,
) {
    tokio::spawn(critical(task).during(work, stop));
}

/// Ends once a critical task has.
pub async fn failure() -> anyhow::Error {
    TASKS.failure().await
}

/// Holds the name of the first critical task that has ended.
#[derive(Clone, Default)]
struct Tasks(watch::Sender<Option<&'static str>>);

impl Tasks {
    fn critical(&self, task: &'static str) -> CriticalTask {
        CriticalTask { task: Some(task), tasks: self.clone() }
    }

    async fn failure(&self) -> anyhow::Error {
        let task = self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|task| *task);
        let task = task.unwrap_or("a task");
        anyhow!("{task} has ended, which is a bug in Penstock; start it again")
    }
}

/// Held by a task or a thread for as long as it runs.
#[must_use]
pub struct CriticalTask {
    /// `None` once it is no longer needed.
    task: Option<&'static str>,
    tasks: Tasks,
}

impl CriticalTask {
    async fn during(mut self, work: impl Future, stop: impl Future<Output = ()>) {
        tokio::select! {
            biased;
            () = stop => self.task = None,
            _ = work => {}
        }
    }
}

impl Drop for CriticalTask {
    fn drop(&mut self) {
        self.tasks.0.send_modify(|ended| *ended = ended.or(self.task));
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures_util::FutureExt;

    use super::*;

    fn failure_of(tasks: &Tasks) -> Option<String> {
        tasks.failure().now_or_never().map(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_task_that_returns_is_a_failure_unless_it_was_no_longer_needed() {
        let tasks = Tasks::default();
        tasks.critical("the listener").during(pending::<()>(), ready(())).await;
        assert_eq!(failure_of(&tasks), None);
        tasks.critical("the watch").during(ready(()), pending()).await;
        assert!(failure_of(&tasks).unwrap().starts_with("the watch has ended"));
    }

    #[tokio::test]
    async fn a_task_that_panics_is_a_failure() {
        let tasks = Tasks::default();
        let task = tasks.critical("the flow GC").during(async { panic!("a bug") }, pending());
        assert!(tokio::spawn(task).await.unwrap_err().is_panic());
        assert!(failure_of(&tasks).unwrap().starts_with("the flow GC has ended"));
    }
}
