//! The local transport: a Unix socket that only root may use. A request is one line, and its response
//! is JSON up to the end of the stream.

use std::{
    fs::{self, Permissions},
    future::pending,
    io::{self, Read, Write},
    os::unix::{fs::PermissionsExt, net},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::Uid;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy, sink},
    net::{UnixListener, UnixStream},
    task::spawn_blocking,
    time::timeout,
};

use super::{DrainAction, Handler, Request, WireResult, status::Status, to_wire};
use crate::{listen, shutdown};

pub const SOCKET: &str = "agent.sock";
const MAX_REQUEST: u64 = 1 << 16;
const TIMEOUT: Duration = Duration::from_secs(30);

/// The lines of the requests that only this transport carries. Their responses are bare, and a
/// failure is an empty one.
const KEYWORDS: [(&str, Request); 4] = [
    ("status\n", Request::Status),
    ("drain\n", Request::Drain(DrainAction::Drain)),
    ("undrain\n", Request::Drain(DrainAction::Undrain)),
    ("progress\n", Request::Drain(DrainAction::Progress)),
];
/// Begins the line of any other request, and `[node, request]` follows in JSON.
const JSON_PREFIX: &str = "errand ";

/// The caller holds the directory's lock, so a socket that is there is a dead agent's.
pub fn serve(dir: &Path, handler: impl Handler) -> Result<()> {
    let path = dir.join(SOCKET);
    let _ = fs::remove_file(&path);
    let context = || format!("cannot listen on {}", path.display());
    let listener = UnixListener::bind(&path).with_context(context)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).with_context(context)?;
    let serve = move |stream, _| timeout(TIMEOUT, serve_connection(stream, handler.clone()));
    shutdown::spawn_critical("the listener for commands", listen::accept_loop(listener, serve));
    Ok(())
}

async fn serve_connection(mut stream: UnixStream, handler: impl Handler) -> Result<()> {
    // Someone may have connected before the socket had its mode.
    let caller = Uid::from_raw(stream.peer_cred()?.uid());
    if !caller.is_root() && caller != Uid::effective() {
        return Ok(());
    }
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST)).read_line(&mut line).await?;
    let response = tokio::select! {
        // A hang-up wins, or a stuck agent would drain its node long after the command had failed.
        biased;
        () = hung_up(&mut stream) => return Ok(()),
        response = respond(&line, &handler) => response?,
    };
    Ok(stream.write_all(&response).await?)
}

async fn hung_up(stream: &mut UnixStream) {
    let _ = copy(stream, &mut sink()).await;
    // An empty write succeeds if the caller has only shut down its sending side, and still waits.
    if stream.write(&[]).await.is_ok() {
        pending().await
    }
}

async fn respond(line: &str, handler: &impl Handler) -> Result<Vec<u8>> {
    if let Some(json) = line.strip_prefix(JSON_PREFIX) {
        let (node, request): (Option<String>, _) = serde_json::from_str(json)?;
        return Ok(serde_json::to_vec(&to_wire(handler.handle(node.as_deref(), request).await))?);
    }
    let (_, request) = KEYWORDS.into_iter().find(|it| it.0 == line).context("unknown request")?;
    let encode = match request {
        Request::Status => serde_json::to_vec_pretty,
        _ => serde_json::to_vec,
    };
    let response = handler.handle(None, request).await?;
    // A status is large, and would hold up the heartbeats that share these threads.
    Ok(spawn_blocking(move || encode(&response)).await??)
}

/// Calls the agent that uses `dir` or, through it, that of another `node`.
pub fn call<T: DeserializeOwned>(dir: &Path, node: Option<&str>, request: Request) -> Result<T> {
    parse(&call_raw(dir, node, request)?)
}

/// Returns the response as JSON.
pub fn call_raw(dir: &Path, node: Option<&str>, request: Request) -> Result<String> {
    if let Some((line, _)) = KEYWORDS.iter().find(|it| node.is_none() && it.1 == request) {
        return round_trip(dir, line, TIMEOUT);
    }
    let line = format!("{JSON_PREFIX}{}\n", serde_json::to_string(&(node, request))?);
    let result: WireResult = parse(&round_trip(dir, &line, TIMEOUT)?)?;
    Ok(result.map_err(|problem| anyhow!(problem))?.to_string())
}

pub fn status(dir: &Path) -> Result<Status> {
    call(dir, None, Request::Status)
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).context("cannot understand the agent's answer")
}

