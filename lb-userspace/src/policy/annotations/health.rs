//! The health-check keys, and the health checks that they add up to.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::http::uri::PathAndQuery;
use lb_common::net::proxy;
use rustls::pki_types::DnsName;

use super::{Annotation, Draft, Handled, draft::Setting, ignored, values};
use crate::{
    model::{Protocol, ServicePort},
    policy::{
        Effect, Exchange, Finding, HealthCheckKind, HealthCheckSpec, HealthChecks, HttpCheck,
        health_check::BodyPattern,
    },
};

/// Oracle's guide allows one second for both types, though its code asks ten of an `nlb`.
const INTERVAL_MS: RangeInclusive<u32> = 1_000..=1_800_000;
const TIMEOUT_MS: RangeInclusive<u32> = 1..=600_000;
pub const RETRIES: RangeInclusive<u32> = 1..=100;
pub const OCTAVIA_SECONDS: RangeInclusive<u32> = 1..=86_400;
pub const OCTAVIA_RETRIES: RangeInclusive<u32> = 1..=10;
pub const TIMES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);
/// What fits in one datagram on any path.
const MAX_DATA: usize = 1_200;

#[derive(Clone, Copy, PartialEq, derive_more::Display)]
#[display(rename_all = "UPPERCASE")]
pub enum Scheme {
    #[display("its own protocol")]
    Connect,
    Tcp,
    Udp,
    Http,
    Https,
}

#[derive(Default)]
pub struct Settings {
    enabled: Setting<bool>,
    /// All the keys that configure the health checks.
    keys: Vec<String>,
    /// OpenStack's monitor is on.
    monitored: bool,
    pub scheme: Setting<Scheme>,
    port: Setting<u16>,
    interval: Setting<Duration>,
    timeout: Setting<Duration>,
    rise: Setting<u32>,
    fall: Setting<u32>,
    host: Setting<String>,
    path: Setting<String>,
    codes: Setting<Vec<RangeInclusive<u16>>>,
    body: Setting<BodyPattern>,
    request: Setting<Arc<[u8]>>,
    response: Setting<Arc<[u8]>>,
}

impl Settings {
    pub fn health_checks(&self, proxy: proxy::Version) -> HealthChecks {
        if self.enabled.get() == Some(false) {
            return HealthChecks::default();
        }
        // Who turns OpenStack's monitor on expects OpenStack's defaults.
        let (interval, rise) = if self.monitored { (5, 1) } else { (10, 3) };
        let health_check = |own| HealthCheckSpec {
            kind: match self.scheme() {
                None | Some(Scheme::Connect) => own,
                Some(Scheme::Tcp) => HealthCheckKind::Tcp(self.exchange()),
                Some(Scheme::Udp) => HealthCheckKind::Udp(self.exchange()),
                Some(scheme) => HealthCheckKind::Http(self.http(scheme == Scheme::Https).into()),
            },
            port: self.port.get(),
            proxy,
            interval: self.interval.get().unwrap_or(Duration::from_secs(interval)),
            timeout: self.timeout.get().unwrap_or(Duration::from_secs(3)),
            rise: self.rise.get().unwrap_or(rise),
            fall: self.fall.get().unwrap_or(3),
        };
        let asked_for = self.monitored || self.scheme().is_some();
        HealthChecks(Protocol::ALL.map(|protocol| match protocol {
            Protocol::Tcp => Some(health_check(HealthCheckKind::Tcp(self.exchange()))),
            Protocol::Udp => asked_for.then(|| health_check(HealthCheckKind::Udp(self.exchange()))),
            Protocol::Sctp => asked_for.then(|| health_check(HealthCheckKind::Sctp)),
        }))
    }

