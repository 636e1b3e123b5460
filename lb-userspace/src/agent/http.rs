//! Serves `/metrics`, `/healthz` and `/readyz`. Nothing here changes any state.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use tokio::task::spawn_blocking;

use super::{Asker, metrics::Meters};
use crate::listen;

type Shared = (Asker, Arc<Meters>);

pub async fn serve(address: SocketAddr, asker: Asker, meters: Arc<Meters>) -> Result<()> {
    let listener = listen::at(address, "--metrics-addr").await?;
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready));
    tokio::spawn(axum::serve(listener, router.with_state((asker, meters))).into_future());
    Ok(())
}

async fn ready(State((_, meters)): State<Shared>) -> impl IntoResponse {
    if meters.is_ready() {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "starting\n")
    }
}

async fn metrics(State((asker, meters)): State<Shared>) -> Result<impl IntoResponse, StatusCode> {
    let status = asker.status().await.ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    // Large, it would hold up the heartbeats that share these threads.
    let Ok(Ok(text)) = spawn_blocking(move || meters.render(status)).await else {
        return Err(StatusCode::INTERNAL_SERVER_ERROR);
    };
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
