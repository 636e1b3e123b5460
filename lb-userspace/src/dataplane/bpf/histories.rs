//! Remembers which backends each frontend's tables have had, and builds many frontends' next tables
//! on a thread of its own, ahead of their being written.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    thread,
};

use crate::{
    model::Frontend,
    plan::{FrontendPlan, History},
};

pub type Histories = BTreeMap<Frontend, Arc<History>>;

/// Fewer are not worth a thread, and no more wait to be written.
const AHEAD: usize = 64;

/// What a frontend's tables are made from.
pub struct TableInputs {
    pub history: Arc<History>,
    /// [`History::table`], if that has been built already.
    pub table: Option<Vec<u16>>,
}

/// The inputs for each of these plans, on the node named `this`.
pub fn table_inputs<'a>(
    known: &Histories,
    plans: impl Iterator<Item = &'a FrontendPlan>,
    this: &str,
) -> Box<dyn Iterator<Item = TableInputs>> {
    let next = |plan: &FrontendPlan| {
        let entries = plan.table_entries();
        match known.get(&plan.frontend) {
            Some(known) if known.is_at(plan.method, &entries) => (known.clone(), false),
            Some(known) => {
                let mut next = History::clone(known);
                next.advance(plan.method, entries);
                (next.into(), true)
            }
            None => (History::begin(plan.method, entries, this).into(), true),
        }
    };
    Box::new(prebuild(plans.map(next).collect()))
}

/// Each history comes with whether it has changed, and so is likely to need a table.
fn prebuild(mut histories: Vec<(Arc<History>, bool)>) -> impl Iterator<Item = TableInputs> {
    // The ports of a Service mostly have the same backends, and then share one table.
    for at in 1..histories.len() {
        let shares = |at: usize| {
            let entries = histories[at].0.backend_sets().next().unwrap_or_default();
            entries.iter().map(|entry| (entry.backend.ip(), entry.weight))
        };
        histories[at].1 &= shares(at).ne(shares(at - 1));
    }
    let changed = histories.iter().filter(|(_, has_changed)| *has_changed);
    let changed = Vec::from_iter(changed.map(|(history, _)| history.clone()));
    let (sender, tables) = mpsc::sync_channel(AHEAD);
    if changed.len() >= AHEAD {
        // Without the thread, the channel is closed and every table is left to its writer.
        let build = move || changed.iter().try_for_each(|history| sender.send(history.table()));
        let _ = thread::Builder::new().spawn(build);
    }
    histories.into_iter().map(move |(history, has_changed)| TableInputs {
        history,
        table: has_changed.then(|| tables.recv().ok()).flatten(),
    })
}

#[cfg(test)]
mod tests {
    use lb_common::wire::hash::Method;

    use super::*;
    use crate::plan::TableEntry;

    #[test]
    fn each_table_comes_with_its_own_history() {
        let history = |number: u8| {
            let entry = |last| TableEntry {
                backend: ([10, 0, number, last], 80).into(),
                node: "n2".into(),
                weight: 1,
            };
            (
                History::begin(Method::FIVE_TUPLE, vec![entry(1), entry(2)], "n1").into(),
                !number.is_multiple_of(3),
            )
        };
        for (count, built) in [(9, 0), (150, 100)] {
            let all = prebuild((0..count).map(history).collect());
            let tables = all.filter_map(|it| Some((it.table?, it.history.table())));
            assert_eq!(tables.filter(|(ahead, own)| ahead == own).count(), built);
        }
    }
}
