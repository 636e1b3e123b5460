//! Writes what each VIP is to this node, and the sieve that tells other addresses from them.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use lb_common::{
    maps::{Vip, vip_bitmap},
    net::Addr,
};

use super::{
    load,
    sys::{Hash, Raw},
};

pub struct Vips {
    map: Hash<Addr, Vip>,
    /// What was last written for each, or `None` if that is in doubt.
    written: BTreeMap<IpAddr, Option<Vip>>,
    /// With what was last written.
    sieve: (Array<MapData, u64>, Vec<u64>),
}

impl Vips {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        let sieve = (load::map(ebpf, "SIEVE")?, vec![0; vip_bitmap::WORDS as usize]);
        Ok(Self { map: load::map(ebpf, "VIPS")?, written: BTreeMap::new(), sieve })
    }

    /// Goes on with the map of `larger`, which has been filled from this one's.
    pub(super) fn move_to(&mut self, larger: Self) {
        self.map = larger.map;
    }

    /// Has [`Self::set`] write them all again.
    pub(super) fn doubt(&mut self) {
        self.written.values_mut().for_each(|written| *written = None);
    }

    pub fn set(&mut self, vips: &BTreeMap<IpAddr, Vip>) -> Result<()> {
        self.sift(vips.keys())?;
        for (gone, _) in self.written.extract_if(.., |vip, _| !vips.contains_key(vip)) {
            self.map.remove(&Raw(gone.into()))?;
        }
        for (&vip, &entry) in vips {
            if self.written.get(&vip) != Some(&Some(entry)) {
                self.map.insert(Raw(vip.into()), Raw(entry), 0)?;
                self.written.insert(vip, Some(entry));
            }
        }
        Ok(())
    }

    fn sift<'a>(&mut self, vips: impl Iterator<Item = &'a IpAddr>) -> Result<()> {
        let (map, written) = &mut self.sieve;
        let mut words = vec![0; written.len()];
        for (word, bit) in vips.map(|&vip| vip_bitmap::locate(&vip.into())) {
            words[word as usize] |= bit;
        }
        for ((index, written), word) in (0..).zip(written).zip(words) {
            if *written != word {
                map.set(index, word, 0)?;
                *written = word;
            }
        }
        Ok(())
    }
}
