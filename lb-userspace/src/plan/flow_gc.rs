//! What the Services ask of the garbage collection of flows.

use std::{net::SocketAddr, time::Duration};

use imbl::OrdMap;
use lb_common::{net::Protocol, pinned::flow::Tuple};

use super::FrontendSummary;
use crate::model::Frontend;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrontendGc {
    pub frontend: Frontend,
    pub idle: Option<Duration>,
    pub connect: Option<Duration>,
    /// Its live flows are to be counted.
    pub counts: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GcSettings {
    /// Only the frontends that ask for something.
    by_frontend: OrdMap<(SocketAddr, Protocol), FrontendGc>,
    /// Someone is waiting for the flows to end.
    pub is_draining: bool,
}

impl GcSettings {
    /// With no `summary`, the frontend is gone.
    pub fn set(&mut self, frontend: Frontend, summary: Option<&FrontendSummary>) {
        let key = (frontend.socket(), frontend.protocol.into());
        match summary.filter(|it| it.counts || it.idle.or(it.connect).is_some()) {
            Some(&FrontendSummary { idle, connect, counts, .. }) => {
                self.by_frontend.insert(key, FrontendGc { frontend, idle, connect, counts })
            }
            None => self.by_frontend.remove(&key),
        };
    }

    pub fn get(&self, request: &Tuple) -> Option<&FrontendGc> {
        self.by_frontend.get(&(request.destination().into(), request.protocol))
    }

    /// The longest pause between two passes that suits all frontends.
    pub fn pause(&self) -> Duration {
        let wanted = |it: &FrontendGc| {
            let timeouts = [it.idle, it.connect].into_iter().flatten();
            timeouts.map(|timeout| timeout / 4).chain(it.counts.then_some(Duration::ZERO))
        };
        let drain = self.is_draining.then_some(Duration::ZERO);
        self.by_frontend.values().flat_map(wanted).chain(drain).min().unwrap_or(Duration::MAX)
    }
}