    /// The findings of keys that the health checks of these ports have no use for.
    pub fn unused(&self, ports: &[ServicePort]) -> Vec<Finding> {
        let health_checks = self.health_checks(proxy::Version::NONE);
        let (keys, detail): (Vec<_>, _) = match self.scheme() {
            _ if ports.iter().all(|port| health_checks.of(port.protocol).is_none()) => (
                self.keys.iter().map(String::as_str).collect(),
                "no port is probed; for UDP and SCTP, ask with penstock.dev/health-protocol",
            ),
            Some(Scheme::Http | Scheme::Https) => {
                (self.exchange_keys().collect(), "only TCP and UDP probes use it")
            }
            _ => (self.http_keys().collect(), "only HTTP and HTTPS probes use it"),
        };
        keys.into_iter().map(|key| Finding::new(key, Effect::Ignored, detail)).collect()
    }

    /// The scheme that is named, or else the one that the other settings imply.
    fn scheme(&self) -> Option<Scheme> {
        (self.scheme.get())
            .or_else(|| self.http_keys().next().map(|_| Scheme::Http))
            .or_else(|| self.exchange_keys().next().map(|_| Scheme::Connect))
    }

    fn http_keys(&self) -> impl Iterator<Item = &str> {
        [self.host.key(), self.path.key(), self.codes.key(), self.body.key()].into_iter().flatten()
    }

    fn exchange_keys(&self) -> impl Iterator<Item = &str> {
        self.request.key().into_iter().chain(self.response.key())
    }

    fn http(&self, tls: bool) -> HttpCheck {
        HttpCheck {
            tls,
            host: self.host.get(),
            path: self.path.get().unwrap_or_else(|| "/".into()),
            codes: self.codes.get().unwrap_or_else(|| vec![200..=200]),
            body: self.body.get(),
        }
    }

    fn exchange(&self) -> Exchange {
        Exchange {
            request: self.request.get().unwrap_or_default(),
            response: self.response.get().unwrap_or_default(),
        }
    }
}

/// Fills one setting, unless a key that takes precedence has turned health checks off.
fn set<T: Clone + PartialEq>(
    draft: &mut Draft,
    given: Annotation,
    setting: fn(&mut Settings) -> &mut Setting<T>,
    value: T,
    detail: impl Into<String>,
) -> Handled {
    if let Err(holder) = draft.health.enabled.try_set(given.key, true) {
        return ignored(format!("{holder} turns probes off"));
    }
    draft.health.keys.push(given.key.into());
    setting(&mut draft.health).set(given.key, value, detail)
}

pub fn monitor(draft: &mut Draft, given: Annotation) -> Handled {
    if !values::boolean(given.value)? {
        return turn_off(draft, given);
    }
    draft.health.monitored = true;
    draft.health.enabled.set(given.key, true, "every port is probed, UDP too")
}

fn turn_off(draft: &mut Draft, given: Annotation) -> Handled {
    draft.health.enabled.set(given.key, false, "no probes; backends follow readiness")
}

pub fn protocol(draft: &mut Draft, given: Annotation) -> Handled {
    let names = [
        ("tcp", Some(Scheme::Tcp)),
        ("udp", Some(Scheme::Udp)),
        ("http", Some(Scheme::Http)),
        ("https", Some(Scheme::Https)),
        ("connect", Some(Scheme::Connect)),
        ("none", None),
    ];
    match values::one_of(given.value, &names)? {
        Some(chosen) => scheme(draft, given, chosen),
        None => turn_off(draft, given),
    }
}

pub fn scheme(draft: &mut Draft, given: Annotation, scheme: Scheme) -> Handled {
    let detail = format!("every port is probed by {scheme}");
    set(draft, given, |health| &mut health.scheme, scheme, detail)
}

pub fn port(draft: &mut Draft, given: Annotation) -> Handled {
    let Ok(port @ 1..) = given.value.trim().parse() else {
        return Err(format!("{given} is not a port; write a number from 1 to 65535"));
    };
    set(draft, given, |health| &mut health.port, port, format!("probes go to port {port}"))
}

pub fn oci_interval(draft: &mut Draft, given: Annotation) -> Handled {
    interval(draft, given, values::milliseconds(given.value, INTERVAL_MS)?)
}

pub fn interval(draft: &mut Draft, given: Annotation, time: Duration) -> Handled {
    set(draft, given, |health| &mut health.interval, time, format!("a probe every {time:?}"))
}

