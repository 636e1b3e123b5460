//! What the agent serves at its metrics address.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use axum::http::StatusCode;
use tokio::task::spawn_blocking;

use super::{AgentHandle, metrics::Meters};
use crate::monitoring::{self, Watchdog};

pub async fn serve(
    address: SocketAddr,
    agent: AgentHandle,
    meters: Arc<Meters>,
    watchdog: Watchdog,
) -> Result<()> {
    let readiness = meters.clone();
    let render = move || metrics(agent.clone(), meters.clone());
    monitoring::serve(address, watchdog, move || readiness.is_ready(), render).await
}

async fn metrics(agent: AgentHandle, meters: Arc<Meters>) -> Result<String, StatusCode> {
    let status = agent.status().await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    // Large, it would hold up the heartbeats that share these threads.
    let text = spawn_blocking(move || meters.render(status).ok()).await;
    text.ok().flatten().ok_or(StatusCode::INTERNAL_SERVER_ERROR)
}
