//! What a message's head must be like, and how it changes on its way (RFC 9110 and 9112).

use std::net::{IpAddr, SocketAddr};

use hyper::{
    HeaderMap, Method, StatusCode, Uri, Version,
    header::{
        AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderName, HeaderValue, TE, TRAILER,
        TRANSFER_ENCODING, UPGRADE,
    },
    http::{request, response},
};

use super::events::Event;

static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
static FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
/// Servers and frameworks take these as a proxy's statement of the client's address, or of the scheme,
/// host, port and prefix that it asked for.
const PROXY_HEADERS: [&str; 22] = [
    "client-ip",
    "forwarded",
    "forwarded-for",
    "front-end-https",
    "true-client-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-forwarded",
    "x-forwarded-by",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-prefix",
    "x-forwarded-proto",
    "x-forwarded-protocol",
    "x-forwarded-scheme",
    "x-forwarded-server",
    "x-forwarded-ssl",
    "x-original-forwarded-for",
    "x-real-ip",
    "x-scheme",
    "x-url-scheme",
];
/// Besides those that `Connection` names.
static HOP_BY_HOP: [HeaderName; 5] = [
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];
/// A pool may be its own backend, by way of others.
const MAX_HOPS: usize = 32;

/// What is said of one client, in each of its requests.
pub struct Forwarded {
    client: HeaderValue,
    dialled: SocketAddr,
    port: HeaderValue,
}

impl Forwarded {
    pub fn new(client: IpAddr, dialled: SocketAddr) -> Self {
        Self { client: value(client.to_string()), dialled, port: dialled.port().into() }
    }

    /// Makes a client's request one for a backend. `raw` is its head as it came.
    pub fn adapt(&self, request: &mut request::Parts, raw: &[u8]) -> Result<(), Event> {
        let request::Parts { method, uri, version, headers, .. } = request;
        let is_chunked = is_chunked(headers).ok_or(Event::Unsupported)?;
        // hyper would go by the chunks. A proxy before this one may have gone by the length.
        if is_chunked && has_length(raw) {
            return Err(Event::BadRequest);
        }
        if *method == Method::CONNECT {
            return Err(Event::Unsupported);
        }
        let is_old = std::mem::replace(version, Version::HTTP_11) == Version::HTTP_10;
        // With HTTP/2 behind it, a client could write its own X-Forwarded-For.
        let wants_upgrade = !is_old
            && has_token(headers, &CONNECTION, "upgrade")
            && !has_token(headers, &UPGRADE, "h2c");
        let upgrade = wants_upgrade.then(|| headers.remove(UPGRADE)).flatten();
        strip(headers);
        strip_spoofed(headers);
        put_upgrade(headers, upgrade);
        if is_chunked {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        self.name_host(uri, headers, is_old)?;
        self.name_client(headers)
    }

    fn name_host(&self, uri: &mut Uri, headers: &mut HeaderMap, is_old: bool) -> Result<(), Event> {
        match headers.get_all(HOST).iter().count() {
            1 => {}
            0 if is_old => drop(headers.insert(HOST, value(self.dialled.to_string()))),
            _ => return Err(Event::BadRequest),
        }
        if let Some(authority) = uri.authority() {
            let host = authority.as_str().rsplit('@').next().unwrap_or_default();
            headers.insert(HOST, value(host.to_owned()));
            *uri = uri.path_and_query().cloned().ok_or(Event::BadRequest)?.into();
        }
        let host = headers.get(HOST).cloned().ok_or(Event::BadRequest)?;
        headers.insert(&FORWARDED_HOST, host);
        Ok(())
    }

    fn name_client(&self, headers: &mut HeaderMap) -> Result<(), Event> {
        let mut hops = Vec::from_iter(tokens(headers, &FOR).take(MAX_HOPS));
        let all = match hops.len() {
            0 => self.client.clone(),
            MAX_HOPS => return Err(Event::Loop),
            _ => {
                hops.push(self.client.as_bytes());
                value(hops.join(&b", "[..]))
            }
        };
        headers.insert(&FOR, all);
        headers.insert(&REAL_IP, self.client.clone());
        headers.insert(&PROTO, HeaderValue::from_static("http"));
        headers.insert(&PORT, self.port.clone());
        Ok(())
    }
}

/// Makes a backend's response one for a client.
pub fn adapt_response(response: &mut response::Parts) -> Result<(), Event> {
    let response::Parts { status, version, headers, .. } = response;
    if is_chunked(headers).ok_or(Event::BrokenBackend)? {
        headers.remove(CONTENT_LENGTH);
    }
    let upgrade =
        (*status == StatusCode::SWITCHING_PROTOCOLS).then(|| headers.remove(UPGRADE)).flatten();
    strip(headers);
    put_upgrade(headers, upgrade);
    *version = Version::HTTP_11;
    Ok(())
}

/// Whether a backend may take the request's connection for logged in, rather than the request.
pub fn binds_its_connection(headers: &HeaderMap) -> bool {
    let binds = |it: &HeaderValue| {
        ["NTLM", "Negotiate"].iter().any(|scheme| starts_with(it.as_bytes(), scheme))
    };
    headers.get_all(AUTHORIZATION).iter().any(binds)
}

/// Of text that is known to hold no control character.
pub fn value(text: impl TryInto<HeaderValue>) -> HeaderValue {
    text.try_into().unwrap_or(HeaderValue::from_static(""))
}

/// `None` if it has any other transfer coding.
fn is_chunked(headers: &HeaderMap) -> Option<bool> {
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => Some(false),
        (Some(only), None) => only.as_bytes().eq_ignore_ascii_case(b"chunked").then_some(true),
        _ => None,
    }
}

