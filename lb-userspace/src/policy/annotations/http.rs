//! The keys that have requests read, and those that keep a client on its backend by a cookie.

use lb_common::net::proxy::Version;
use serde::Deserialize;

use super::{
    Annotation, Draft, Handled, Handler, TO_PASS_TLS, balancing, honoured, ignored, proxy,
    table::{OLB, PENSTOCK},
    values,
};
use crate::{
    model::Protocol,
    policy::{Cookie, Effect},
};

/// OCI's name for its own cookie.
const OCI_COOKIE: &str = "X-Oracle-BMC-LBS-Route";
const NO_TCP_PORT: &str = "the Service has no TCP port";
const NOT_FOR_AN_NLB: &str = "a network load balancer reads no HTTP, in OCI or here";
const MAX_LEN: usize = 256;

pub fn protocol(draft: &mut Draft, given: Annotation) -> Handled {
    let handlers: [(&str, Handler); 7] = [
        ("TCP", |draft, given| pass(draft, given, Protocol::Tcp)),
        ("UDP", |draft, given| pass(draft, given, Protocol::Udp)),
        ("SCTP", |draft, given| pass(draft, given, Protocol::Sctp)),
        ("HTTPS", |draft, given| pass(draft, given, Protocol::Tcp)),
        ("PROXY", |draft, given| prefix(draft, given, Version::V1)),
        ("PROXYV2", |draft, given| prefix(draft, given, Version::V2)),
        ("HTTP", read),
    ];
    if values::is(given.value, "TERMINATED_HTTPS") {
        return Err(format!("Penstock terminates no TLS; write HTTPS, and {TO_PASS_TLS}"));
    }
    values::one_of(given.value, &handlers)?(draft, given)
}

fn pass(draft: &mut Draft, given: Annotation, protocol: Protocol) -> Handled {
    if !given.has_port(protocol) {
        return ignored(format!("the Service has no {protocol} port; set that in spec.ports"));
    }
    draft.reads_http.set(given.key, false, "bytes pass through untouched")
}

/// A version that the Service names outright counts before Octavia's.
fn prefix(draft: &mut Draft, given: Annotation, version: Version) -> Handled {
    let _ = draft.reads_http.try_set(given.key, false);
    let named = draft.proxy.get().filter(|&it| it != Version::NONE);
    proxy::send(draft, given, named.unwrap_or(version))
}

fn read(draft: &mut Draft, given: Annotation) -> Handled {
    if !given.has_port(Protocol::Tcp) {
        return ignored(NO_TCP_PORT);
    }
    let detail = "every TCP port takes HTTP, and X-Forwarded-For names the client";
    draft.reads_http.set(given.key, true, detail)
}

pub fn forwarded_for(draft: &mut Draft, given: Annotation) -> Handled {
    if values::boolean(given.value)? { read(draft, given) } else { honoured("it asks for nothing") }
}

pub fn oci_protocol(draft: &mut Draft, given: Annotation) -> Handled {
    match given.value.trim().to_ascii_uppercase().as_str() {
        "TCP" => draft.reads_http.set(given.key, false, "bytes pass through untouched"),
        "HTTP" if balancing::is_oci_type(given.service, "nlb") => ignored(NOT_FOR_AN_NLB),
        "HTTP" => read(draft, given),
        "GRPC" => Err(format!("Penstock terminates no TLS; write TCP, and {TO_PASS_TLS}")),
        _ => Err(format!("{given} is not valid; write TCP or HTTP")),
    }
}

fn own<'a>(given: Annotation<'a>, name: &str) -> Option<&'a str> {
    given.service.annotations.get(&format!("{PENSTOCK}{name}")).map(String::as_str)
}

pub fn persistence(draft: &mut Draft, given: Annotation) -> Handled {
    let handlers: [(&str, Handler); 3] =
        [("SOURCE_IP", balancing::by_source), ("HTTP_COOKIE", insert), ("APP_COOKIE", learn)];
    values::one_of(given.value, &handlers)?(draft, given)
}

fn insert(draft: &mut Draft, given: Annotation) -> Handled {
    keep_by(draft, given, Cookie::Inserted { name: None, attributes: "; Path=/; HttpOnly".into() })
}

fn learn(draft: &mut Draft, given: Annotation) -> Handled {
    let name = own(given, "cookie-name").filter(|name| !values::is_blank(name));
    let name = name.ok_or_else(|| {
        format!("APP_COOKIE needs the name of the application's cookie; add {PENSTOCK}cookie-name")
    })?;
    keep_by(draft, given, Cookie::Learnt { name: name.trim().into() })
}

