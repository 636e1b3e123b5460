//! A short run of `cargo xtask chaos`.

use std::time::Duration;

use lab::{
    Attach,
    chaos::{Run, Schedule},
    scenario, wait_until,
};

#[scenario(full)]
fn no_connection_breaks_under_every_kind_of_fault_at_once(attach: Attach) {
    let schedule = Schedule::of(Schedule::ROUND, 1, Duration::from_millis(700));
    let mut run = Run::start(attach.into(), &schedule);
    let report = run.finish();
    assert!(report.is_clean(), "{report}");

    // The control: a loss that nothing can make good is seen.
    run.lab().nodes.iter().for_each(|node| node.lose_flows());
    wait_until("most streams to break", || run.load().broken().len() > 500);
    let report = run.review();
    assert!(!report.is_clean() && report.broken.len() > 500, "{report}");
}
