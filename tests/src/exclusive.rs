//! Lets one lab have the machine to itself: among the threads of a plain `cargo test` by a lock, and
//! among the processes of `cargo xtask test` by asking for that.

use std::{
    env, process,
    sync::{Condvar, Mutex},
};

use xtask::exit;

/// If `cargo xtask test` runs this test beside others, ends it with a request to run it in another way.
pub fn leave_the_pool(request: u8) {
    if env::var(exit::IN_POOL).is_ok_and(|value| value == "true") {
        process::exit(request.into());
    }
}

/// How many labs are running; `None` while one runs alone.
static RUNNING: Mutex<Option<usize>> = Mutex::new(Some(0));
static CHANGED: Condvar = Condvar::new();

pub struct Turn;

impl Turn {
    /// One that waits to be alone holds nobody up, so a test may have two labs at once.
    pub fn take(alone: bool) -> Self {
        if alone {
            leave_the_pool(exit::RUN_ALONE);
        }
        let must_wait = |running: &mut Option<usize>| running.is_none_or(|labs| alone && labs > 0);
        let mut running = CHANGED.wait_while(RUNNING.lock().unwrap(), must_wait).unwrap();
        *running = running.filter(|_| !alone).map(|labs| labs + 1);
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut running = RUNNING.lock().unwrap();
        *running = Some(running.map_or(0, |labs| labs - 1));
        CHANGED.notify_all();
    }
}
