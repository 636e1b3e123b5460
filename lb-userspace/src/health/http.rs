//! The HTTP of a health check.

use std::{net::SocketAddr, pin::pin};

use http_body_util::BodyExt;
use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::http1,
    header::{CONNECTION, HOST, USER_AGENT},
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::send::Fault;
use crate::policy::HttpCheck;

pub async fn get(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    to: SocketAddr,
    check: &HttpCheck,
) -> Result<(), Fault> {
    let request = Request::get(&check.path)
        .header(HOST, check.host.clone().unwrap_or_else(|| to.to_string()))
        .header(USER_AGENT, "penstock-probe")
        .header(CONNECTION, "close")
        .body(String::new())
        .map_err(|_| Fault::Http)?;
    let (mut sender, connection) =
        http1::handshake(TokioIo::new(stream)).await.map_err(|_| Fault::Http)?;
    let mut result = pin!(async {
        judge(sender.send_request(request).await.map_err(|_| Fault::Http)?, check).await
    });
    // The connection may end with the response still to be looked at.
    tokio::select! {
        result = &mut result => return result,
        _ = connection => {}
    }
    result.await
}

async fn judge(response: Response<Incoming>, check: &HttpCheck) -> Result<(), Fault> {
    let status = response.status().as_u16();
    if !check.codes.iter().any(|codes| codes.contains(&status)) {
        return Err(Fault::Status(status));
    }
    let Some(pattern) = &check.body else { return Ok(()) };
    // A body that breaks off, as a long one does at the limit, is judged by its start.
    let (mut frames, mut body) = (response.into_body(), Vec::new());
    while let Some(Ok(frame)) = frames.frame().await {
        body.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    if pattern.is_in(&body) { Ok(()) } else { Err(Fault::Body) }
}
