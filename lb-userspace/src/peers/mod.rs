//! The other nodes: whether they and their agents live, and what those have to say.
//!
//! Agents gossip (with `chitchat`). A node whose agent falls silent is sent echoes through the
//! tunnel, and stays alive for as long as its datapath answers them.

pub mod inquiry;
mod key;
mod liveness;
mod seal;
mod session;
mod transport;
mod word;

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::{
    net::UdpSocket,
    sync::watch,
    time::{MissedTickBehavior, interval},
};

use self::session::Session;
pub use self::{
    key::{Key, MIN_LEN as KEY_LEN},
    word::Word,
};

const TICK: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    pub tunnel: u16,
    pub membership: u16,
}

/// Who should be there.
#[derive(Clone, PartialEq, Eq)]
pub struct Roster {
    pub identity: Identity,
    /// Each peer's tunnel addresses.
    pub peers: BTreeMap<String, Vec<IpAddr>>,
}

/// This node's part in the cluster. A change to it starts the membership anew.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity {
    pub name: String,
    /// Its tunnel addresses. The membership uses the first.
    pub addresses: Vec<IpAddr>,
    pub ports: Ports,
    pub key: Key,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peers {
    pub nodes: BTreeMap<String, Peer>,
    /// Every peer has been heard from, or given its time.
    pub settled: bool,
    /// Why there is no membership.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub alive: bool,
    pub agent_alive: bool,
    /// The last one heard. Its verdicts stand while its agent is away.
    pub word: Arc<Word>,
}

/// Keeps up the membership that `roster` asks for; `None` is a node on its own.
pub fn watch(
    mut roster: watch::Receiver<Option<Roster>>,
    mut word: watch::Receiver<Word>,
) -> watch::Receiver<Arc<Peers>> {
    let (publisher, peers) = watch::channel(Arc::default());
    tokio::spawn(async move {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut session: Option<Session> = None;
        loop {
            let wanted = roster.borrow_and_update().clone();
            if let Some(old) = session.take_if(|session| {
                wanted.as_ref().is_none_or(|roster| roster.identity != session.identity)
            }) {
                old.end().await;
            }
            let mut problem = None;
            if let (None, Some(roster)) = (&session, &wanted) {
                let first = word.borrow_and_update().clone();
                session = Session::start(roster, &first)
                    .await
                    .map_err(|error| problem = Some(format!("{error:#}")))
                    .ok();
            }
            let view = match (&mut session, &wanted) {
                (Some(session), Some(roster)) => session.tick(roster).await,
                _ => Peers { nodes: BTreeMap::new(), settled: true, problem },
            };
            publisher.send_if_modified(|old: &mut Arc<Peers>| {
                **old != view && {
                    *old = Arc::new(view);
                    true
                }
            });

            loop {
                tokio::select! {
                    _ = ticks.tick() => break,
                    Ok(()) = word.changed() => {
                        let new = word.borrow_and_update().clone();
                        if let (Some(session), Some(roster)) = (&session, &wanted) {
                            session.say(&new, roster).await;
                        }
                    }
                }
            }
        }
    });
    peers
}

fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    // At boot, an IPv6 address may still be tentative.
    if address.is_ipv4() { socket.set_freebind_v4(true) } else { socket.set_freebind_v6(true) }?;
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}
