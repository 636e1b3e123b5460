//! One controller's connection to the store: HTTP without sockets, with injected faults.

use std::{
    convert::Infallible,
    future::pending,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::State,
    http::{Method, StatusCode, Uri},
};
use fastrand::Rng;
use futures_util::stream;
use kube::Client;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout_at},
};

use super::store::{Answer, Change, Store};

/// While the link is faulty, one request in this many meets each kind of fault.
const FAULT_ODDS: u32 = 25;
/// Longer than a controller waits for an answer.
const LONGEST_DELAY: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub struct Link {
    store: watch::Sender<Store>,
    conditions: Arc<Mutex<Conditions>>,
}

pub struct Conditions {
    rng: Rng,
    pub is_faulty: bool,
    /// Nothing crosses until then.
    pub cut_until: Instant,
    /// How many writes have been tried, events aside.
    pub writes: usize,
}

impl Link {
    pub fn new(store: &watch::Sender<Store>, rng: Rng) -> Self {
        let conditions = Conditions { rng, is_faulty: true, cut_until: Instant::now(), writes: 0 };
        Self { store: store.clone(), conditions: Arc::new(conditions.into()) }
    }

    pub fn conditions(&self) -> MutexGuard<'_, Conditions> {
        self.conditions.lock().unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(Router::new().fallback(serve).with_state(self.clone()), "default")
    }

    fn has_fault(&self) -> bool {
        let Conditions { rng, is_faulty, .. } = &mut *self.conditions();
        *is_faulty && rng.u32(..FAULT_ODDS) == 0
    }

    async fn cross(&self) {
        let most = if self.has_fault() { LONGEST_DELAY } else { Duration::from_millis(50) };
        let delay = most.mul_f64(self.conditions().rng.f64().powi(3));
        sleep(delay).await;
        let healed = self.conditions().cut_until;
        sleep_until(healed).await;
    }

    fn act(&self, method: &Method, plural: &str, name: Option<&str>, body: Value) -> Answer {
        let (key, store) = ((plural.into(), name.unwrap_or_default().into()), &self.store);
        if method == Method::GET {
            let store = store.borrow();
            if name.is_some() {
                return store.get(&key);
            }
            let version = store.changes.len().to_string();
            let items = Vec::from_iter(store.list(plural));
            return Ok(json!({"metadata": {"resourceVersion": version}, "items": items}));
        }
        if plural == "events" {
            return Ok(body);
        }
        self.conditions().writes += 1;
        let mut answer = Err(StatusCode::METHOD_NOT_ALLOWED);
        store.send_modify(|store| {
            answer = match *method {
                Method::POST => store.create(plural, body),
                Method::PATCH => store.patch(key, &body),
                _ => store.delete(key, &body["preconditions"]["resourceVersion"], super::LONG_AGO),
            }
        });
        answer
    }

    /// The changes after a version, in order and late. Each kind lags by itself.
    fn watch(self, plural: String, since: usize, ends: Instant) -> Body {
        let next = move |(link, mut seen): (Self, usize)| {
            let plural = plural.clone();
            async move {
                let is_relevant = |change: &&Change| change.key.0 == plural;
                let has_changes =
                    |store: &Store| store.changes[seen..].iter().any(|it| is_relevant(&it));
                timeout_at(ends, link.store.subscribe().wait_for(has_changes)).await.ok()?.ok()?;
                let events: String = {
                    let changes = &link.store.borrow().changes;
                    let new = &changes[std::mem::replace(&mut seen, changes.len())..];
                    let event = |it: &Change| json!({"type": it.verb, "object": it.object});
                    new.iter().filter(is_relevant).map(|it| format!("{}\n", event(it))).collect()
                };
                link.cross().await;
                let expired = || {
                    format!("{}\n", json!({"type": "ERROR", "object": status(StatusCode::GONE)}))
                };
                let text = if link.has_fault() { expired() } else { events };
                Some((Ok::<_, Infallible>(text), (link, seen)))
            }
        };
        Body::from_stream(stream::unfold((self, since), next))
    }
}

async fn serve(
    State(link): State<Link>,
    method: Method,
    uri: Uri,
    body: Bytes,
) -> (StatusCode, Body) {
    let path = uri.path().replace("/namespaces/default", "");
    let mut steps = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 });
    let (plural, name) = (steps.next().unwrap().to_owned(), steps.next().map(str::to_owned));
    let number = |key: &str| {
        uri.query()?.split('&').find_map(|pair| pair.strip_prefix(key)?.parse::<usize>().ok())
    };
    if let Some((since, span)) = number("resourceVersion=").zip(number("timeoutSeconds=")) {
        let ends = Instant::now() + Duration::from_secs(span as u64);
        return (StatusCode::OK, link.watch(plural, since, ends));
    }

    // A request goes on when its sender has given up, or has been killed.
    let request = tokio::spawn(async move {
        link.cross().await;
        if link.has_fault() {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let body = serde_json::from_slice(&body).unwrap_or_default();
        let answer = link.act(&method, &plural, name.as_deref(), body);
        if method != Method::GET && link.has_fault() {
            return pending().await;
        }
        link.cross().await;
        answer
    });
    match request.await.unwrap() {
        Ok(object) => (StatusCode::OK, object.to_string().into()),
        Err(code) => (code, status(code).to_string().into()),
    }
}

fn status(code: StatusCode) -> Value {
    let reason = code.canonical_reason().unwrap().replace(' ', "");
    json!({"status": "Failure", "code": code.as_u16(), "reason": reason, "message": reason})
}
