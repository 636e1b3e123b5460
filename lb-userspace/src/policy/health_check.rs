//! The health checks of a Service's backends. Messages call one run of a check a probe.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use lb_common::net::proxy;
use regex::bytes::{Regex, RegexBuilder};

use crate::model::Protocol;

/// Matching takes time in proportion to this, and to the body.
const MAX_COMPILED_REGEX: usize = 64 << 10;

/// The health check for the ports of each of [`Protocol::ALL`]. Ports without one follow readiness.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthChecks(pub(super) [Option<HealthCheckSpec>; 3]);

impl HealthChecks {
    pub fn of(&self, protocol: Protocol) -> Option<HealthCheckSpec> {
        self.0[protocol as usize].clone()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheckSpec {
    pub kind: HealthCheckKind,
    /// The port to check instead of the backend's own.
    pub port: Option<u16>,
    /// The header that the Service's TCP ports expect.
    pub proxy: proxy::Version,
    pub interval: Duration,
    pub timeout: Duration,
    /// How many passes in a row bring a backend back.
    pub rise: u32,
    /// How many failures in a row take it out.
    pub fall: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HealthCheckKind {
    Tcp(Exchange),
    /// With no response to expect it is Octavia's UDP-CONNECT, which only an ICMP error fails.
    Udp(Exchange),
    /// Passes if an association is accepted.
    Sctp,
    Http(Arc<HttpCheck>),
}

/// Bytes to send, and bytes that the answer must contain. Either may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exchange {
    pub request: Arc<[u8]>,
    pub response: Arc<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpCheck {
    pub tls: bool,
    /// For the `Host` header and TLS, instead of the backend's address.
    pub host: Option<String>,
    pub path: String,
    pub codes: Vec<RangeInclusive<u16>>,
    pub body: Option<BodyPattern>,
}

/// A regular expression that can be compared.
#[derive(Clone, Debug)]
pub struct BodyPattern(Regex);

impl BodyPattern {
    pub fn new(text: &str) -> Result<Self, regex::Error> {
        RegexBuilder::new(text).unicode(false).size_limit(MAX_COMPILED_REGEX).build().map(Self)
    }

    pub fn is_in(&self, body: &[u8]) -> bool {
        self.0.is_match(body)
    }
}

impl PartialEq for BodyPattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Eq for BodyPattern {}
