//! Takes one request to a backend, and its response back.

use std::{pin::pin, time::Duration};

use hyper::{
    HeaderMap, Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{CACHE_CONTROL, HeaderValue, SET_COOKIE, UPGRADE},
    upgrade::{self, OnUpgrade},
};
use tokio::time::{Instant, timeout_at};

use super::{
    body::{Download, Upload},
    client::Client,
    cookie,
    events::Event,
    headers,
    pool::{Member, Pool},
    sessions::Digest,
    splice,
    upstream::{Lease, Link, Upstream},
};
use crate::{plan::HttpPlan, policy::Cookie};

/// How many values of the application's cookie count in one message.
const MAX_VALUES: usize = 3;
/// How often a request that waits looks whether its backend's node is down.
const GLANCE: Duration = Duration::from_millis(250);

/// Why a backend gave no response, with the request if another may have it.
type Miss = (Event, Option<Box<Request<Upload>>>);

pub async fn forward(
    client: &Client,
    pool: &Pool,
    mut request: Request<Incoming>,
) -> Result<Response<Download>, Event> {
    let upgrade = request.extensions_mut().remove::<OnUpgrade>();
    let (mut head, body) = request.into_parts();
    client.pace.begin(|raw| client.forwarded.adapt(&mut head, raw))?;
    let upgrade = upgrade.filter(|_| head.headers.contains_key(UPGRADE));

    let exchange = Exchange { client, pool };
    let past = exchange.recall(&head.headers).await;
    let request = Request::from_parts(head, Upload::new(body, &client.pace));
    let (member, lease, mut response) = exchange.deliver(past.member, request).await?;

    let ends = match response.status() {
        StatusCode::SWITCHING_PROTOCOLS => {
            Some([upgrade.ok_or(Event::BrokenBackend)?, upgrade::on(&mut response)])
        }
        _ => None,
    };
    let (mut head, body) = response.into_parts();
    headers::adapt_response(&mut head)?;
    exchange.remember(member, past, &mut head.headers).await;
    let lease = match ends {
        Some(ends) => {
            tokio::spawn(splice::run(ends, client.pass.clone(), lease));
            None
        }
        None => Some(lease),
    };
    Ok(Response::from_parts(head, Download::new(body, lease, &client.pace)))
}

/// What is known of a request's client.
#[derive(Clone, Copy, Default)]
struct Past<'a> {
    /// The backend that it is to keep.
    member: Option<&'a Member>,
    /// Penstock's cookie says so, and may stay as it is.
    has_cookie: bool,
    /// One that a backend has begun, whether or not that still serves.
    session: Option<Digest>,
}

#[derive(Clone, Copy)]
struct Exchange<'a> {
    client: &'a Client,
    pool: &'a Pool,
}

