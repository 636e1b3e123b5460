//! Lets contestants take turns although each needs a lab, and so a thread, of its own.

use std::{
    panic,
    sync::mpsc::{Receiver, Sender, channel},
    thread,
};

/// Only the contestant that holds it runs.
pub struct Baton {
    handed_on: Sender<()>,
    returned: Receiver<()>,
}

impl Baton {
    /// Returns when all the others have had a turn.
    pub fn pass(&self) {
        self.handed_on.send(()).unwrap();
        self.returned.recv().unwrap();
    }
}

pub fn run<C: Sync, T: Send>(cases: &[C], contend: fn(&C, &Baton) -> T) -> Vec<T> {
    thread::scope(|scope| {
        let start = |case| {
            let ((hand, returned), (handed_on, back)) = (channel(), channel());
            let contestant = scope.spawn(move || {
                returned.recv().unwrap();
                contend(case, &Baton { handed_on, returned })
            });
            (contestant, (hand, back))
        };
        let (contestants, mut running): (Vec<_>, Vec<_>) = cases.iter().map(start).unzip();
        while !running.is_empty() {
            running.retain(|(hand, back)| hand.send(()).is_ok() && back.recv().is_ok());
        }
        let results = contestants.into_iter().map(|it| it.join());
        results.map(|it| it.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    })
}
