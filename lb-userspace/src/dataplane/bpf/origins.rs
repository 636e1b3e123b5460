//! Tells, of a connection that was delivered to this host, who made it and to which frontend.

use std::{net::SocketAddr, sync::Arc};

use lb_common::{
    net::Protocol,
    pinned::{
        flow::{FlowEntry, Tuple},
        layout::Kind,
    },
};
use tokio::sync::watch;

use super::migrate::Stage;

pub struct Origins(pub(super) watch::Receiver<Arc<Stage>>);

impl Origins {
    /// The client and the frontend. `None` if the datapath has not let the connection in.
    pub fn of(&self, peer: SocketAddr, local: SocketAddr) -> Option<(SocketAddr, SocketAddr)> {
        let stage = self.0.borrow().clone();
        let reply = Tuple::request(Protocol::TCP, peer.into(), local.into()).reversed();
        // An entry moves between the tables in this order, so it cannot be missed in both.
        let entry = [Kind::HalfOpen, Kind::Flows].into_iter().find_map(|kind| {
            stage.table::<FlowEntry>(kind).get(&reply).filter(|it| !it.has_ended())
        })?;
        Some((entry.to.destination().into(), entry.to.source().into()))
    }
}