impl<'a> Exchange<'a> {
    async fn recall(self, headers: &HeaderMap) -> Past<'a> {
        let Self { client, pool } = self;
        let (sessions, plan) = (&client.shared.sessions, &pool.plan);
        let mut past = Past::default();
        match &plan.settings.cookie {
            Some(Cookie::Inserted { .. }) if let Some(named) = pool.named_in(headers) => {
                (past.member, past.has_cookie) = (Some(named.0), named.1);
            }
            Some(Cookie::Learnt { name }) => {
                for value in cookie::sent(headers, name).take(MAX_VALUES) {
                    let session = Digest::of(&plan.service, value);
                    if past.member.is_none()
                        && let Some(id) = sessions
                            .find(pool.service, session, |id| pool.keeping(id).is_some())
                            .await
                    {
                        (past.member, past.session) = (pool.keeping(id), Some(session));
                    }
                }
            }
            _ => {}
        }
        let by_address = || {
            let id = sessions.affinity(client.address.ip(), client.frontend, plan.affinity?)?;
            pool.keeping(id).filter(|member| member.weight > 0)
        };
        Past { member: past.member.or_else(by_address), ..past }
    }

    async fn remember(self, member: &Member, past: Past<'_>, headers: &mut HeaderMap) {
        let (Client { address, frontend, shared, .. }, Pool { plan, service, .. }) =
            (self.client, self.pool);
        let has_moved = past.member.is_none_or(|kept| kept.id != member.id);
        if plan.affinity.is_some() {
            shared.sessions.set_affinity(*service, address.ip(), *frontend, member.id);
        }
        if let Some(Cookie::Learnt { name }) = &plan.settings.cookie {
            let set = cookie::set(headers, name).take(MAX_VALUES);
            let set = set.map(|value| Digest::of(&plan.service, value));
            for session in past.session.filter(|_| has_moved).into_iter().chain(set) {
                shared.sessions.learn(*service, session, member.id).await;
            }
        }
        if let Some(line) = member.set_cookie.as_ref().filter(|_| has_moved || !past.has_cookie) {
            headers.append(SET_COOKIE, line.clone());
            // A shared cache would hand the cookie to everyone.
            headers.append(CACHE_CONTROL, HeaderValue::from_static("private"));
        }
    }

    async fn deliver(
        self,
        mut kept: Option<&'a Member>,
        mut request: Request<Upload>,
    ) -> Result<(&'a Member, Lease, Response<Incoming>), Event> {
        let (Client { address, frontend, shared, .. }, mut tried) = (self.client, Vec::new());
        let mut failure = Event::NoBackend;
        while tried.len() < HttpPlan::ATTEMPTS as usize
            && let Some(member) =
                kept.take().or_else(|| self.pool.choose(*address, frontend.socket(), &tried))
        {
            if !tried.is_empty() {
                shared.events.count(Event::Retry);
            }
            let mut lease = member.upstream.lease();
            let room = is_shareable(&request).then(|| (shared.spares.clone(), self.pool.service));
            match self.offer(&member.upstream, request).await {
                Ok((link, response)) => {
                    lease.hold(link, room);
                    return Ok((member, lease, response));
                }
                Err((event, None)) => return Err(event),
                Err((event, Some(again))) => (failure, request) = (event, *again),
            }
            tried.push(member.id);
        }
        Err(failure)
    }

    async fn offer(
        self,
        upstream: &Upstream,
        mut request: Request<Upload>,
    ) -> Result<(Link, Response<Incoming>), Miss> {
        let mut spare = upstream.spare();
        loop {
            let is_fresh = spare.is_none();
            let mut link = match spare.take() {
                Some(link) => link,
                None => match Box::pin(self.connect(upstream)).await {
                    Ok(link) => link,
                    Err(event) => return Err((event, Some(request.into()))),
                },
            };
            let copy = repeatable(&request);
            let is_lost = |can_repeat| can_repeat && upstream.is_lost();
            let (began, can_repeat) = (Instant::now(), copy.is_some());
            let deadline = || self.client.pace.progress().0.max(began) + self.pool.plan.idle;
            let sent = link.sender.try_send_request(request);
            let mut error = match wait(sent, deadline, || is_lost(can_repeat)).await {
                Some(Ok(response)) => return Ok((link, response)),
                Some(Err(error)) => error,
                None if is_lost(can_repeat) => {
                    return Err((Event::BrokenBackend, copy.map(Box::new)));
                }
                None if self.client.pace.progress().1 => return Err((Event::SlowClient, None)),
                None => return Err((Event::SlowBackend, None)),
            };
            // A backend may close an idle connection just as it is used again.
            request = match (error.take_message(), copy) {
                (Some(unsent), _) if is_fresh => {
                    return Err((Event::BrokenBackend, Some(unsent.into())));
                }
                (Some(unsent), _) => unsent,
                (None, Some(copy)) if !is_fresh && !error.error().is_parse() => copy,
                _ if error.error().is_user() => return Err((Event::BadRequest, None)),
                _ => return Err((Event::BrokenBackend, None)),
            };
        }
    }

    async fn connect(self, upstream: &Upstream) -> Result<Link, Event> {
        let deadline = Instant::now() + self.pool.plan.connect;
        let link = wait(upstream.connect(), || deadline, || upstream.is_lost()).await;
        link.ok_or(Event::SlowBackend)?.ok_or(Event::BrokenBackend)
    }
}

/// Whether other clients' requests may follow this one on its connection. Some backends leave the
/// body of a `GET` unread, and would take it for the start of the next request.
fn is_shareable(request: &Request<Upload>) -> bool {
    let has_odd_body = request.method().is_safe() && !request.body().is_end_stream();
    !has_odd_body && !headers::binds_its_connection(request.headers())
}

/// A copy of a request that may be sent twice (RFC 9110, section 9.2.2).
fn repeatable(request: &Request<Upload>) -> Option<Request<Upload>> {
    (request.method().is_idempotent() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::default();
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.headers_mut() = request.headers().clone();
        copy
    })
}

/// Until a deadline that may move, unless that becomes hopeless.
async fn wait<T>(
    work: impl Future<Output = T>,
    deadline: impl Fn() -> Instant,
    is_hopeless: impl Fn() -> bool,
) -> Option<T> {
    let mut work = pin!(work);
    loop {
        match timeout_at(deadline().min(Instant::now() + GLANCE), &mut work).await {
            Ok(outcome) => return Some(outcome),
            Err(_) if is_hopeless() || deadline() <= Instant::now() => return None,
            Err(_) => {}
        }
    }
}
