//! Replaces the Services' maps by larger ones, while they carry traffic.
//!
//! The kernel cannot resize a map, nor give a loaded program another. So the programs are loaded
//! again, on a thread of their own, with the larger maps and all others as they are. Until they are
//! verified, the agent goes on writing to the old maps. Then it copies those, index for index, and
//! puts the new programs on the hooks before it writes anything else.

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use aya::Ebpf;
use tracing::info;

use super::{Bpf, Sizes, load, sys, vips::Vips};
use crate::model::{Problem, cause};

/// Its places depend on its size, so it is filled anew.
const NOT_COPIED: &str = "LANES";

pub struct Growth {
    sizes: Sizes,
    /// The maps whose size changes.
    grown: Vec<&'static str>,
    loading: JoinHandle<Result<Vec<Ebpf>>>,
}

impl Growth {
    pub fn is_loaded(&self) -> bool {
        self.loading.is_finished()
    }
}

impl Bpf {
    /// Begins to load larger maps if the present ones are filling up. Returns whether that is under
    /// way.
    pub fn grow(&mut self) -> bool {
        let (old, sizes) = (self.frontends.sizes(), self.frontends.wanted_sizes());
        if self.growth.is_none() && self.growth_failure.is_none() && old != sizes {
            self.growth = self.load_larger(old, sizes).map_err(|it| self.fail_to_grow(it)).ok();
        }
        self.growth.is_some()
    }

    fn load_larger(&self, old: Sizes, sizes: Sizes) -> Result<Growth> {
        let both = old.of_each_map().into_iter().zip(sizes.of_each_map());
        let grown = Vec::from_iter(both.filter(|(old, new)| old != new).map(|((name, _), _)| name));
        let mut loader = load::Loader::new(&self.pins, sizes, self.parts)?;
        loader.share(&self.ebpf, &grown)?;
        let stages = self.migration.stages();
        let loading = thread::Builder::new().spawn(move || {
            sys::give_way();
            stages.iter().map(|stage| loader.load(stage)).collect()
        })?;
        Ok(Growth { sizes, grown, loading })
    }

    /// Waits for the larger maps, and writes to them from now on. The hooks keep the old ones until
    /// [`Self::attach`].
    pub(super) fn finish_growing(&mut self) {
        if let Some(Err(error)) = self.growth.take().map(|growth| self.move_to(growth)) {
            self.fail_to_grow(error);
        }
    }

    fn move_to(&mut self, Growth { sizes, grown, loading }: Growth) -> Result<()> {
        let loaded = loading.join().map_err(|_| anyhow!("the loader has panicked"))?;
        let mut loaded = loaded?.into_iter();
        let mut ebpf = loaded.next().context("no programs were loaded")?;
        for name in grown.into_iter().filter(|&name| name != NOT_COPIED) {
            sys::copy(&load::map_data(&self.ebpf, name)?, &load::map_data(&ebpf, name)?)
                .with_context(|| format!("cannot copy the map {name}"))?;
        }
        self.migration.catch_up(&ebpf)?;
        if self.parts.trace {
            load::forward_trace(&mut ebpf)?;
        }
        let vips = Vips::new(&ebpf)?;
        self.frontends.move_to(&ebpf, sizes)?;
        self.vips.move_to(vips);
        self.migration.reload(loaded);
        (self.ebpf, self.pinned) = (ebpf, false);
        self.hooks.renew();
        let Sizes { frontends, backends, lines } = sizes;
        info!(
            "the maps have grown to hold {frontends} frontends, {backends} backends and {} MiB of tables",
            lines >> 14
        );
        Ok(())
    }

    fn fail_to_grow(&mut self, error: anyhow::Error) {
        self.growth_failure = Some(Problem::MapGrowth { cause: cause(error) });
    }
}
