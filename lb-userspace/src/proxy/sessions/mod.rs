//! Remembers clients' backends: by the application's cookie in the whole cluster, and by address here.
//!
//! A few listeners hold a replica of each cookie. The listener that learns a cookie stores it there
//! before the client gets it, and one that lacks it queries them. So the work does not grow with the cluster.

mod cache;
mod message;
mod replicas;

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    net::UdpSocket,
    sync::{mpsc, watch},
    task::coop::consume_budget,
    time::{sleep, timeout},
};

use self::{
    cache::SessionCache,
    message::{Kind, MAX_ENTRIES, Message, SessionEntry},
};
pub use self::{
    message::{BackendId, Digest, ServiceId},
    replicas::SessionReplicas,
};
use super::{Secrets, lock};
use crate::{cluster::Cipher, model::Frontend, shutdown};

/// After this, silent replicas are sent the request once more.
const REPLY_TIMEOUT: Duration = Duration::from_millis(100);
/// How often replicas hear of a session that is in use, so that they evict others first.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// Between two full datagrams.
const PAUSE: Duration = Duration::from_millis(1);
const PURPOSE: &str = "penstock.dev 2026 sessions";

/// Affinity goes by a client's address and the frontend that it has dialled.
pub type ClientKey = (IpAddr, Frontend);

pub struct Sessions {
    cookies: Mutex<SessionCache<Digest>>,
    clients: Mutex<SessionCache<ClientKey>>,
    socket: UdpSocket,
    ciphers: watch::Sender<[Cipher; 2]>,
    replicas: watch::Sender<SessionReplicas>,
    /// Held while sessions are on their way to new replicas.
    rebalancing: tokio::sync::Mutex<()>,
    /// Where the replies go, by number.
    queries: Mutex<HashMap<u64, mpsc::Sender<Option<BackendId>>>>,
}

impl Sessions {
    pub fn start(socket: UdpSocket, limit: NonZeroUsize, secrets: &Secrets) -> Arc<Self> {
        let sessions = Arc::new(Self {
            cookies: SessionCache::new(limit).into(),
            clients: SessionCache::new(limit).into(),
            socket,
            ciphers: watch::Sender::new(secrets.derive(PURPOSE).map(Cipher::new)),
            replicas: watch::Sender::default(),
            rebalancing: ().into(),
            queries: Mutex::default(),
        });
        shutdown::spawn_critical("the listener for HTTP sessions", sessions.clone().listen());
        shutdown::spawn_critical("the sharing of HTTP sessions", sessions.clone().rebalance());
        sessions
    }

    pub fn set_replicas(&self, replicas: SessionReplicas, secrets: &Secrets) {
        self.ciphers.send_replace(secrets.derive(PURPOSE).map(Cipher::new));
        self.replicas.send_if_modified(|old| std::mem::replace(old, replicas) != *old);
    }

    /// Names the Services that have a pool.
    pub fn set_services(&self, services: impl Iterator<Item = ServiceId> + Clone) {
        lock(&self.cookies).set_services(services.clone());
        lock(&self.clients).set_services(services);
    }

    /// Ends when the latest replicas have been offered all that is theirs.
    pub async fn flush(&self) {
        drop(self.rebalancing.lock().await);
    }

    pub fn count(&self) -> usize {
        lock(&self.cookies).count()
    }

    pub fn affinity(&self, client: ClientKey, lifetime: Duration) -> Option<BackendId> {
        lock(&self.clients).get(&client).filter(|&(_, age)| age < lifetime).map(|(id, _)| id)
    }

    pub fn set_affinity(&self, service: ServiceId, client: ClientKey, id: BackendId) {
        lock(&self.clients).put(service, client, id);
    }

    /// A session's backend. If the one known here is of no use, a replica may know of a later one.
    pub async fn find(
        &self,
        service: ServiceId,
        session: Digest,
        is_usable: impl Fn(BackendId) -> bool,
    ) -> Option<BackendId> {
        let known = lock(&self.cookies).get(&session);
        if let Some((id, age)) = known.filter(|&(id, _)| is_usable(id)) {
            if age > REFRESH_INTERVAL {
                lock(&self.cookies).put(service, session, id);
                self.offer(&self.other_replicas(session), service, vec![(session, id)]);
            }
            return Some(id);
        }
        let asked = self.request(Kind::Query, service, (session, BackendId::default()), is_usable);
        let id = Box::pin(asked).await.or(known.map(|(id, _)| id))?;
        lock(&self.cookies).put(service, session, id);
        Some(id)
    }

    /// Ends when another node has it too, or has timed out.
    pub async fn learn(&self, service: ServiceId, session: Digest, id: BackendId) {
        if lock(&self.cookies).get(&session).is_none_or(|(known, _)| known != id) {
            lock(&self.cookies).put(service, session, id);
            Box::pin(self.request(Kind::Store, service, (session, id), |kept| kept == id)).await;
        }
    }

    fn other_replicas(&self, session: Digest) -> Vec<SocketAddr> {
        self.replicas.borrow().of(session).iter().filter_map(|replica| replica.address).collect()
    }

