//! Gives each frontend its entry in the cache, if it can use one and its place is free.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::Ebpf;
use lb_common::{
    maps::{
        self,
        frontend_cache::{self, CachedFrontend},
    },
    net::Port,
};

use super::{
    load,
    sys::{Array, Raw},
};
use crate::model::Frontend;

pub struct FrontendCache {
    map: Array<CachedFrontend>,
    /// By place.
    holders: BTreeMap<u32, Frontend>,
}

impl FrontendCache {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self { map: load::map(ebpf, "LANES")?, holders: BTreeMap::new() })
    }

    /// With no `entry`, the frontend is gone.
    pub fn set(&mut self, frontend: Frontend, entry: Option<&maps::Frontend>) -> Result<()> {
        let (vip, port, protocol) =
            (frontend.address.into(), Port::new(frontend.port), frontend.protocol.into());
        let index = frontend_cache::index(&vip, port, protocol, self.map.len());
        if self.holders.get(&index).is_none_or(|&holder| holder == frontend) {
            let cached = entry.and_then(|entry| CachedFrontend::of(vip, port, protocol, entry));
            self.map.set(index, Raw(cached.unwrap_or_default()), 0)?;
            match cached {
                Some(_) => self.holders.insert(index, frontend),
                None => self.holders.remove(&index),
            };
        }
        Ok(())
    }
}
