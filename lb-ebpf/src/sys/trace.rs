//! One debug line for each packet that is ours.
//!
//! The log level is a constant by the time the program is verified, so with tracing off the kernel
//! removes all this from the program.

use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use lb_common::pinned::{
    counters::{Reason, SLOTS},
    flow::Tuple,
};

/// The verifier wants a string's length known, so all have the same one.
type Label = [u8; 16];

const fn label(text: &str) -> Label {
    let mut label = [b' '; size_of::<Label>()];
    label.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    label
}

#[expect(clippy::indexing_slicing, reason = "evaluated while compiling")]
static LABELS: [Label; SLOTS as usize] = {
    let mut labels = [label(""); SLOTS as usize];
    let mut index = 0;
    while index < Reason::ALL.len() {
        labels[index] = label(Reason::ALL[index].label());
        index += 1;
    }
    labels[Done::Translated as usize] = label("translated");
    labels[Done::Tunnelled as usize] = label("tunnelled");
    labels[Done::Answered as usize] = label("answered");
    labels
};

/// What was done with a packet that was not dropped. The numbers follow those of [`Reason`].
#[derive(Clone, Copy)]
pub enum Done {
    Translated = SLOTS as isize - 3,
    Tunnelled,
    Answered,
}

#[inline(always)]
pub fn is_on() -> bool {
    level_enabled(Level::Debug)
}

#[inline(always)]
pub fn done(tuple: &Tuple, done: Done) {
    if is_on() {
        penstock_trace(tuple, done as u32);
    }
}

#[inline(always)]
pub fn dropped(tuple: &Tuple, reason: Reason) {
    if is_on() {
        penstock_trace(tuple, reason as u32);
    }
}

/// The function is global, so that the verifier checks it once rather than at every call.
#[unsafe(no_mangle)]
#[inline(never)]
fn penstock_trace(tuple: *const Tuple, label: u32) -> i32 {
    // SAFETY: it comes from a reference. The verifier does not know that, and wants the test.
    let Some(tuple) = (unsafe { tuple.as_ref() }) else { return 0 };
    let Some(label) = LABELS.get(label as usize % LABELS.len()) else { return 0 };
    // SAFETY: a label is a `str` padded with blanks.
    let outcome = unsafe { core::str::from_utf8_unchecked(label) };
    debug!(
        (),
        target: "packet",
        "protocol {} [{:i}]:{} > [{:i}]:{} {}",
        tuple.protocol.0,
        tuple.src.v6(),
        tuple.src_port.number(),
        tuple.dst.v6(),
        tuple.dst_port.number(),
        outcome,
    );
    0
}
