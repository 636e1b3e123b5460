//! Keeps what each test's cores have logged.

use std::{cell::RefCell, io};

thread_local!(static LOG: RefCell<Vec<u8>> = RefCell::default());

struct OfThisThread;

impl io::Write for OfThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The subscriber is global, since `tracing` decides once for all threads whether a line is wanted.
pub fn capture() {
    let _ = tracing_subscriber::fmt().with_writer(|| OfThisThread).with_ansi(false).try_init();
    LOG.take();
}

/// How often the log has this text.
pub fn count(text: &str) -> usize {
    LOG.with_borrow(|log| String::from_utf8_lossy(log).matches(text).count())
}
