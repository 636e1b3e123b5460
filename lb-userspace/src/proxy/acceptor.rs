//! Takes the connections that the datapath has let in, as far as there is room.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};

use super::{Shared, client, events::Event, sessions::ServiceId};
use crate::{
    listen,
    model::{Frontend, Protocol},
};

/// The datapath may know a pool a little sooner: an earlier agent's does, at a start.
const POOL_WAIT: Duration = Duration::from_secs(3);
/// How often a connection's record is looked for again.
const RECHECK: Duration = Duration::from_secs(2);

pub async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let serve = move |stream, peer| {
        let talk = shared.talks[usize::from(shared.is_leaving())].clone();
        let shared = shared.clone();
        async move {
            if let Err(event) = admit(stream, peer, &shared).await {
                shared.events.count(event);
            }
            drop(talk);
        }
    };
    listen::accept_loop(listener, serve).await
}

async fn admit(stream: TcpStream, peer: SocketAddr, shared: &Arc<Shared>) -> Result<(), Event> {
    let local = stream.local_addr().map_err(|_| Event::Direct)?;
    let (client, dialled) = shared.origins.of(peer, local).ok_or(Event::Direct)?;
    let frontend =
        Frontend { address: dialled.ip(), port: dialled.port(), protocol: Protocol::Tcp };
    let enter = |service| {
        let (hold, held) = watch::channel(());
        let (place, displaced) =
            shared.places.take(service, Some(client.ip()), hold).ok_or(Event::Full)?;
        if displaced.is_some() {
            shared.events.count(Event::Displaced);
        }
        Ok((place, Pass { peer, local, held, shared: shared.clone() }))
    };

    if shared.pool(frontend).is_none() {
        let ((_place, pass), mut pools) = (enter(ServiceId::UNKNOWN)?, shared.pools.subscribe());
        tokio::select! {
            _ = timeout(POOL_WAIT, pools.wait_for(|pools| pools.contains_key(&frontend))) => {}
            () = pass.lapse() => return Ok(()),
        }
    }
    let pool = shared.pool(frontend).ok_or(Event::Direct)?;
    let (place, pass) = enter(pool.service)?;
    client::serve(stream, place, pass, client, frontend, pool).await
}

/// Dropping it ends a client's connection.
pub type Hold = watch::Sender<()>;

/// A connection's record in the datapath. Only one that has it has passed the source ranges and the
/// security groups.
#[derive(Clone)]
pub struct Pass {
    peer: SocketAddr,
    local: SocketAddr,
    held: watch::Receiver<()>,
    pub shared: Arc<Shared>,
}

impl Pass {
    /// Ends once the connection has lost its record, or its place to another Service.
    pub async fn lapse(&self) {
        let mut held = self.held.clone();
        tokio::select! {
            _ = held.changed() => {}
            () = self.lose_record() => {}
        }
    }

    /// No packet can reach the client then, and the socket may never hear of it. One miss may be a
    /// record that is being rewritten.
    async fn lose_record(&self) {
        let mut misses = 0;
        while misses < 2 {
            sleep(RECHECK).await;
            let is_recorded = self.shared.origins.of(self.peer, self.local).is_some();
            misses = if is_recorded { 0 } else { misses + 1 };
        }
    }
}
