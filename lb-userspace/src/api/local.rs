//! The socket by which commands reach the agent: a line with a request, and JSON in answer.

use std::{
    fs::{self, Permissions},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::Uid;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::spawn_blocking,
    time::timeout,
};

use crate::agent::{handle::AgentHandle, status::Status};
use crate::{
    api::{Errand, Report},
    listen, shutdown,
};

pub const SOCKET: &str = "agent.sock";
const MAX_REQUEST: u64 = 1 << 16;
/// Begins the line of an [`Order`].
const ERRAND: &str = "errand ";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Request {
    Status,
    /// These three are answered with the drain's progress.
    Drain,
    Undrain,
    Progress,
}

impl Request {
    const ALL: [Self; 4] = [Self::Status, Self::Drain, Self::Undrain, Self::Progress];

    fn line(self) -> &'static str {
        match self {
            Self::Status => "status\n",
            Self::Drain => "drain\n",
            Self::Undrain => "undrain\n",
            Self::Progress => "progress\n",
        }
    }
}

/// An errand, and the node that is to run it.
type Order = (Option<String>, Errand);

/// The caller holds the folder's lock, so a socket that is there is a dead agent's.
pub fn serve(dir: &Path, asker: AgentHandle) -> Result<()> {
    let path = dir.join(SOCKET);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)
        .and_then(|listener| {
            fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
        })
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    let serve = move |stream, _| timeout(PATIENCE, answer(stream, asker.clone()));
    shutdown::spawn_vital("the listener for commands", listen::accept_loop(listener, serve));
    Ok(())
}

async fn answer(mut stream: UnixStream, asker: AgentHandle) -> io::Result<()> {
    // Someone may have connected before the socket had its mode.
    let caller = Uid::from_raw(stream.peer_cred()?.uid());
    if !caller.is_root() && caller != Uid::effective() {
        return Ok(());
    }
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST)).read_line(&mut line).await?;
    let order = line.strip_prefix(ERRAND).and_then(|json| serde_json::from_str::<Order>(json).ok());
    let answer = match (order, Request::ALL.into_iter().find(|known| known.line() == line)) {
        (Some((node, errand)), _) => {
            Some(serde_json::to_vec(&asker.delegate(node.as_deref(), errand).await))
        }
        (_, Some(Request::Status)) => {
            // Large, it would hold up the heartbeats that share these threads.
            let status = asker.status().await;
            spawn_blocking(move || status.map(|it| serde_json::to_vec_pretty(&it))).await?
        }
        (_, Some(request)) => asker.drain(request).await.map(|it| serde_json::to_vec(&it)),
        (None, None) => None,
    };
    stream.write_all(&answer.transpose()?.unwrap_or_default()).await
}

/// Asks the agent that uses `dir`, which answers in JSON.
pub fn ask(dir: &Path, request: Request) -> Result<String> {
    talk(dir, request.line(), PATIENCE)
}

pub fn status(dir: &Path) -> Result<Status> {
    serde_json::from_str(&ask(dir, Request::Status)?)
        .context("cannot understand the agent's answer")
}

/// Has that agent pass an errand on to `node`, or with none run it.
pub fn delegate<T: DeserializeOwned>(dir: &Path, node: Option<&str>, errand: Errand) -> Result<T> {
    let order: Order = (node.map(Into::into), errand);
    let answer = talk(dir, &format!("{ERRAND}{}\n", serde_json::to_string(&order)?), PATIENCE)?;
    let report: Report =
        serde_json::from_str(&answer).context("cannot understand the agent's answer")?;
    Ok(serde_json::from_value(report.map_err(|problem| anyhow!(problem))?)?)
}

fn talk(dir: &Path, line: &str, patience: Duration) -> Result<String> {
    let (path, began) = (dir.join(SOCKET), Instant::now());
    let mut stream =
        std::os::unix::net::UnixStream::connect(&path).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow!("only root may use {}; run this as root", path.display())
            }
            _ => anyhow!(
                "no agent answers at {} ({error}); start one, or give its --state-dir",
                path.display()
            ),
        })?;
    let mut answer = String::new();
    stream.set_read_timeout(Some(patience))?;
    let outcome =
        stream.write_all(line.as_bytes()).and_then(|()| stream.read_to_string(&mut answer));
    // The agent is as patient, so it may be the one to give up, and then it just hangs up.
    let has_timed_out = match &outcome {
        Ok(_) => answer.is_empty() && began.elapsed() >= patience,
        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
    };
    ensure!(
        !has_timed_out,
        "the agent did not answer within {}; see its log, and whether the node is overloaded",
        humantime::format_duration(patience)
    );
    ensure!(
        outcome.is_ok_and(|len| len > 0),
        "the agent hung up without an answer, as it does while it starts or stops; try again, or see its log"
    );
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use std::{io::BufRead, os::unix::net::UnixListener, thread};

    use super::*;

    #[test]
    fn a_timeout_and_a_hang_up_are_each_called_that() {
        let dir = tempfile::tempdir().unwrap();
        let agent = UnixListener::bind(dir.path().join(SOCKET)).unwrap();
        let complaint = |patience| talk(dir.path(), "status\n", patience).unwrap_err().to_string();
        thread::scope(|scope| {
            scope.spawn(|| io::BufReader::new(agent.accept().unwrap().0).lines().next());
            assert!(complaint(PATIENCE).contains("hung up"));
        });
        assert!(complaint(Duration::from_millis(50)).contains("did not answer within 50ms"));
    }
}
