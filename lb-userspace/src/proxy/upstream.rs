//! The connections to one backend.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use socket2::SockRef;
use tokio::{net::TcpStream, task::AbortHandle};

use super::{
    body::Upload,
    client::BUFFER,
    limiter::{Place, Places},
    lock,
    sessions::ServiceId,
};

/// With the time to the next look, less than the 5 s after which Apache and Node close one. A
/// request that crosses that on the wire cannot always be repeated.
const IDLE: Duration = Duration::from_secs(3);

/// The places for idle connections, and the Service that wants one.
type Room = (Arc<Places<AbortHandle>>, ServiceId);

/// Dropping it ends the connection, even if the backend has stopped reading.
pub struct Link {
    pub sender: SendRequest<Upload>,
    task: AbortHandle,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Spare {
    link: Link,
    since: Instant,
    place: Place<AbortHandle>,
}

pub struct Upstream {
    pub address: SocketAddr,
    /// The latest last, so that a surplus gets old.
    spares: Mutex<Vec<Spare>>,
    in_flight: AtomicU64,
    requests: AtomicU64,
    is_lost: AtomicBool,
}

/// One request in flight, or one upgraded connection.
pub struct Lease {
    upstream: Arc<Upstream>,
    link: Option<Link>,
    room: Option<Room>,
}

impl Upstream {
    pub fn new(address: SocketAddr) -> Arc<Self> {
        let (spares, in_flight, requests, is_lost) = Default::default();
        Arc::new(Self { address, spares, in_flight, requests, is_lost })
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.requests.fetch_add(1, Relaxed);
        self.in_flight.fetch_add(1, Relaxed);
        Lease { upstream: self.clone(), link: None, room: None }
    }

    pub fn spare(&self) -> Option<Link> {
        let mut spares = lock(&self.spares);
        while spares.pop_if(|spare| spare.link.sender.is_closed()).is_some() {}
        // One may still be sending a request that was answered early.
        let ready = spares.iter().rposition(|spare| spare.link.sender.is_ready())?;
        let Spare { link, place, .. } = spares.remove(ready);
        place.release().map(|_| link)
    }

    pub async fn connect(&self) -> Option<Link> {
        let stream = TcpStream::connect(self.address).await.ok()?;
        stream.set_nodelay(true).ok()?;
        // It ends in a reset. In TIME_WAIT it would hold one of this node's ports for a minute.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO)).ok()?;
        let handshake = http1::Builder::new().max_buf_size(BUFFER).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.ok()?;
        Some(Link { sender, task: tokio::spawn(connection.with_upgrades()).abort_handle() })
    }

    pub fn reap(&self) {
        lock(&self.spares).retain(|spare| spare.since.elapsed() < IDLE);
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.load(Relaxed)
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    pub fn set_lost(&self, is_lost: bool) {
        self.is_lost.store(is_lost, Relaxed);
    }
}

impl Lease {
    /// Keeps the link open. At the end it becomes a spare, if there is `room` for it.
    pub fn hold(&mut self, link: Link, room: Option<Room>) {
        (self.link, self.room) = (Some(link), room);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.upstream.in_flight.fetch_sub(1, Relaxed);
        if let Some((link, (places, service))) = self.link.take().zip(self.room.take())
            && let Some((place, displaced)) = places.take(service, None, link.task.clone())
        {
            displaced.iter().for_each(AbortHandle::abort);
            let spare = Spare { link, since: Instant::now(), place };
            lock(&self.upstream.spares).push(spare);
        }
    }
}
