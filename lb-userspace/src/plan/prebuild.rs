//! Builds many frontends' tables on a thread of its own, ahead of their being written.

use std::{
    sync::{Arc, mpsc},
    thread,
};

use super::History;

/// Fewer are not worth a thread, and no more wait to be written.
const AHEAD: usize = 64;

/// What a frontend's tables are made from.
pub struct TableInputs {
    pub history: Arc<History>,
    /// [`History::table`], if that has been built already.
    pub table: Option<Vec<u16>>,
}

/// Each history comes with whether it has changed, and so is likely to need a table.
pub fn outlines(mut histories: Vec<(Arc<History>, bool)>) -> impl Iterator<Item = TableInputs> {
    // The ports of a Service mostly have the same backends, and then share one table.
    for at in 1..histories.len() {
        let shares = |at: usize| {
            let homes = histories[at].0.rotations().next().unwrap_or_default();
            homes.iter().map(|home| (home.backend.ip(), home.weight))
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
    } else {
        drop(sender);
    }
    histories.into_iter().map(move |(history, has_changed)| TableInputs {
        history,
        table: has_changed.then(|| tables.recv().ok()).flatten(),
    })
}

#[cfg(test)]
mod tests {
    use lb_common::wire::hash::Method;

    use super::{super::Home, *};

    #[test]
    fn each_table_comes_with_its_own_history() {
        let history = |number: u8| {
            let home = |last| Home {
                backend: ([10, 0, number, last], 80).into(),
                node: "n2".into(),
                weight: 1,
            };
            (
                History::begin(Method::FIVE_TUPLE, vec![home(1), home(2)], "n1").into(),
                !number.is_multiple_of(3),
            )
        };
        for (count, built) in [(9, 0), (150, 100)] {
            let all = outlines((0..count).map(history).collect());
            let tables = all.filter_map(|it| Some((it.table?, it.history.table())));
            assert_eq!(tables.filter(|(ahead, own)| ahead == own).count(), built);
        }
    }
}
