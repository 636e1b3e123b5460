//! Serves `/metrics`, `/healthz` and `/readyz`, for the agent and the controller. Nothing here
//! changes any state.

use std::net::SocketAddr;

use anyhow::Result;
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};

use crate::listen;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve<F>(
    address: SocketAddr,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
    render: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Result<String, StatusCode>> + Send,
{
    let listener = listen::at(address, "--metrics-addr").await?;
    let metrics =
        move || async move { render().await.map(|text| ([(CONTENT_TYPE, OPENMETRICS)], text)) };
    let ready = async move || {
        if is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "starting\n")
        }
    };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}
