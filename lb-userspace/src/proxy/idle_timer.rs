//! Notes when a client's connection last got anywhere, and what it is waiting for.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::Instant,
};

use super::{acceptor::Hold, limiter::Place, lock};

/// For a request's whole head, from its first byte.
const HEAD: Duration = Duration::from_secs(10);
/// How long a listener that is leaving waits for one more request.
pub const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Resting,
    Heading,
    /// For the response's head. The exchange keeps that time, since it has an answer to give.
    Waiting,
    Answering,
}

struct State {
    phase: Phase,
    since: Instant,
    /// The client has yet to take what is ready for it.
    is_blocked: bool,
    /// Or to send more of its body.
    is_starved: bool,
    /// What was read while the head was awaited.
    head: Vec<u8>,
}

pub struct Pace(Mutex<State>);

pub enum Verdict {
    Wait(Instant),
    Idle,
    Slow,
}

impl Pace {
    pub fn new() -> Arc<Self> {
        let (phase, since) = (Phase::Resting, Instant::now());
        let state = State { phase, since, is_blocked: false, is_starved: false, head: Vec::new() };
        Arc::new(Self(state.into()))
    }

    /// A request's head has come. `look` gets its bytes, unless it was sent ahead of its turn.
    pub fn begin<T>(&self, look: impl FnOnce(&[u8]) -> T) -> T {
        let state = &mut *lock(&self.0);
        let seen = look(&state.head);
        state.head.clear();
        (state.phase, state.is_starved) = (Phase::Waiting, false);
        seen
    }

    pub fn answer(&self) {
        self.enter(Phase::Answering);
    }

    pub fn rest(&self) {
        self.enter(Phase::Resting);
    }

    fn enter(&self, phase: Phase) {
        let state = &mut *lock(&self.0);
        (state.phase, state.since) = (phase, Instant::now());
    }

    pub fn set_starved(&self, is_starved: bool) {
        lock(&self.0).is_starved = is_starved;
    }

    /// When it last got anywhere, and whether the client is to blame for that.
    pub fn progress(&self) -> (Instant, bool) {
        let state = lock(&self.0);
        (state.since, state.is_starved)
    }

    pub fn judge(&self, idle: Duration, is_leaving: bool) -> Verdict {
        let (state, now) = (lock(&self.0), Instant::now());
        let (patience, verdict) = match state.phase {
            Phase::Waiting => return Verdict::Wait(now + idle),
            Phase::Heading => (HEAD.min(idle), Verdict::Slow),
            _ if state.is_blocked => (idle, Verdict::Slow),
            Phase::Resting if is_leaving => (FAREWELL, Verdict::Idle),
            Phase::Resting | Phase::Answering => (idle, Verdict::Idle),
        };
        let deadline = state.since + patience;
        if now < deadline { Verdict::Wait(deadline) } else { verdict }
    }

    fn read(&self, bytes: &[u8]) {
        let state = &mut *lock(&self.0);
        if state.phase != Phase::Heading {
            state.since = Instant::now();
        }
        if matches!(state.phase, Phase::Resting | Phase::Heading) {
            state.phase = Phase::Heading;
            let room = super::client::MAX_HEAD.saturating_sub(state.head.len());
            state.head.extend_from_slice(&bytes[..bytes.len().min(room)]);
        }
    }

    fn wrote<T>(&self, outcome: Poll<T>) -> Poll<T> {
        let state = &mut *lock(&self.0);
        state.is_blocked = outcome.is_pending();
        if outcome.is_ready() && state.phase != Phase::Heading {
            state.since = Instant::now();
        }
        outcome
    }
}

/// A client's socket, which keeps its place through an upgrade too.
pub struct Paced {
    pub stream: TcpStream,
    pub pace: Arc<Pace>,
    pub _place: Place<Hold>,
}

impl AsyncRead for Paced {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if let new @ [_, ..] = &buffer.filled()[before..] {
            self.pace.read(new);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Paced {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, pace, .. } = self.get_mut();
        pace.wrote(Pin::new(stream).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, pace, .. } = self.get_mut();
        pace.wrote(Pin::new(stream).poll_write_vectored(cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
