//! The request to stop. The first process of a container gets no signal that it does not handle.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Listens from now on. The result ends with the first SIGTERM or SIGINT.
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
