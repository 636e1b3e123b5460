//! Adds the readiness gate to each new pod that the API server shows it. It refuses none.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use hyper::{
    Request, Response, body::Incoming, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{
    certificate::Certificate,
    gates::{GATE_PREFIX, LABEL},
};
use crate::{listen, shutdown};

/// OCI's gates end in twenty hex digits. These spell "penstock".
const GATE_SUFFIX: &str = "70656e73746f636b0001";
/// Twice what the API server stores of an object.
const MAX_REVIEW: usize = 3 << 20;
const MAX_CALLERS: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(address: SocketAddr, certificate: Certificate) -> Result<()> {
    let listener = listen::at(address, "--webhook-addr").await?;
    let serve = move |stream| serve_connection(stream, certificate.clone());
    shutdown::spawn_critical("the webhook", listen::accept(listener, MAX_CALLERS, serve));
    Ok(())
}

async fn serve_connection(stream: TcpStream, certificate: Certificate) -> Result<()> {
    stream.set_nodelay(true)?;
    let acceptor =
        TlsAcceptor::from(Arc::new(certificate.server().context("there is no certificate yet")?));
    let stream = timeout(TIMEOUT, acceptor.accept(stream)).await??;
    // One call each: the API server would lose a call to a connection that we close as idle.
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).keep_alive(false);
    Ok(timeout(TIMEOUT, server.serve_connection(TokioIo::new(stream), service_fn(answer)))
        .await??)
}

async fn answer(request: Request<Incoming>) -> Result<Response<String>> {
    let body = Limited::new(request.into_body(), MAX_REVIEW);
    let body = body.collect().await.map_err(anyhow::Error::from_boxed)?;
    let review: Value = serde_json::from_slice(&body.to_bytes())?;
    let patch = BASE64_STANDARD.encode(json!(patch(&review["request"]["object"])).to_string());
    let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Ok(Response::builder().header(CONTENT_TYPE, "application/json").body(review.to_string())?)
}

/// The label lets the controller watch these pods and no others.
fn patch(pod: &Value) -> Vec<Value> {
    // A static pod's mirror is not the pod that runs.
    if !pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_null() {
        return Vec::new();
    }
    let mut labels = pod["metadata"]["labels"].as_object().cloned().unwrap_or_default();
    labels.insert(LABEL.into(), "true".into());
    let mut gates = pod["spec"]["readinessGates"].as_array().cloned().unwrap_or_default();
    let gate = json!({"conditionType": format!("{GATE_PREFIX}{GATE_SUFFIX}")});
    if !gates.contains(&gate) {
        gates.push(gate);
    }
    vec![
        json!({"op": "add", "path": "/metadata/labels", "value": labels}),
        json!({"op": "add", "path": "/spec/readinessGates", "value": gates}),
    ]
}
