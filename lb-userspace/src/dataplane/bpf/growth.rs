//! Replaces the Services' maps by larger ones, while they carry traffic.
//!
//! The kernel cannot resize a map, nor give a loaded program another. So the programs are loaded
//! again, on a thread of their own, with the larger maps and all others as they are. Until they are
//! verified, the agent goes on writing to the old maps. Then it copies those, index for index, and
//! puts the new programs on the hooks before it writes anything else.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow};
use aya::Ebpf;

use super::{
    Pins, Sizes,
    load::{self, Loader, Parts},
    migrate::Stage,
    sys,
};

/// Its places depend on its size, so it is filled anew.
const NOT_COPIED: &str = "LANES";

pub struct Growth {
    pub sizes: Sizes,
    /// The maps whose size changes.
    grown: Vec<&'static str>,
    loading: JoinHandle<Result<Vec<Ebpf>>>,
}

impl Growth {
    /// `ebpf` runs on the first of the `stages`, and has maps of the `old` sizes.
    pub fn begin(
        ebpf: &Ebpf,
        stages: Vec<Arc<Stage>>,
        pins: &Pins,
        [old, sizes]: [Sizes; 2],
        parts: Parts,
    ) -> Result<Self> {
        let both = old.of_each_map().into_iter().zip(sizes.of_each_map());
        let grown = Vec::from_iter(both.filter(|(old, new)| old != new).map(|((name, _), _)| name));
        let mut loader = Loader::new(pins, sizes, parts)?;
        loader.share(ebpf, &grown)?;
        let loading = thread::Builder::new().spawn(move || {
            sys::give_way();
            stages.iter().map(|stage| loader.load(stage)).collect()
        })?;
        Ok(Self { sizes, grown, loading })
    }

    pub fn is_loaded(&self) -> bool {
        self.loading.is_finished()
    }

    /// Waits for the programs of each stage, and fills their maps from those of `old`.
    pub fn finish(self, old: &Ebpf) -> Result<Vec<Ebpf>> {
        let loaded = self.loading.join().map_err(|_| anyhow!("the loader has panicked"))??;
        let new = loaded.first().context("no programs were loaded")?;
        for name in self.grown.into_iter().filter(|&name| name != NOT_COPIED) {
            sys::copy(&load::map_data(old, name)?, &load::map_data(new, name)?)
                .with_context(|| format!("cannot copy the map {name}"))?;
        }
        Ok(loaded)
    }
}