    /// The first good reply, or else any.
    async fn request(
        &self,
        kind: Kind,
        service: ServiceId,
        entry: SessionEntry,
        is_good: impl Fn(BackendId) -> bool,
    ) -> Option<BackendId> {
        let replicas = Some(self.other_replicas(entry.0)).filter(|all| !all.is_empty())?;
        let mut best = None;
        for _ in 0..2 {
            let (sender, mut replies) = mpsc::channel(replicas.len());
            let query = PendingQuery(self, getrandom::u64().ok()?);
            lock(&self.queries).insert(query.1, sender);
            let (number, entries) = (query.1, vec![entry]);
            self.send(&replicas, &Message { kind, number, entries, service: Some(service) });
            let replied = async {
                for _ in &replicas {
                    best = replies.recv().await.flatten().or(best);
                    if best.is_some_and(&is_good) {
                        break;
                    }
                }
            };
            if timeout(REPLY_TIMEOUT, replied).await.is_ok() {
                break;
            }
        }
        best
    }

    fn offer(&self, to: &[SocketAddr], service: ServiceId, entries: Vec<SessionEntry>) {
        self.send(to, &Message { kind: Kind::Offer, number: 0, entries, service: Some(service) });
    }

    /// What does not fit the socket is lost, as it might be on the wire.
    fn send(&self, to: &[SocketAddr], message: &Message) {
        let Ok(ciphertext) = self.ciphers.borrow()[0].encrypt(&message.to_bytes()) else { return };
        to.iter().for_each(|&peer| drop(self.socket.try_send_to(&ciphertext, peer)));
    }

    async fn listen(self: Arc<Self>) {
        let mut buffer = [0; 1500];
        loop {
            let Ok((len, peer)) = self.socket.recv_from(&mut buffer).await else { continue };
            let decrypted =
                self.ciphers.borrow().iter().find_map(|cipher| cipher.decrypt(&buffer[..len]));
            if let Some(reply) = decrypted.and_then(|bytes| self.handle(Message::parse(&bytes)?)) {
                self.send(&[peer], &reply);
            }
        }
    }

    /// Returns the reply. It is never longer than the request, so it amplifies nothing.
    fn handle(&self, Message { kind, number, entries, service }: Message) -> Option<Message> {
        if kind == Kind::Reply {
            let _ = lock(&self.queries).get(&number)?.try_send(entries.first().map(|&(_, id)| id));
            return None;
        }
        let mut cookies = lock(&self.cookies);
        for &(session, id) in &entries {
            if kind == Kind::Store || (kind == Kind::Offer && cookies.get(&session).is_none()) {
                cookies.put(service.unwrap_or(ServiceId::UNKNOWN), session, id);
            }
        }
        let known = |(session, _): SessionEntry| Some((session, cookies.get(&session)?.0));
        let entries = entries.into_iter().filter_map(known);
        let reply =
            || Message { kind: Kind::Reply, number, entries: entries.collect(), service: None };
        (kind != Kind::Offer).then(reply)
    }

    /// As listeners come, go or restart, offers each session to those that have become its replicas.
    async fn rebalance(self: Arc<Self>) {
        let (mut updates, mut before) = (self.replicas.subscribe(), SessionReplicas::default());
        while updates.changed().await.is_ok() {
            let _rebalancing = self.rebalancing.lock().await;
            let now = updates.borrow_and_update().clone();
            // The oldest first, so that they are the oldest there too.
            let all = Vec::from_iter(lock(&self.cookies).entries());
            let mut due = HashMap::<_, Vec<_>>::new();
            for (service, session, id) in all {
                let old = before.of(session);
                let new = now.of(session).into_iter().filter(|replica| !old.contains(replica));
                new.filter_map(|it| it.address)
                    .for_each(|peer| due.entry((peer, service)).or_default().push((session, id)));
                consume_budget().await;
            }
            for ((peer, service), entries) in due {
                for batch in entries.chunks(MAX_ENTRIES) {
                    self.offer(&[peer], service, batch.into());
                    sleep(PAUSE).await;
                }
            }
            before = now;
        }
    }
}

/// Stops waiting for replies with its number as it is dropped.
struct PendingQuery<'a>(&'a Sessions, u64);

impl Drop for PendingQuery<'_> {
    fn drop(&mut self) {
        lock(&self.0.queries).remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Name;

    #[tokio::test]
    async fn a_replica_charges_a_stored_session_to_its_service() {
        let start = || {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_nonblocking(true).unwrap();
            let socket = UdpSocket::from_std(socket).unwrap();
            Sessions::start(socket, 4.try_into().unwrap(), &Secrets([[7; 32]; 2]))
        };
        let (learner, replica, mut replicas) = (start(), start(), SessionReplicas::default());
        replicas.add("replica", 1, replica.socket.local_addr().ok());
        learner.set_replicas(replicas, &Secrets([[7; 32]; 2]));
        learner.socket.writable().await.unwrap();

        let [quiet, busy] = ["quiet", "busy"].map(|it| ServiceId::of(&Name::new("default", it)));
        for (number, service) in (0..).zip([quiet].into_iter().chain([busy; 9])) {
            learner.learn(service, Digest([number; 16]), BackendId::default()).await;
        }
        let mut kept = Vec::from_iter(lock(&replica.cookies).entries().map(|(_, it, _)| it.0[0]));
        kept.sort();
        assert_eq!(kept, [0, 7, 8, 9]);
    }

    /// A change here keeps releases from decrypting each other's messages.
    #[test]
    fn golden() {
        assert_eq!(Secrets([[7; 32]; 2]).derive(PURPOSE)[0][..4], [75, 18, 111, 172]);
    }
}
