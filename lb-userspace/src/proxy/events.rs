//! Names and counts all that a listener does instead of passing a response on.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use hyper::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Direct,
    Full,
    Displaced,
    SlowClient,
    BadRequest,
    Unsupported,
    Loop,
    NoBackend,
    BrokenBackend,
    SlowBackend,
    Retry,
}

/// In the order of [`Event`]. Scripts rely on the names, and `docs/metrics.md` describes them.
const EVENTS: [(&str, StatusCode); Event::Retry as usize + 1] = [
    ("direct", StatusCode::BAD_REQUEST),
    ("full", StatusCode::SERVICE_UNAVAILABLE),
    ("displaced", StatusCode::SERVICE_UNAVAILABLE),
    ("slow_client", StatusCode::REQUEST_TIMEOUT),
    ("bad_request", StatusCode::BAD_REQUEST),
    ("unsupported", StatusCode::NOT_IMPLEMENTED),
    ("loop", StatusCode::LOOP_DETECTED),
    ("no_backend", StatusCode::SERVICE_UNAVAILABLE),
    ("broken_backend", StatusCode::BAD_GATEWAY),
    ("slow_backend", StatusCode::GATEWAY_TIMEOUT),
    ("retry", StatusCode::BAD_GATEWAY),
];

impl Event {
    /// What a client is told, if this ends its request.
    pub fn status(self) -> StatusCode {
        EVENTS[self as usize].1
    }
}

#[derive(Default)]
pub struct Events([AtomicU64; EVENTS.len()]);

impl Events {
    pub fn count(&self, event: Event) {
        self.0[event as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub fn by_name(&self) -> BTreeMap<String, u64> {
        let counts = self.0.iter().map(|count| count.load(Ordering::Relaxed));
        EVENTS.iter().map(|(name, _)| name.to_string()).zip(counts).collect()
    }
}
