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
    table_store::{TableKey, TableLines, TableStore, Writer},
};
use crate::plan::{Backend, FrontendPlan, History, NodeTable, TableEntry, maglev::Weighted};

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
    _held: Vec<Rc<TableLines>>,
}

/// All that tables are built from, besides the backend slots.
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
    /// The `old` tables if they still hold, or else new ones. `slot_of` gives each backend's value as
    /// a table's slot holds it, and `slots_differ` says whether any has changed since the `old`.
    pub fn write(
        store: &mut TableStore,
        plan: &FrontendPlan,
        TableInputs { history, table }: TableInputs,
        nodes: &Nodes,
        slot_of: impl Fn(SocketAddr) -> maps::Backend,
        slots_differ: bool,
        old: Option<&Rc<Self>>,
    ) -> Result<Rc<Self>> {
        let family = Family::of(plan.frontend.address);
        let is_dead = |node: &str| nodes.is_dead(node, family);
        let path =
            |node: &str| if is_dead(node) { PathId::NONE } else { nodes.path_to(node, family) };
        let weighted = |wanted: &dyn Fn(&Backend) -> bool| {
            let backends = plan.targets().iter().filter(|backend| wanted(backend));
            Vec::from_iter(backends.map(|backend| (backend.address, backend.weight)))
        };
        let outside = Rc::<[Weighted]>::from(weighted(&|backend| backend.takes_outside_flows));
        let inside = weighted(&|backend| backend.takes_hairpin_flows);
        let is_preferred = |it: &Backend| plan.prefers_local && it.locality == Locality::HERE;
        let inputs = Inputs {
            history: history.clone(),
            paths: history.nodes().map(path).collect(),
            algorithm: plan.stateful.as_ref().map_or(Algorithm::NONE, |it| it.algorithm),
            local: weighted(&|backend| backend.takes_outside_flows && is_preferred(backend)).into(),
            inside: if *inside == *outside { outside.clone() } else { inside.into() },
            outside,
        };
        if let Some(old) = old.filter(|old| old.inputs == inputs && !slots_differ) {
            return Ok(old.clone());
        }

        let mut writer = Writer { store, held: Vec::new(), slot_of };
        let present = LazyCell::new(|| table.unwrap_or_else(|| history.table()));
        let (steering, outside) = match &plan.stateful {
            Some(stateful) => {
                let schedulers =
                    Vec::from_iter(stateful.schedulers.iter().map(|it| (it.backend, it.weight)));
                let steering = writer.hashed_with(&schedulers, || &*present)?;
                (steering, writer.backend_set(&inputs.outside, inputs.algorithm)?)
            }
            None => {
                let hashed = writer.hashed_with(&inputs.outside, || &*present)?;
                (hashed, BackendSet { hashed, ..BackendSet::default() })
            }
        };
        let inside = if inputs.inside == inputs.outside {
            outside
        } else {
            writer.backend_set(&inputs.inside, inputs.algorithm)?
        };
        let local = writer.hashed(&inputs.local)?;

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
                writer.node_table(table_key, build, path)?
            }
        };
        let former = match history.former() {
            None => Default::default(),
            Some((method, entries)) => {
                let table_key = TableKey::FormerNodes(keys(entries));
                (method, writer.node_table(table_key, || NodeTable::of(entries), path)?)
            }
        };
        // Schedulers remember their flows through any change of backends.
        let unmoved = old.filter(|old| {
            (plan.stateful.is_some() || old.inputs == inputs)
                && (&old.inputs.history, &old.inputs.paths) == (&inputs.history, &inputs.paths)
        });
        let moved = unmoved.map_or_else(super::now, |old| old.moved);
        let _held = writer.held;
        Ok(Self { steering, outside, inside, local, previous, former, moved, inputs, _held }.into())
    }
}
