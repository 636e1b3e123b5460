//! Serves `/metrics`, `/healthz` and `/readyz`, for the agent and the controller. Nothing here
//! changes any state.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::{
    Router,
    http::{HeaderMap, StatusCode, header},
    routing::get,
};
use tokio::sync::watch;

use crate::{listen, shutdown};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const CLASSIC: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A main loop that has not come round for so long is stuck. Its longest steps take under a second.
const STALL: Duration = Duration::from_secs(5);

/// Tells `/healthz` that the main loop comes round. Until it first has, the process is starting, and
/// may wait for as long as it must.
#[derive(Clone, Default)]
pub struct Watchdog(watch::Sender<Option<Instant>>);

impl Watchdog {
    pub fn feed(&self) {
        self.0.send_replace(Some(Instant::now()));
    }

    fn health(&self) -> (StatusCode, String) {
        match self.0.borrow().map(|fed| fed.elapsed()).filter(|&since| since >= STALL) {
            None => (StatusCode::OK, "ok\n".into()),
            Some(since) => (
                StatusCode::SERVICE_UNAVAILABLE,
                format!("the main loop has been stuck for {} s\n", since.as_secs()),
            ),
        }
    }
}

pub async fn serve<F>(
    address: SocketAddr,
    watchdog: Watchdog,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
    render: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Result<String, StatusCode>> + Send,
{
    let listener = listen::at(address, "--metrics-addr").await?;
    let metrics = move |headers: HeaderMap| async move {
        let accepted = headers.get(header::ACCEPT).and_then(|accepted| accepted.to_str().ok());
        let is_open = accepted.is_some_and(|it| it.contains("application/openmetrics-text"));
        render().await.map(|text| match is_open {
            true => ([(header::CONTENT_TYPE, OPENMETRICS)], text),
            false => ([(header::CONTENT_TYPE, CLASSIC)], classic(&text)),
        })
    };
    let ready = async move || match is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
    };
    let router = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async move || watchdog.health()))
        .route("/readyz", get(ready));
    shutdown::spawn_critical("the server of metrics", axum::serve(listener, router).into_future());
    Ok(())
}

/// OpenMetrics as Prometheus' older format has it, which `promtool` reads. The samples are the same,
/// but there a counter's own name ends in `_total`.
fn classic(text: &str) -> String {
    let counters = BTreeSet::from_iter(
        text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter")),
    );
    let convert = |line: &str| {
        let name = line.strip_prefix("# ").and_then(|comment| comment.split(' ').nth(1));
        match name.filter(|name| counters.contains(name)) {
            Some(name) => line.replacen(name, &format!("{name}_total"), 1),
            None => line.into(),
        }
    };
    text.split_inclusive('\n').map(convert).collect()
}
