//! Flow tables for a node that has none to inherit, made while the objects are still being read.
//!
//! Their sizes do not depend on the Services, and the kernel takes an eighth of a large cluster's
//! cold start to clear them. Nothing outside the agent sees them before they are pinned.

use std::{sync::Arc, thread};

use lb_common::pinned::layout::Kind;

use super::generation::{Generation, Shape};
use crate::dataplane::bpf::Limits;

pub struct PreallocatedMaps(thread::JoinHandle<Vec<Arc<Generation>>>);

impl PreallocatedMaps {
    /// A map that the kernel refuses is left out. It is asked for again, and reported then.
    pub fn begin(limits: Limits) -> Self {
        let create = move |kind| Generation::create(kind, Shape::wanted(kind, &limits)).ok();
        Self(thread::spawn(move || Kind::ALL.into_iter().filter_map(create).collect()))
    }

    pub(super) fn finish(self) -> Vec<Arc<Generation>> {
        self.0.join().unwrap_or_default()
    }
}
