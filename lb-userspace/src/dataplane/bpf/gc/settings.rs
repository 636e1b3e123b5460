//! What the Services ask of the sweep.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use lb_common::{net::Protocol, pinned::flow::Tuple};

use crate::{model::Frontend, plan::FrontendSummary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrontendGc {
    pub frontend: Frontend,
    pub idle: Option<Duration>,
    pub connect: Option<Duration>,
    /// Its live flows are to be counted.
    pub counts: bool,
}

/// Only the frontends that ask for something have one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GcSettings {
    by_frontend: BTreeMap<(SocketAddr, Protocol), FrontendGc>,
    /// Someone is waiting for the flows to end.
    is_awaited: bool,
}

impl GcSettings {
    pub fn of<'a>(footprints: impl Iterator<Item = &'a FrontendSummary>, is_awaited: bool) -> Self {
        let order = |&FrontendSummary { frontend, idle, connect, counts, .. }: &FrontendSummary| {
            let key = (frontend.socket(), frontend.protocol.into());
            (counts || idle.or(connect).is_some())
                .then_some((key, FrontendGc { frontend, idle, connect, counts }))
        };
        Self { by_frontend: footprints.filter_map(order).collect(), is_awaited }
    }

    pub(super) fn get(&self, request: &Tuple) -> Option<&FrontendGc> {
        self.by_frontend.get(&(request.destination().into(), request.protocol))
    }

    /// The longest pause between two sweeps that suits them all.
    pub(super) fn pause(&self) -> Duration {
        let wanted = |order: &FrontendGc| {
            let timeouts = [order.idle, order.connect].into_iter().flatten();
            timeouts.map(|timeout| timeout / 4).chain(order.counts.then_some(Duration::ZERO))
        };
        let awaited = self.is_awaited.then_some(Duration::ZERO);
        self.by_frontend.values().flat_map(wanted).chain(awaited).min().unwrap_or(Duration::MAX)
    }
}
