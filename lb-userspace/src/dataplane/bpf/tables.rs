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
    pages::{Pages, Parts, Recipe},
};
use crate::plan::{
    Backend, FrontendPlan, History, NodeTable, TableEntry,
    maglev::{self, Weighted},
};

pub struct Tables {
    inputs: Inputs,
    pub entry: Table,
    pub local: Table,
    pub previous: Table,
    pub former: (Method, Table),
    pub outside: BackendSet,
    pub inside: BackendSet,
    /// When flows last may have moved to another node.
    pub moved: Timestamp,
    _parts: Parts,
}

/// The backends, as legends hold them.
pub struct Entries<F> {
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
        pages: &mut Pages,
        plan: &FrontendPlan,
        TableInputs { history, table }: TableInputs,
        nodes: &Nodes,
        entries: Entries<impl Fn(SocketAddr) -> maps::Backend>,
        old: Option<&Rc<Self>>,
    ) -> Result<Rc<Self>> {
        let family = Family::of(plan.frontend.address);
        let path = |node: &str| nodes.live_path_to(node, family);
        let is_dead = |node: &str| nodes.is_dead(node, family);
        let shares = |wanted: &dyn Fn(&Backend) -> bool| {
            let backends = plan.targets().iter().filter(|backend| wanted(backend));
            Vec::from_iter(backends.map(|backend| (backend.address, backend.weight)))
        };
        let outside = Rc::<[Weighted]>::from(shares(&|backend| backend.open_outside));
        let inside = shares(&|backend| backend.open_inside);
        let inputs = Inputs {
            history: history.clone(),
            paths: history.nodes().map(path).collect(),
            algorithm: plan
                .stateful
                .as_ref()
                .map_or(Algorithm::NONE, |stateful| stateful.algorithm),
            local: shares(&|backend| {
                backend.open_outside && plan.prefers_local && backend.locality == Locality::HERE
            })
            .into(),
            inside: if *inside == *outside { outside.clone() } else { inside.into() },
            outside,
        };
        if let Some(old) = old.filter(|old| old.inputs == inputs && !entries.have_changed) {
            return Ok(old.clone());
        }

        let mut writer = Writer { pages, parts: Parts::new(), entry_of: entries.of };
        let present = LazyCell::new(|| table.unwrap_or_else(|| history.table()));
        let (entry, outside) = match &plan.stateful {
            Some(stateful) => {
                let schedulers =
                    Vec::from_iter(stateful.schedulers.iter().map(|it| (it.backend, it.weight)));
                (
                    writer.built(&schedulers, || present.clone())?,
                    writer.pool(&inputs.outside, inputs.algorithm)?,
                )
            }
            None => {
                let hashed = writer.built(&inputs.outside, || present.clone())?;
                (hashed, BackendSet { hashed, ..BackendSet::default() })
            }
        };
        let inside = if inputs.inside == inputs.outside {
            outside
        } else {
            writer.pool(&inputs.inside, inputs.algorithm)?
        };
        let local = writer.hashed(&inputs.local)?;

        let Writer { pages, mut parts, .. } = writer;
        let keys = |rotation: &[TableEntry]| {
            let key =
                |it: &TableEntry| (it.backend.ip(), it.weight, path(&it.node).0, is_dead(&it.node));
            Box::from_iter(rotation.iter().map(key))
        };
        let previous = match history.rotations().nth(1) {
            None => Table::default(),
            Some(_) => {
                let recipe = Recipe::PreviousNodes(history.rotations().map(keys).collect());
                let build =
                    || history.previous_nodes(&present, |node| path(node) != PathId::NONE, is_dead);
                pages.node_table(recipe, build, path, &mut parts)?
            }
        };
        let former = match history.former() {
            None => Default::default(),
            Some((method, rotation)) => {
                let recipe = Recipe::FormerNodes(keys(rotation));
                (method, pages.node_table(recipe, || NodeTable::of(rotation), path, &mut parts)?)
            }
        };
        // Schedulers remember their flows through any change of backends.
        let unmoved = old.filter(|old| {
            (plan.stateful.is_some() || old.inputs == inputs)
                && (&old.inputs.history, &old.inputs.paths) == (&inputs.history, &inputs.paths)
        });
        let moved = unmoved.map_or_else(super::now, |old| old.moved);
        Ok(Rc::new(Self {
            entry,
            outside,
            inside,
            local,
            previous,
            former,
            moved,
            inputs,
            _parts: parts,
        }))
    }
}

struct Writer<'a, F> {
    pages: &'a mut Pages,
    parts: Parts,
    entry_of: F,
}

impl<F: Fn(SocketAddr) -> maps::Backend> Writer<'_, F> {
    fn pool(&mut self, shares: &[Weighted], algorithm: Algorithm) -> Result<BackendSet> {
        let weight =
            |&(_, weight): &Weighted| if algorithm == Algorithm::ROUND_ROBIN { weight } else { 1 };
        let listed = if matches!(algorithm, Algorithm::ROUND_ROBIN | Algorithm::LEAST) {
            let recipe = Recipe::Round(shares.iter().map(weight).collect());
            self.table(shares, recipe, || maglev::round(shares.iter().map(weight)))?
        } else {
            Table::default()
        };
        Ok(BackendSet { hashed: self.hashed(shares)?, listed })
    }

    fn hashed(&mut self, shares: &[Weighted]) -> Result<Table> {
        self.built(shares, || maglev::build(shares))
    }

    /// `build` gives what [`maglev::build`] does.
    fn built(&mut self, shares: &[Weighted], build: impl FnOnce() -> Vec<u16>) -> Result<Table> {
        let recipe = shares.iter().map(|&(address, weight)| (address.ip(), weight));
        self.table(shares, Recipe::Hashed(recipe.collect()), build)
    }

    fn table(
        &mut self,
        shares: &[Weighted],
        recipe: Recipe,
        build: impl FnOnce() -> Vec<u16>,
    ) -> Result<Table> {
        let slots = Vec::from_iter(shares.iter().map(|&(address, _)| (self.entry_of)(address)));
        self.pages.backends(&slots, recipe, build, &mut self.parts)
    }
}
