//! Decides who probes a frontend, by which path, and for which backends.

use std::collections::BTreeSet;

use super::addresses::EntryPath;
use crate::{
    api::{
        ConnectivityProbe, MAX_BACKEND_NODES, Via,
        status::{FrontendStatus, Service},
    },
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
    pub probe: ConnectivityProbe,
}

impl<'a> ProbePlan<'a> {
    /// One by the path that clients take, and one more for the backends on its prober: a node drops a
    /// request from its own address. With many backend nodes, each `turn` tries others.
    pub fn for_frontend(
        service: &'a Service,
        status: &'a FrontendStatus,
        EntryPath { via, entry, prober }: &EntryPath<'a>,
        nodes: &Nodes<'a>,
        turn: usize,
    ) -> Vec<Self> {
        // Under a limit, a probe would use up a client's connection.
        let may_probe =
            status.frontend.protocol != Protocol::Sctp && service.connection_limit.is_none();
        let Some(prober) = prober.filter(|_| may_probe) else { return Vec::new() };
        let used = status.targets().iter().filter(|it| it.in_rotation && !it.inside_only);
        // A plain server's backend node is the entry node.
        let node_of =
            |node: &'a str| if node.is_empty() { entry.unwrap_or_default() } else { node };
        let mut all = BTreeSet::from_iter(used.map(|backend| node_of(&backend.node)));
        let has_own = all.remove(prober);

        let some = all.iter().cycle().skip(turn * MAX_BACKEND_NODES % all.len().max(1));
        let backend_nodes = some.take(MAX_BACKEND_NODES).map(ToString::to_string).collect();
        let probe =
            ConnectivityProbe { frontend: status.frontend, via: via.clone(), backend_nodes };
        let far = Self { prober, entry: *entry, service, status, probe };
        let near = has_own.then(|| far.for_its_prober(nodes)).flatten();
        (!all.is_empty()).then_some(far).into_iter().chain(near).collect()
    }

    fn for_its_prober(&self, nodes: &Nodes<'a>) -> Option<Self> {
        let mut plan = self.clone();
        plan.probe.backend_nodes = [self.prober.into()].into();
        let mut others = nodes.usable.iter().filter(|node| **node != self.prober);
        if self.service.excluded_nodes.contains(self.prober) {
            plan.prober = others.find(|node| Some(**node) != self.entry)?;
            return Some(plan);
        }
        plan.prober = others.find(|node| Some(**node) != self.status.lender.as_deref())?;
        Some(plan.entering_at(self.prober))
    }

    /// The same, straight to a node, which shows whether the rest of the path works.
    pub fn bypassing_the_router(&self, nodes: &Nodes<'a>) -> Option<Self> {
        let takes_it =
            |node: &&&str| **node != self.prober && !self.service.excluded_nodes.contains(**node);
        Some(self.clone().entering_at(nodes.usable.iter().find(takes_it)?))
    }

    fn entering_at(mut self, node: &'a str) -> Self {
        (self.entry, self.probe.via) = (Some(node), Via::Node(node.into()));
        self
    }
}
