//! Builds a frontend's tables, and writes them to free lines of the kernel's array.

use std::{net::SocketAddr, rc::Rc, sync::Arc};

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Pod;
use lb_common::{
    config::{self, PathId, Pick, Place, Pool},
    hash::Method,
    net::Family,
    table::{Draft, Line, Table},
    time::Moment,
};

use super::{
    Limits, load,
    nodes::Nodes,
    slots::{Allotment, Occupancy, Slots},
    sys::Bulk,
};
use crate::plan::{
    Backend, FrontendPlan, History, Homes, Outline,
    table::{self, Share},
};

/// Their use is reported in pages of 8 KiB.
const PAGE_LINES: u32 = 8192 / size_of::<Line>() as u32;

pub struct Pages {
    lines: Bulk<u32, Line>,
    pub slots: Slots,
}

pub struct Tables {
    inputs: Inputs,
    pub entry: Table,
    pub local: Table,
    pub previous: Table,
    pub former: (Method, Table),
    pub outside: Pool,
    pub inside: Pool,
    /// When flows last may have moved to another node.
    pub moved: Moment,
    _lines: Box<[Allotment]>,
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
    pick: Pick,
    local: Box<[Share]>,
    outside: Rc<[Share]>,
    inside: Rc<[Share]>,
}

impl Pages {
    pub fn new(ebpf: &Ebpf, limits: &Limits) -> Result<Self> {
        let what = format!("than {} MiB of tables", limits.table_memory());
        let slots = Slots::new(0..limits.lines(), what, "raise --table-memory");
        Ok(Self { lines: load::bulk(ebpf, "BUCKETS")?, slots })
    }

    pub fn occupancy(&self) -> Occupancy {
        let Occupancy { used, limit } = self.slots.occupancy();
        Occupancy { used: used.div_ceil(PAGE_LINES), limit: limit / PAGE_LINES }
    }

    /// The `old` tables if they still hold, or else new ones.
    pub fn tables(
        &mut self,
        plan: &FrontendPlan,
        Outline { history, table }: Outline,
        nodes: &Nodes,
        entries: Entries<impl Fn(SocketAddr) -> config::Backend>,
        old: Option<&Rc<Tables>>,
    ) -> Result<Rc<Tables>> {
        let path = |node: &str| nodes.live_path_to(node, Family::of(plan.frontend.address));
        let shares = |wanted: &dyn Fn(&Backend) -> bool| {
            let backends = plan.targets().iter().filter(|backend| wanted(backend));
            Vec::from_iter(backends.map(|backend| (backend.address, backend.weight)))
        };
        let outside = Rc::<[Share]>::from(shares(&|backend| backend.open_outside));
        let inside = shares(&|backend| backend.open_inside);
        let inputs = Inputs {
            history: history.clone(),
            paths: history.nodes().map(path).collect(),
            pick: plan.memory.as_ref().map_or(Pick::NONE, |memory| memory.pick),
            local: shares(&|backend| {
                backend.open_outside && plan.prefers_local && backend.place == Place::HERE
            })
            .into(),
            inside: if *inside == *outside { outside.clone() } else { inside.into() },
            outside,
        };
        if let Some(old) = old.filter(|old| old.inputs == inputs && !entries.have_changed) {
            return Ok(old.clone());
        }

        let mut writer = Writer { pages: self, allotments: Vec::new(), entry_of: entries.of };
        let present = table.unwrap_or_else(|| history.table());
        let (entry, outside) = match &plan.memory {
            Some(memory) => (
                writer.backends(memory.choosers.iter().map(|home| home.backend), &present)?,
                writer.pool(&inputs.outside, inputs.pick)?,
            ),
            None => {
                let hashed = writer.backends(addresses(&inputs.outside), &present)?;
                (hashed, Pool { hashed, ..Pool::default() })
            }
        };
        let inside = if inputs.inside == inputs.outside {
            outside
        } else {
            writer.pool(&inputs.inside, inputs.pick)?
        };
        let previous = history.previous_homes(&present, |node| path(node) != PathId::NONE);
        let (former_method, former) = history.former_homes();
        // Choosers remember their flows through any change of backends.
        let unmoved = old.filter(|old| {
            (plan.memory.is_some() || old.inputs == inputs)
                && (&old.inputs.history, &old.inputs.paths) == (&inputs.history, &inputs.paths)
        });
        Ok(Rc::new(Tables {
            entry,
            outside,
            inside,
            local: writer.hashed(&inputs.local)?,
            previous: writer.homes(&previous, path)?,
            former: (former_method, writer.homes(&former, path)?),
            moved: unmoved.map_or_else(super::now, |old| old.moved),
            inputs,
            _lines: writer.allotments.into(),
        }))
    }
}

struct Writer<'a, F> {
    pages: &'a mut Pages,
    allotments: Vec<Allotment>,
    entry_of: F,
}

impl<F: Fn(SocketAddr) -> config::Backend> Writer<'_, F> {
    fn pool(&mut self, shares: &[Share], pick: Pick) -> Result<Pool> {
        let listed = match pick {
            Pick::TURN => table::round(shares.iter().map(|&(_, weight)| weight)),
            Pick::LEAST => table::round(shares.iter().map(|_| 1)),
            _ => Vec::new(),
        };
        Ok(Pool {
            hashed: self.hashed(shares)?,
            listed: self.backends(addresses(shares), &listed)?,
        })
    }

    fn hashed(&mut self, shares: &[Share]) -> Result<Table> {
        self.backends(addresses(shares), &table::build(shares))
    }

    fn backends(
        &mut self,
        backends: impl Iterator<Item = SocketAddr>,
        buckets: &[u16],
    ) -> Result<Table> {
        let legend = Vec::from_iter(backends.map(&self.entry_of));
        self.write(Draft { legend: &legend, buckets })
    }

    fn homes(&mut self, homes: &Homes, path: impl Fn(&str) -> PathId) -> Result<Table> {
        let legend = Vec::from_iter(homes.legend().map(|node| node.map_or(PathId::NONE, &path)));
        self.write(Draft { legend: &legend, buckets: &homes.buckets })
    }

    fn write(&mut self, draft: Draft<impl Pod>) -> Result<Table> {
        if draft.buckets.is_empty() {
            return Ok(Table::default());
        }
        let mut lines = vec![Line::default(); draft.lines()];
        let first = self.allotments.push_mut(self.pages.slots.take(lines.len() as u32)?).start();
        let table = draft.write(&mut lines, first);
        self.pages.lines.write((first..).zip(lines))?;
        Ok(table)
    }
}

fn addresses(shares: &[Share]) -> impl Iterator<Item = SocketAddr> {
    shares.iter().map(|&(address, _)| address)
}