fn has_length(raw: &[u8]) -> bool {
    let lines = raw.trim_ascii_start().split(|&byte| byte == b'\n');
    lines
        .take_while(|line| !matches!(*line, b"" | b"\r"))
        .any(|it| starts_with(it, "content-length:"))
}

fn starts_with(text: &[u8], start: &str) -> bool {
    text.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()))
}

fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lists = headers.get_all(name).into_iter();
    let items = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|it| it.eq_ignore_ascii_case(token.as_bytes()))
}

/// Removes what concerns one connection alone.
fn strip(headers: &mut HeaderMap) {
    let named = tokens(headers, &CONNECTION).filter(|it| !it.eq_ignore_ascii_case(b"keep-alive"));
    let named = named.filter_map(|name| HeaderName::from_bytes(name).ok());
    let usual = headers.keys().filter(|name| HOP_BY_HOP.contains(name)).cloned();
    for name in Vec::from_iter(named.chain(usual)) {
        headers.remove(name);
    }
    headers.remove(CONNECTION);
}

/// Removes what a backend might take for the listener's own headers, but for the list that the listener
/// appends to. CGI and its heirs read `_` as `-`, and some any other sign too. Some servers merge
/// trailers into the head, and hyper sends no trailer that was not announced.
fn strip_spoofed(headers: &mut HeaderMap) {
    let reads_as = |name: &str, header: &str| {
        let plain = name.bytes().map(|it| if it.is_ascii_alphanumeric() { it } else { b'-' });
        name.len() == header.len() && plain.eq(header.bytes())
    };
    let is_spoofed = |name: &HeaderName| {
        *name != FOR && PROXY_HEADERS.iter().any(|header| reads_as(name.as_str(), header))
    };
    let unwanted = headers.keys().filter(|&name| *name == TRAILER || is_spoofed(name));
    for name in Vec::from_iter(unwanted.cloned()) {
        headers.remove(name);
    }
}

fn put_upgrade(headers: &mut HeaderMap, protocol: Option<HeaderValue>) {
    if let Some(protocol) = protocol {
        headers.extend([(CONNECTION, HeaderValue::from_static("upgrade")), (UPGRADE, protocol)]);
    }
}

#[cfg(test)]
mod tests {
    use hyper::Request;

    use super::*;

    fn adapted(target: &str, lines: &[&str]) -> Result<String, Event> {
        let fields = lines.iter().filter_map(|line| line.split_once(": "));
        let request = fields.fold(Request::get(target), |it, (name, value)| it.header(name, value));
        let (mut parts, ()) = request.body(()).unwrap().into_parts();
        let forwarded = Forwarded::new([198, 51, 100, 10].into(), ([192, 0, 2, 200], 80).into());
        forwarded.adapt(&mut parts, lines.join("\r\n").as_bytes())?;
        let line = |(name, it): (_, &HeaderValue)| format!("{name}={}", it.to_str().unwrap());
        let mut lines = Vec::from_iter(parts.headers.iter().map(line));
        lines.sort();
        Ok(format!("{} {}", parts.uri, lines.join(" ")))
    }

    const OURS: &str = "x-forwarded-for=198.51.100.10 x-forwarded-host=a x-forwarded-port=80 \
                        x-forwarded-proto=http x-real-ip=198.51.100.10";

    #[test]
    fn a_client_cannot_have_the_forwarding_headers_removed() {
        let connection =
            "Connection: X-Forwarded-For, x-forwarded-proto, X-Real-IP, X-Forwarded-Host, secret";
        let lines = ["Host: a", connection, "Secret: 1", "Keep-Alive: 5", "X-Forwarded-For: me"];
        assert_eq!(adapted("/", &lines), Ok(format!("/ host=a {OURS}")));
    }

    #[test]
    fn nor_can_it_slip_in_its_own() {
        let lines = [
            "Host: a",
            "X_Forwarded-For: 1",
            "x_forwarded_port: 1",
            "X-Real-IP: 10.0.0.1",
            "X-Real-IP: 10.0.0.2",
            "X.Real_IP: 10.0.0.1",
            "X-Forwarded-Host: b",
            "X_Forwarded_Host: b",
            "Forwarded: for=10.0.0.1;proto=https",
            "X-Forwarded-Ssl: on",
            "X-Forwarded-Prefix: //b",
            "True-Client-IP: 10.0.0.1",
            "Trailer: X-Forwarded-For",
            "a_b: c",
        ];
        assert_eq!(adapted("/", &lines), Ok(format!("/ a_b=c host=a {OURS}")));
    }

    #[test]
    fn an_absolute_target_names_the_host() {
        assert_eq!(
            adapted("http://me@b:81/c?d", &["Host: a"]),
            Ok(format!("/c?d host=a {OURS}").replace("host=a", "host=b:81"))
        );
    }

    #[test]
    fn any_upgrade_is_passed_on_but_to_http_2() {
        let asking =
            |protocol| adapted("/", &["Host: a", "Connection: Upgrade", protocol]).unwrap();
        assert!(
            asking("Upgrade: websocket").contains("connection=upgrade host=a upgrade=websocket")
        );
        assert_eq!(asking("Upgrade: websocket, H2C"), format!("/ host=a {OURS}"));
    }

    #[test]
    fn a_length_counts_only_in_the_head() {
        assert!(has_length(b"\r\nPOST / HTTP/1.1\ncontent-LENGTH: 1\n\n"));
        assert!(!has_length(b"POST / HTTP/1.1\r\n\r\n11\r\nContent-Length: 1\r\n"));
    }
}