pub fn cookie_name(_: &mut Draft, given: Annotation) -> Handled {
    if !own(given, "persistence").is_some_and(|kind| values::is(kind, "APP_COOKIE")) {
        return Err(format!(
            "it goes only with {PENSTOCK}persistence: APP_COOKIE; set that, or remove this"
        ));
    }
    honoured(format!("the application's cookie is {}", name(given.value)?))
}

/// A token, as RFC 6265 asks.
fn name(text: &str) -> Result<String, String> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(it);
    let name = text.trim();
    if (1..=MAX_LEN).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(name.into());
    }
    Err(format!("{text:?} cannot be a cookie's name; write letters, digits, `-`, `_` and `.`"))
}

fn keep_by(draft: &mut Draft, given: Annotation, cookie: Cookie) -> Handled {
    if !given.has_port(Protocol::Tcp) {
        return ignored(NO_TCP_PORT);
    }
    let which = match &cookie {
        Cookie::Inserted { .. } => "a cookie of Penstock's".into(),
        Cookie::Learnt { name } => format!("the application's cookie {name}"),
    };
    let detail = format!("every TCP port takes HTTP, and a client keeps its backend by {which}");
    let handled = draft.cookie.set(given.key, Some(cookie), detail)?;
    if handled.0 == Effect::Honoured {
        draft.reads_http.try_set(given.key, true).map_err(|holder| {
            format!("a cookie needs HTTP, but {holder} names another protocol; write HTTP there")
        })?;
    }
    Ok(handled)
}

/// Either of OCI's two kinds. The application's has only the first two fields.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OciCookie {
    cookie_name: Option<String>,
    disable_fallback: Option<bool>,
    domain: Option<String>,
    path: Option<String>,
    max_age_in_seconds: Option<u32>,
    is_secure: Option<bool>,
    is_http_only: Option<bool>,
}

impl OciCookie {
    pub fn inserted(&self) -> Result<Cookie, String> {
        let text = |field, value: &str| {
            let is_allowed = |it: char| it.is_ascii_graphic() && it != ';';
            if value.len() <= MAX_LEN && value.chars().all(is_allowed) {
                return Ok(format!("; {field}={value}"));
            }
            Err(format!("{value:?} cannot be a cookie's {field}; write it without blanks and `;`"))
        };
        let path = self.path.as_deref().filter(|path| !path.is_empty()).unwrap_or("/");
        let domain = self.domain.as_deref().filter(|domain| !domain.is_empty());
        let attributes = [
            Some(text("Path", path)?),
            domain.map(|domain| text("Domain", domain)).transpose()?,
            self.max_age_in_seconds.filter(|&age| age > 0).map(|age| format!("; Max-Age={age}")),
            self.is_secure.unwrap_or(false).then(|| "; Secure".into()),
            self.is_http_only.unwrap_or(true).then(|| "; HttpOnly".into()),
        ];
        let own = self.cookie_name.as_deref().filter(|&it| it != "*").unwrap_or(OCI_COOKIE);
        let attributes = attributes.into_iter().flatten().collect();
        Ok(Cookie::Inserted { name: Some(name(own)?), attributes })
    }

    pub fn learnt(&self) -> Result<Cookie, String> {
        match self.cookie_name.as_deref() {
            None => Err("has no cookieName; add that of the application's cookie".into()),
            // Any cookie includes those that all clients have alike.
            Some("*") => self.inserted(),
            Some(given) => Ok(Cookie::Learnt { name: name(given)? }),
        }
    }
}

pub fn oci_cookie(
    draft: &mut Draft,
    given: Annotation,
    kind: fn(&OciCookie) -> Result<Cookie, String>,
) -> Handled {
    if balancing::is_oci_type(given.service, "nlb") {
        return ignored(NOT_FOR_AN_NLB);
    }
    if let Some(other) = draft.cookie.key().filter(|key| key.starts_with(OLB)) {
        return Err(format!("{other} asks for the other kind of cookie; remove one of the two"));
    }
    let settings: OciCookie = serde_json::from_str(given.value).map_err(|error| {
        format!("is not a cookie's settings ({error}); write JSON such as {{\"cookieName\": \"session\"}}")
    })?;
    match keep_by(draft, given, kind(&settings)?)? {
        (Effect::Honoured, detail) if settings.disable_fallback == Some(true) => ignored(format!(
            "{detail}; disableFallback is not used: a client whose backend is gone gets another"
        )),
        handled => Ok(handled),
    }
}
