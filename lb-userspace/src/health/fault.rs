//! Why a health check failed.

use std::{io, time::Duration};

/// Its text goes to the log and to every peer, so none quotes what the backend sent.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("no answer within {0:?}")]
    Silence(Duration),
    #[error("{}", .0.kind())]
    Socket(#[from] io::Error),
    #[error("the answer lacks the expected data")]
    Answer,
    #[error("the TLS handshake failed")]
    Tls,
    #[error("no HTTP response")]
    Http,
    #[error("HTTP status {0}")]
    Status(u16),
    #[error("the body does not match")]
    Body,
}
