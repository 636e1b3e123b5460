//! Works out which tables a frontend has, and whether those in the kernel still hold.

use std::{cell::LazyCell, net::SocketAddr, rc::Rc, sync::Arc};

use anyhow::Result;
use lb_common::{
    maps::{self, Algorithm, BackendSet, Locality, PathId, table::Table},
    net::{Family, time::Timestamp},
    wire::hash::Method,
};

use super::{
    histories::TableInputs,
    nodes::Nodes,
    table_store::{HeldLines, TableKey, TableStore},
};
use crate::plan::{
    Backend, FrontendPlan, History, NodeTable, TableEntry,
    maglev::{self, Weighted},
};

pub struct Tables {
    inputs: Inputs,
    pub steering: Table,
    pub local: Table,
    pub previous: Table,
    pub former: (Method, Table),
    pub outside: BackendSet,
    pub inside: BackendSet,
    /// When flows last may have moved to another node.
    pub moved: Timestamp,
    _held: HeldLines,
}

/// Gives each backend's value, as a table's slot holds it.
pub struct BackendSlots<F> {
    pub of: F,
    /// Since the old tables were written.
    pub have_changed: bool,
}

/// All else that tables are built from.
#[derive(PartialEq)]
struct Inputs {
    history: Arc<History>,
    paths: Box<[PathId]>,
    algorithm: Algorithm,
    local: Box<[Weighted]>,
    outside: Rc<[Weighted]>,
    inside: Rc<[Weighted]>,
}

impl Tables {
    /// The `old` tables if they still hold, or else new ones.
    pub fn write(
        store: &mut TableStore,
        plan: &FrontendPlan,
        TableInputs { history, table }: TableInputs,
        nodes: &Nodes,
        backend_slots: BackendSlots<impl Fn(SocketAddr) -> maps::Backend>,
        old: Option<&Rc<Self>>,
    ) -> Result<Rc<Self>> {
        let family = Family::of(plan.frontend.address);
        let path = |node: &str| nodes.live_path_to(node, family);
        let is_dead = |node: &str| nodes.is_dead(node, family);
        let weighted = |wanted: &dyn Fn(&Backend) -> bool| {
            let backends = plan.targets().iter().filter(|backend| wanted(backend));
            Vec::from_iter(backends.map(|backend| (backend.address, backend.weight)))
        };
        let outside = Rc::<[Weighted]>::from(weighted(&|backend| backend.takes_outside_flows));
        let inside = weighted(&|backend| backend.takes_hairpin_flows);
        let inputs = Inputs {
            history: history.clone(),
            paths: history.nodes().map(path).collect(),
            algorithm: plan
                .stateful
                .as_ref()
                .map_or(Algorithm::NONE, |stateful| stateful.algorithm),
            local: weighted(&|backend| {
                backend.takes_outside_flows
                    && plan.prefers_local
                    && backend.locality == Locality::HERE
            })
            .into(),
            inside: if *inside == *outside { outside.clone() } else { inside.into() },
            outside,
        };
        if let Some(old) = old.filter(|old| old.inputs == inputs && !backend_slots.have_changed) {
            return Ok(old.clone());
        }

        let mut writer = Writer { store, held: HeldLines::new(), slot_of: backend_slots.of };
        let present = LazyCell::new(|| table.unwrap_or_else(|| history.table()));
        let (steering, outside) = match &plan.stateful {
            Some(stateful) => {
                let schedulers =
                    Vec::from_iter(stateful.schedulers.iter().map(|it| (it.backend, it.weight)));
                (
                    writer.hashed_with(&schedulers, || present.clone())?,
                    writer.backend_set(&inputs.outside, inputs.algorithm)?,
                )
            }
            None => {
                let hashed = writer.hashed_with(&inputs.outside, || present.clone())?;
                (hashed, BackendSet { hashed, ..BackendSet::default() })
            }
        };
        let inside = if inputs.inside == inputs.outside {
            outside
        } else {
            writer.backend_set(&inputs.inside, inputs.algorithm)?
        };
        let local = writer.hashed(&inputs.local)?;

        let Writer { store, mut held, .. } = writer;
        let keys = |entries: &[TableEntry]| {
            let key =
                |it: &TableEntry| (it.backend.ip(), it.weight, path(&it.node).0, is_dead(&it.node));
            Box::from_iter(entries.iter().map(key))
        };
        let previous = match history.backend_sets().nth(1) {
            None => Table::default(),
            Some(_) => {
                let table_key = TableKey::PreviousNodes(history.backend_sets().map(keys).collect());
                let build =
                    || history.previous_nodes(&present, |node| path(node) != PathId::NONE, is_dead);
                store.node_table(table_key, build, path, &mut held)?
            }
        };
        let former = match history.former() {
            None => Default::default(),
            Some((method, entries)) => {
                let table_key = TableKey::FormerNodes(keys(entries));
                (method, store.node_table(table_key, || NodeTable::of(entries), path, &mut held)?)
            }
        };
        // Schedulers remember their flows through any change of backends.
        let unmoved = old.filter(|old| {
            (plan.stateful.is_some() || old.inputs == inputs)
                && (&old.inputs.history, &old.inputs.paths) == (&inputs.history, &inputs.paths)
        });
        let moved = unmoved.map_or_else(super::now, |old| old.moved);
        Ok(Rc::new(Self {
            steering,
            outside,
            inside,
            local,
            previous,
            former,
            moved,
            inputs,
            _held: held,
        }))
    }
}

struct Writer<'a, F> {
    store: &'a mut TableStore,
    held: HeldLines,
    slot_of: F,
}

impl<F: Fn(SocketAddr) -> maps::Backend> Writer<'_, F> {
    fn backend_set(&mut self, weighted: &[Weighted], algorithm: Algorithm) -> Result<BackendSet> {
        let weight =
            |&(_, weight): &Weighted| if algorithm == Algorithm::ROUND_ROBIN { weight } else { 1 };
        let listed = if matches!(algorithm, Algorithm::ROUND_ROBIN | Algorithm::LEAST) {
            let table_key = TableKey::Round(weighted.iter().map(weight).collect());
            self.table(weighted, table_key, || maglev::round(weighted.iter().map(weight)))?
        } else {
            Table::default()
        };
        Ok(BackendSet { hashed: self.hashed(weighted)?, listed })
    }

    fn hashed(&mut self, weighted: &[Weighted]) -> Result<Table> {
        self.hashed_with(weighted, || maglev::build(weighted))
    }

    /// `build` gives what [`maglev::build`] does.
    fn hashed_with(
        &mut self,
        weighted: &[Weighted],
        build: impl FnOnce() -> Vec<u16>,
    ) -> Result<Table> {
        let table_key = weighted.iter().map(|&(address, weight)| (address.ip(), weight));
        self.table(weighted, TableKey::Hashed(table_key.collect()), build)
    }

    fn table(
        &mut self,
        weighted: &[Weighted],
        table_key: TableKey,
        build: impl FnOnce() -> Vec<u16>,
    ) -> Result<Table> {
        let slots = Vec::from_iter(weighted.iter().map(|&(address, _)| (self.slot_of)(address)));
        self.store.backends(&slots, table_key, build, &mut self.held)
    }
}
