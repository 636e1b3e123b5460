//! A frontend's backends, and which of them is next.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use hyper::{HeaderMap, header::HeaderValue};
use lb_common::{
    net::Protocol,
    pinned::flow::Tuple,
    wire::hash::{FlowHash, Method},
};

use super::{
    client::Client,
    cookie::{self, Secrets},
    headers,
    sessions::{BackendId, ServiceId},
    upstream::Upstream,
};
use crate::{
    plan::{HttpPlan, Server, maglev},
    policy::{Balancing, Cookie},
};

/// How many backends least-connections compares, as in the datapath.
const COMPARED: usize = 64;

pub struct HttpPool {
    pub plan: Arc<HttpPlan>,
    pub service: ServiceId,
    pub members: Vec<Member>,
    pub sheds_clients: bool,
    /// Indices into `members`: the buckets of a hash, or else one round of turns.
    order: Vec<usize>,
    turn: Arc<AtomicUsize>,
    /// The members that keep their clients.
    by_id: HashMap<BackendId, usize>,
    /// The same by the value of Penstock's cookie, with whether that is of the secret in use.
    by_token: HashMap<Vec<u8>, (usize, bool)>,
    cookie_name: String,
}

pub struct Member {
    pub id: BackendId,
    pub upstream: Arc<Upstream>,
    pub weight: u16,
    /// It sets Penstock's cookie.
    pub set_cookie: Option<HeaderValue>,
}

impl HttpPool {
    /// It takes over the `old` one's connections, counts and turn.
    pub fn new(plan: Arc<HttpPlan>, secrets: &Secrets, old: Option<&Self>) -> Self {
        let known = old.iter().flat_map(|old| &old.members);
        let known = HashMap::<_, _>::from_iter(known.map(|it| (it.upstream.address, &it.upstream)));
        let (cookie_name, attributes) = match &plan.settings.cookie {
            Some(Cookie::Inserted { name, attributes }) => (
                name.clone().unwrap_or_else(|| cookie::default_name(&plan.service)),
                Some(attributes),
            ),
            _ => Default::default(),
        };
        let tokens_of = secrets.tokens(&plan.service);
        let (mut members, mut by_id, mut by_token) = (Vec::new(), HashMap::new(), HashMap::new());
        for (index, server @ &Server { address, weight, .. }) in plan.servers.iter().enumerate() {
            let (id, tokens) =
                (BackendId::of(&server.identity), attributes.map(|_| tokens_of(&server.identity)));
            let set_cookie = tokens.as_ref().zip(attributes).map(|([token, _], attributes)| {
                headers::value(format!("{cookie_name}={token}{attributes}"))
            });
            if server.keeps_clients {
                by_id.insert(id, index);
                if let Some([current, other]) = tokens {
                    by_token
                        .extend([(other.into(), (index, false)), (current.into(), (index, true))]);
                }
            }
            let upstream =
                known.get(&address).map_or_else(|| Upstream::new(address), |&it| it.clone());
            upstream.is_lost.store(server.is_lost, Ordering::Relaxed);
            members.push(Member { id, upstream, weight, set_cookie });
        }
        Self {
            service: ServiceId::of(&plan.service),
            members,
            sheds_clients: plan.sheds_clients(),
            order: order(&plan),
            turn: old.map(|old| old.turn.clone()).unwrap_or_default(),
            by_id,
            by_token,
            cookie_name,
            plan: plan.clone(),
        }
    }

    pub fn persistent_member(&self, id: BackendId) -> Option<&Member> {
        self.by_id.get(&id).map(|&index| &self.members[index])
    }

    /// The one that Penstock's cookie names, with whether the cookie may stay as it is.
    pub fn named_in(&self, headers: &HeaderMap) -> Option<(&Member, bool)> {
        let found = cookie::sent(headers, &self.cookie_name).find_map(|it| self.by_token.get(it));
        found.map(|&(index, is_current)| (&self.members[index], is_current))
    }

    /// A fresh choice, of one that has not been `tried`.
    pub fn choose(&self, client: &Client, tried: &[BackendId]) -> Option<&Member> {
        let first = match self.plan.balancing {
            Balancing::Hash(method) => {
                let method = if self.plan.affinity.is_some() { Method::TWO_TUPLE } else { method };
                let dialled = client.frontend.socket();
                let flow = Tuple::request(Protocol::TCP, client.address.into(), dialled.into());
                FlowHash::new(method, &flow).bucket(self.order.len() as u32) as usize
            }
            _ => self.turn.fetch_add(1, Ordering::Relaxed).checked_rem(self.order.len())?,
        };
        let (before, after) = self.order.split_at(first);
        let candidates = after.iter().chain(before).map(|&index| &self.members[index]);
        let mut candidates = candidates.filter(|member| !tried.contains(&member.id));
        let in_flight = |it: &Member| it.upstream.in_flight.load(Ordering::Relaxed);
        let load = |it: &&Member| (in_flight(it) << 16) / u64::from(it.weight);
        match self.plan.balancing {
            Balancing::LeastConnections => candidates.take(COMPARED).min_by_key(load),
            _ => candidates.next(),
        }
    }
}

/// The datapath's own tables, so that a hash leads to the same backend with HTTP as without.
fn order(plan: &HttpPlan) -> Vec<usize> {
    let open = plan.servers.iter().enumerate().filter(|(_, server)| server.weight > 0);
    let (indices, shares): (Vec<_>, Vec<_>) =
        open.map(|(index, server)| (index, (server.address, server.weight))).unzip();
    let order = match plan.balancing {
        Balancing::Hash(_) => maglev::build(&shares),
        _ => maglev::round(shares.iter().map(|&(_, weight)| weight)),
    };
    order.into_iter().filter_map(|index| indices.get(usize::from(index)).copied()).collect()
}