pub fn oci_timeout(draft: &mut Draft, given: Annotation) -> Handled {
    timeout(draft, given, values::milliseconds(given.value, TIMEOUT_MS)?)
}

pub fn timeout(draft: &mut Draft, given: Annotation, time: Duration) -> Handled {
    set(draft, given, |health| &mut health.timeout, time, format!("a probe fails after {time:?}"))
}

pub fn rise(draft: &mut Draft, given: Annotation, allowed: RangeInclusive<u32>) -> Handled {
    let count = values::number(given.value, allowed, "probes")?;
    let detail = format!("a backend returns after {count} passed in a row");
    set(draft, given, |health| &mut health.rise, count, detail)
}

pub fn fall(draft: &mut Draft, given: Annotation, allowed: RangeInclusive<u32>) -> Handled {
    let count = values::number(given.value, allowed, "probes")?;
    let detail = format!("a backend leaves after {count} failed in a row");
    set(draft, given, |health| &mut health.fall, count, detail)
}

/// One number for both directions, of which another key may have taken one.
pub fn oci_retries(draft: &mut Draft, given: Annotation) -> Handled {
    Ok(match (fall(draft, given, RETRIES)?, rise(draft, given, RETRIES)?) {
        ((Effect::Honoured, fall), (Effect::Honoured, rise)) => {
            (Effect::Honoured, format!("{fall}, and {rise}"))
        }
        ((Effect::Honoured, used), (_, lost)) | ((_, lost), (Effect::Honoured, used)) => {
            (Effect::Honoured, format!("{used}; for the other direction, {lost}"))
        }
        (neither, _) => neither,
    })
}

pub fn host(draft: &mut Draft, given: Annotation) -> Handled {
    let host = given.value.trim();
    if DnsName::try_from(host).is_err() {
        return Err(format!("{host:?} is not a host name; write one such as www.example.com"));
    }
    set(draft, given, |health| &mut health.host, host.into(), format!("probes ask for host {host}"))
}

pub fn path(draft: &mut Draft, given: Annotation) -> Handled {
    let text = given.value.trim();
    let path = format!("/{}", text.strip_prefix('/').unwrap_or(text));
    if path.parse::<PathAndQuery>().is_err() {
        return Err(format!(
            "{text:?} is not a path; write one such as /healthz, with %20 for a blank"
        ));
    }
    let detail = format!("probes get {path}");
    set(draft, given, |health| &mut health.path, path, detail)
}

pub fn codes(draft: &mut Draft, given: Annotation) -> Handled {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (100 <= first && first <= last && last <= 599).then_some(first..=last)
    };
    let codes = given.value.split(',').map(range).collect::<Option<_>>().ok_or_else(|| {
        format!(
            "{given} is not valid; write status codes from 100 to 599, such as 200, 200,302 or 200-204"
        )
    })?;
    let detail = format!("a probe passes with status {}", given.value.trim());
    set(draft, given, |health| &mut health.codes, codes, detail)
}

pub fn body(draft: &mut Draft, given: Annotation) -> Handled {
    let pattern = BodyPattern::new(given.value).map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("{given} is not a usable regular expression ({cause}); write one such as ^ok")
    })?;
    set(draft, given, |health| &mut health.body, pattern, "the body must match this")
}

pub fn request(draft: &mut Draft, given: Annotation) -> Handled {
    set(draft, given, |health| &mut health.request, data(given.value)?, "probes send this")
}

pub fn response(draft: &mut Draft, given: Annotation) -> Handled {
    let detail = "the answer must contain this";
    set(draft, given, |health| &mut health.response, data(given.value)?, detail)
}

fn data(value: &str) -> Result<Arc<[u8]>, String> {
    let text: String = value.split_whitespace().collect();
    match BASE64_STANDARD.decode(text) {
        Ok(bytes) if bytes.len() <= MAX_DATA => Ok(bytes.into()),
        _ => Err(format!("{value:?} is not valid; write up to {MAX_DATA} bytes in base64")),
    }
}