fn round_trip(dir: &Path, line: &str, limit: Duration) -> Result<String> {
    let (path, began) = (dir.join(SOCKET), Instant::now());
    let socket = path.display();
    let mut stream = net::UnixStream::connect(&path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!("only root may use {socket}; run this as root"),
        _ => anyhow!("no agent answers at {socket} ({error}); start one, or give its --state-dir"),
    })?;
    let mut response = String::new();
    stream.set_read_timeout(Some(limit))?;
    let result =
        stream.write_all(line.as_bytes()).and_then(|()| stream.read_to_string(&mut response));
    // The agent has the same timeout, so it may be the one to give up, and then it just hangs up.
    let has_timed_out = match &result {
        Ok(_) => response.is_empty() && began.elapsed() >= limit,
        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
    };
    ensure!(
        !has_timed_out,
        "the agent did not answer within {}; see its log, and whether the node is overloaded",
        humantime::format_duration(limit)
    );
    ensure!(
        result.is_ok_and(|len| len > 0),
        "the agent hung up without an answer, as it does while it starts or stops; try again, or see its log"
    );
    Ok(response)
}

#[cfg(test)]
mod tests {
    use std::{io::BufRead, net::Shutdown, thread};

    use serde_json::{Value, json};
    use tokio::sync::{mpsc, oneshot};

    use super::*;
    use crate::api::Response;

    type Call = (Option<String>, Request, oneshot::Sender<Value>);

    /// Queues each request with the channel for its response, as the agent's handler does.
    #[derive(Clone)]
    struct Queue(mpsc::UnboundedSender<Call>);

    impl Handler for Queue {
        async fn handle(&self, node: Option<&str>, request: Request) -> Result<Response> {
            let (reply, response) = oneshot::channel();
            self.0.send((node.map(Into::into), request, reply))?;
            Ok(Response::Forwarded(response.await?))
        }
    }

    /// The server does not run before the test next awaits something.
    fn connect(line: &str) -> (net::UnixStream, mpsc::UnboundedReceiver<Call>) {
        let (mut client, server) = net::UnixStream::pair().unwrap();
        client.write_all(line.as_bytes()).unwrap();
        server.set_nonblocking(true).unwrap();
        let (queue, calls) = mpsc::unbounded_channel();
        tokio::spawn(serve_connection(UnixStream::from_std(server).unwrap(), Queue(queue)));
        (client, calls)
    }

    /// The commands and agents of 0.1.0 speak this.
    #[tokio::test]
    async fn golden() {
        for (line, node, request, response) in [
            ("status\n", None, Request::Status, "[\n  7\n]"),
            ("drain\n", None, Request::Drain(DrainAction::Drain), "[7]"),
            ("undrain\n", None, Request::Drain(DrainAction::Undrain), "[7]"),
            ("progress\n", None, Request::Drain(DrainAction::Progress), "[7]"),
            ("errand [null,\"introduce\"]\n", None, Request::NodeInfo, r#"{"Ok":[7]}"#),
            ("errand [\"n2\",\"introduce\"]\n", Some("n2"), Request::NodeInfo, r#"{"Ok":[7]}"#),
        ] {
            let (client, mut calls) = connect(line);
            // That is no hang-up.
            client.shutdown(Shutdown::Write).unwrap();
            let (named, received, reply) = calls.recv().await.unwrap();
            assert_eq!((named.as_deref(), &received), (node, &request));
            reply.send(json!([7])).unwrap();
            assert!(calls.recv().await.is_none());
            assert_eq!(io::read_to_string(client).unwrap(), response);

            let dir = tempfile::tempdir().unwrap();
            let agent = net::UnixListener::bind(dir.path().join(SOCKET)).unwrap();
            let command =
                thread::spawn(move || call::<[u8; 1]>(dir.path(), node, request).unwrap());
            let (stream, mut sent) = (agent.accept().unwrap().0, String::new());
            io::BufReader::new(&stream).read_line(&mut sent).unwrap();
            (&stream).write_all(response.as_bytes()).unwrap();
            stream.shutdown(Shutdown::Both).unwrap();
            assert_eq!((&*sent, command.join().unwrap()), (line, [7]));
        }
    }

    #[tokio::test]
    async fn a_request_is_cancelled_when_its_caller_hangs_up() {
        let (client, mut calls) = connect("drain\n");
        let (.., mut reply) = calls.recv().await.unwrap();
        assert!(!reply.is_closed());
        drop(client);
        timeout(Duration::from_secs(10), reply.closed()).await.unwrap();
    }

    #[tokio::test]
    async fn a_request_whose_caller_has_already_gone_is_not_handled() {
        let (client, mut calls) = connect("drain\n");
        client.shutdown(Shutdown::Both).unwrap();
        assert!(calls.recv().await.is_none());
    }

    #[test]
    fn a_timeout_and_a_hang_up_are_each_called_that() {
        let dir = tempfile::tempdir().unwrap();
        let agent = net::UnixListener::bind(dir.path().join(SOCKET)).unwrap();
        let error = |limit| round_trip(dir.path(), "status\n", limit).unwrap_err().to_string();
        thread::scope(|scope| {
            scope.spawn(|| io::BufReader::new(agent.accept().unwrap().0).lines().next());
            assert!(error(TIMEOUT).contains("hung up"));
        });
        assert!(error(Duration::from_millis(50)).contains("did not answer within 50ms"));
    }
}
