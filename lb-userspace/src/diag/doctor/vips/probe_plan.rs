//! Decides who probes a frontend, by which way, and for which backends.

use std::collections::BTreeSet;

use super::addresses::Entrance;
use crate::{
    agent::status::{FrontendStatus, Service},
    api::{ConnectivityProbe, MAX_HOMES, Via},
    diag::doctor::nodes::Nodes,
    model::Protocol,
};

#[derive(Clone)]
pub struct ProbePlan<'a> {
    pub prober: &'a str,
    /// None if that is up to a router.
    pub entry: Option<&'a str>,
    pub service: &'a Service,
    pub status: &'a FrontendStatus,
    pub knock: ConnectivityProbe,
}

impl<'a> ProbePlan<'a> {
    /// One by the way that clients come, and one more for the backends on its prober: a node drops a
    /// request from its own address. With many homes, each `turn` tries others.
    pub fn plan(
        service: &'a Service,
        status: &'a FrontendStatus,
        Entrance { via, entry, prober }: &Entrance<'a>,
        nodes: &Nodes<'a>,
        turn: usize,
    ) -> Vec<Self> {
        // Under a limit, a probe would take a client's place.
        let may_probe =
            status.frontend.protocol != Protocol::Sctp && service.connection_limit.is_none();
        let Some(prober) = prober.filter(|_| may_probe) else { return Vec::new() };
        let used = status.targets().iter().filter(|it| it.in_rotation && !it.inside_only);
        // A plain server's flows are at home where they enter.
        let home = |node: &'a str| if node.is_empty() { entry.unwrap_or_default() } else { node };
        let mut homes = BTreeSet::from_iter(used.map(|backend| home(&backend.node)));
        let has_own = homes.remove(prober);

        let some = homes.iter().cycle().skip(turn * MAX_HOMES % homes.len().max(1)).take(MAX_HOMES);
        let homes = some.map(ToString::to_string).collect();
        let knock = ConnectivityProbe { frontend: status.frontend, via: via.clone(), homes };
        let far = Self { prober, entry: *entry, service, status, knock };
        let near = has_own.then(|| far.for_its_prober(nodes)).flatten();
        Some(far).filter(|far| !far.knock.homes.is_empty()).into_iter().chain(near).collect()
    }

    fn for_its_prober(&self, nodes: &Nodes<'a>) -> Option<Self> {
        let mut trial = self.clone();
        trial.knock.homes = [self.prober.into()].into();
        let mut others = nodes.able.iter().filter(|node| **node != self.prober);
        if self.service.excluded_nodes.contains(self.prober) {
            trial.prober = others.find(|node| Some(**node) != self.entry)?;
            return Some(trial);
        }
        trial.prober = others.find(|node| Some(**node) != self.status.lender.as_deref())?;
        Some(trial.entering_at(self.prober))
    }

    /// The same, straight to a node, which shows whether the rest of the way works.
    pub fn round_the_router(&self, nodes: &Nodes<'a>) -> Option<Self> {
        let takes_it =
            |node: &&&str| **node != self.prober && !self.service.excluded_nodes.contains(**node);
        Some(self.clone().entering_at(nodes.able.iter().find(takes_it)?))
    }

    fn entering_at(mut self, node: &'a str) -> Self {
        (self.entry, self.knock.via) = (Some(node), Via::Node(node.into()));
        self
    }
}
