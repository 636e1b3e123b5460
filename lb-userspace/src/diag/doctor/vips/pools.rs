//! Finds the HTTP pools whose backends all refuse. A probe of such a frontend ends at a listener,
//! which accepts it all the same.

use std::{io::ErrorKind, net::TcpStream, time::Duration};

use super::diagnosis::{BACKEND, Diagnosis, WRONG_PORT};
use crate::{
    api::status::{Backend, Status},
    model::Frontend,
};

const TIMEOUT: Duration = Duration::from_millis(200);

/// Connects as this node's listener would, until one backend does not refuse.
pub fn check(status: &Status) -> impl Iterator<Item = (Frontend, Diagnosis)> {
    let refuses = |backend: &Backend| {
        TcpStream::connect_timeout(&backend.socket(), TIMEOUT)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    status.frontends().filter(|(_, it)| it.http.is_some()).filter_map(move |(_, it)| {
        let mut backends = it.backends.iter().filter(|backend| backend.in_rotation).peekable();
        let first = backends.peek()?.socket();
        let failure = BACKEND.failure(
            format!("nothing listens at any backend of {}, such as {first}", it.frontend),
            WRONG_PORT,
        );
        backends.all(refuses).then_some((it.frontend, Diagnosis::Found(failure)))
    })
}
