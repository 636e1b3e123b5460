//! Tells the programs which addresses have a backend, so that no other's fragments are held.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use aya::Ebpf;
use lb_common::net::Addr;

use crate::dataplane::bpf::{
    load,
    sys::{Bulk, Hash, Raw},
};

pub struct BackendHosts {
    map: Hash<Addr, u8>,
    additions: Bulk<Addr, u8>,
    /// How many backends each has.
    counts: BTreeMap<IpAddr, usize>,
}

impl BackendHosts {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        let (map, additions) =
            (load::map(ebpf, "BACKEND_HOSTS")?, load::bulk(ebpf, "BACKEND_HOSTS")?);
        Ok(Self { map, additions, counts: BTreeMap::new() })
    }

    /// Goes on with the map of `larger`, which has been filled from this one's.
    pub fn move_to(&mut self, larger: Self) {
        (self.map, self.additions) = (larger.map, larger.additions);
    }

    /// The map has room for as many as there can be backends.
    pub fn replace(
        &mut self,
        old: impl Iterator<Item = IpAddr>,
        new: impl Iterator<Item = IpAddr>,
    ) {
        let is_first = |address: &IpAddr| {
            let count = self.counts.entry(*address).or_default();
            *count += 1;
            *count == 1
        };
        let _ = self.additions.write(new.filter(is_first).map(|address| (address.into(), 1)));
        for address in old {
            match self.counts.get_mut(&address) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop((self.counts.remove(&address), self.map.remove(&Raw(address.into())))),
            }
        }
    }
}
