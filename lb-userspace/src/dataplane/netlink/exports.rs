//! The routes that a routing daemon exports: one for each VIP that this node attracts.
//!
//! No rule leads to their table. They go the same way as [`super::routes`] all the same, so that
//! they may stand in the main table, for a daemon that reads no other.

use std::collections::BTreeSet;

use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    route::{RouteMessage, RouteProtocol},
};

use super::{
    changes::{REMOVE, REPLACE, make},
    routes::by_device,
};
use crate::model::Export;

/// Marks a route as one of these, in whatever table an earlier agent has left it.
pub(super) const PROTOCOL: RouteProtocol = RouteProtocol::Other(113);

impl Export {
    fn route(&self) -> RouteMessage {
        let route = by_device(self.vip, self.device).protocol(PROTOCOL);
        route.table_id(self.table).priority(self.metric).build()
    }
}

/// Makes what is `installed` into what is `wanted`, and returns what went wrong.
pub fn reconcile(installed: &BTreeSet<Export>, wanted: &BTreeSet<Export>) -> Vec<String> {
    let add = |new: Export| (new.vip, RouteNetlinkMessage::NewRoute(new.route()));
    let remove = |old: Export| (old.vip, RouteNetlinkMessage::DelRoute(old.route()));
    // New before old, or a change of metric would withdraw the VIP for a moment.
    [
        make("add the route for BGP to", REPLACE, wanted.difference(installed), add),
        make("remove the route for BGP to", REMOVE, installed.difference(wanted), remove),
    ]
    .concat()
}
