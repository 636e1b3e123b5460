//! Remembers clients' backends: by the application's cookie in the whole cluster, and by address here.
//!
//! A few listeners keep each cookie. The one that learns it tells them before its client hears of
//! it, and one that does not know it asks them. So the work does not grow with the cluster.

mod message;
mod replicas;
mod table;

use std::{
    collections::HashMap,
    io,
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

pub use self::{
    message::{BackendId, Digest, ServiceId},
    replicas::SessionReplicas,
};
use self::{
    message::{Entry, Kind, MAX_ENTRIES, Message},
    table::Table,
};
use super::{Secrets, lock};
use crate::{cluster::Cipher, model::Frontend, shutdown};

/// For the keepers' answers. Those that are silent are asked once more.
const PATIENCE: Duration = Duration::from_millis(100);
/// How often keepers hear of a session that is in use, so that they evict others first.
const REMINDER: Duration = Duration::from_secs(30);
/// Between two full datagrams.
const PAUSE: Duration = Duration::from_millis(1);
const PURPOSE: &str = "penstock.dev 2026 sessions";

pub struct Sessions {
    cookies: Mutex<Table<Digest>>,
    clients: Mutex<Table<(IpAddr, Frontend)>>,
    socket: UdpSocket,
    seals: watch::Sender<[Cipher; 2]>,
    keepers: watch::Sender<SessionReplicas>,
    /// Held while sessions are on their way to new keepers.
    sharing: tokio::sync::Mutex<()>,
    /// Where the answers go, by number.
    questions: Mutex<HashMap<u64, mpsc::Sender<Option<BackendId>>>>,
}

impl Sessions {
    pub fn start(
        socket: std::net::UdpSocket,
        limit: NonZeroUsize,
        secrets: &Secrets,
    ) -> io::Result<Arc<Self>> {
        let sessions = Arc::new(Self {
            cookies: Table::new(limit).into(),
            clients: Table::new(limit).into(),
            socket: UdpSocket::from_std(socket)?,
            seals: watch::Sender::new(secrets.derive(PURPOSE).map(Cipher::new)),
            keepers: watch::Sender::default(),
            sharing: ().into(),
            questions: Mutex::default(),
        });
        shutdown::spawn_vital("the listener for HTTP sessions", sessions.clone().listen());
        shutdown::spawn_vital("the sharing of HTTP sessions", sessions.clone().share());
        Ok(sessions)
    }

    pub fn join(&self, keepers: SessionReplicas, secrets: &Secrets) {
        self.seals.send_replace(secrets.derive(PURPOSE).map(Cipher::new));
        self.keepers.send_if_modified(|old| std::mem::replace(old, keepers) != *old);
    }

    /// Names the Services that have a pool.
    pub fn serve(&self, services: impl Iterator<Item = ServiceId> + Clone) {
        lock(&self.cookies).serve(services.clone());
        lock(&self.clients).serve(services);
    }

    /// Ends when the latest keepers have been offered all that is theirs.
    pub async fn settle(&self) {
        drop(self.sharing.lock().await);
    }

    pub fn count(&self) -> usize {
        lock(&self.cookies).count()
    }

    pub fn affinity(
        &self,
        client: IpAddr,
        frontend: Frontend,
        lifetime: Duration,
    ) -> Option<BackendId> {
        let known = lock(&self.clients).get(&(client, frontend));
        known.filter(|&(_, age)| age < lifetime).map(|(id, _)| id)
    }

    pub fn set_affinity(
        &self,
        service: ServiceId,
        client: IpAddr,
        frontend: Frontend,
        id: BackendId,
    ) {
        lock(&self.clients).put(service, (client, frontend), id);
    }

    /// A session's backend. If the one known here is of no use, a keeper may know of a later one.
    pub async fn find(
        &self,
        service: ServiceId,
        session: Digest,
        is_usable: impl Fn(BackendId) -> bool,
    ) -> Option<BackendId> {
        let known = lock(&self.cookies).get(&session);
        if let Some((id, age)) = known.filter(|&(id, _)| is_usable(id)) {
            if age > REMINDER {
                lock(&self.cookies).put(service, session, id);
                self.offer(&self.others_keeping(session), service, vec![(session, id)]);
            }
            return Some(id);
        }
        let asked = self.ask(Kind::Ask, service, (session, BackendId::default()), is_usable);
        let id = Box::pin(asked).await.or(known.map(|(id, _)| id))?;
        lock(&self.cookies).put(service, session, id);
        Some(id)
    }

    /// Ends when another node has it too, or has had its time.
    pub async fn learn(&self, service: ServiceId, session: Digest, id: BackendId) {
        if lock(&self.cookies).get(&session).is_none_or(|(known, _)| known != id) {
            lock(&self.cookies).put(service, session, id);
            Box::pin(self.ask(Kind::Tell, service, (session, id), |kept| kept == id)).await;
        }
    }

    fn others_keeping(&self, session: Digest) -> Vec<SocketAddr> {
        self.keepers.borrow().of(session).iter().filter_map(|keeper| keeper.address).collect()
    }

    /// The first good answer, or else any.
    async fn ask(
        &self,
        kind: Kind,
        service: ServiceId,
        entry: Entry,
        is_good: impl Fn(BackendId) -> bool,
    ) -> Option<BackendId> {
        let keepers = Some(self.others_keeping(entry.0)).filter(|all| !all.is_empty())?;
        let mut best = None;
        for _ in 0..2 {
            let (sender, mut answers) = mpsc::channel(keepers.len());
            let question = Question(self, getrandom::u64().ok()?);
            lock(&self.questions).insert(question.1, sender);
            let (number, entries) = (question.1, vec![entry]);
            self.send(&keepers, &Message { kind, number, entries, service: Some(service) });
            let answered = async {
                for _ in &keepers {
                    best = answers.recv().await.flatten().or(best);
                    if best.is_some_and(&is_good) {
                        break;
                    }
                }
            };
            if timeout(PATIENCE, answered).await.is_ok() {
                break;
            }
        }
        best
    }

    fn offer(&self, to: &[SocketAddr], service: ServiceId, entries: Vec<Entry>) {
        self.send(to, &Message { kind: Kind::Offer, number: 0, entries, service: Some(service) });
    }

    /// What does not fit the socket is lost, as it might be on the wire.
    fn send(&self, to: &[SocketAddr], message: &Message) {
        let Ok(sealed) = self.seals.borrow()[0].close(&message.to_bytes()) else { return };
        to.iter().for_each(|&peer| drop(self.socket.try_send_to(&sealed, peer)));
    }

    async fn listen(self: Arc<Self>) {
        let mut buffer = [0; 1500];
        loop {
            let Ok((len, peer)) = self.socket.recv_from(&mut buffer).await else { continue };
            let opened = self.seals.borrow().iter().find_map(|seal| seal.open(&buffer[..len]));
            if let Some(answer) = opened.and_then(|bytes| self.hear(Message::parse(&bytes)?)) {
                self.send(&[peer], &answer);
            }
        }
    }

    /// Returns the answer, which is never the longer of the two.
    fn hear(&self, Message { kind, number, entries, service }: Message) -> Option<Message> {
        if kind == Kind::Answer {
            let _ =
                lock(&self.questions).get(&number)?.try_send(entries.first().map(|&(_, id)| id));
            return None;
        }
        let mut cookies = lock(&self.cookies);
        for &(session, id) in &entries {
            if kind == Kind::Tell || (kind == Kind::Offer && cookies.get(&session).is_none()) {
                cookies.put(service.unwrap_or(ServiceId::UNKNOWN), session, id);
            }
        }
        let known = |(session, _): Entry| Some((session, cookies.get(&session)?.0));
        let entries = entries.into_iter().filter_map(known);
        (kind != Kind::Offer).then(|| Message {
            kind: Kind::Answer,
            number,
            entries: entries.collect(),
            service: None,
        })
    }

    /// As listeners come, go or restart, offers each session to those that have become its keepers.
    async fn share(self: Arc<Self>) {
        let (mut news, mut before) = (self.keepers.subscribe(), SessionReplicas::default());
        while news.changed().await.is_ok() {
            let _sharing = self.sharing.lock().await;
            let now = news.borrow_and_update().clone();
            // The oldest first, so that they are the oldest there too.
            let all = Vec::from_iter(lock(&self.cookies).entries());
            let mut due = HashMap::<_, Vec<_>>::new();
            for (service, session, id) in all {
                let old = before.of(session);
                let new = now.of(session).into_iter().filter(|keeper| !old.contains(keeper));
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

/// Stops waiting for answers with its number as it is dropped.
struct Question<'a>(&'a Sessions, u64);

impl Drop for Question<'_> {
    fn drop(&mut self) {
        lock(&self.0.questions).remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Name;

    #[tokio::test]
    async fn a_keeper_puts_what_it_is_told_down_to_its_service() {
        let start = || {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_nonblocking(true).unwrap();
            Sessions::start(socket, 4.try_into().unwrap(), &Secrets([[7; 32]; 2])).unwrap()
        };
        let (learner, keeper, mut keepers) = (start(), start(), SessionReplicas::default());
        keepers.add("keeper", 1, keeper.socket.local_addr().ok());
        learner.join(keepers, &Secrets([[7; 32]; 2]));
        learner.socket.writable().await.unwrap();

        let [quiet, busy] = ["quiet", "busy"].map(|it| ServiceId::of(&Name::new("default", it)));
        for (number, service) in (0..).zip([quiet].into_iter().chain([busy; 9])) {
            learner.learn(service, Digest([number; 16]), BackendId::default()).await;
        }
        let mut kept = Vec::from_iter(lock(&keeper.cookies).entries().map(|(_, it, _)| it.0[0]));
        kept.sort();
        assert_eq!(kept, [0, 7, 8, 9]);
    }
}
