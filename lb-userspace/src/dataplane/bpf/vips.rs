//! Writes what each VIP is to this node, and the bitmap that tells other addresses from them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use anyhow::Result;
use aya::Ebpf;
use lb_common::{
    maps::{Vip, vip_bitmap},
    net::Addr,
};

use super::{
    load,
    sys::{Bulk, Hash, Raw},
};

pub struct Vips {
    map: Hash<Addr, Vip>,
    bulk: Bulk<Addr, Vip>,
    /// What was last written for each, or `None` if that is in doubt. They are in the order of their
    /// words in the bitmap.
    written: BTreeMap<(u32, IpAddr), Option<Vip>>,
    bitmap: Bulk<u32, u64>,
}

impl Vips {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        let (map, bulk) = (load::map(ebpf, "VIPS")?, load::bulk(ebpf, "VIPS")?);
        Ok(Self { map, bulk, written: BTreeMap::new(), bitmap: load::bulk(ebpf, "SIEVE")? })
    }

    /// Goes on with the map of `larger`, which has been filled from this one's.
    pub(super) fn move_to(&mut self, larger: Self) {
        (self.map, self.bulk) = (larger.map, larger.bulk);
    }

    /// Has [`Self::set`] write them all again.
    pub(super) fn invalidate(&mut self) {
        self.written.values_mut().for_each(|written| *written = None);
    }

    /// An address with no entry is no VIP any more.
    pub fn set(&mut self, vips: Vec<(IpAddr, Option<Vip>)>) -> Result<()> {
        let (mut words, mut changed) = (BTreeSet::new(), Vec::new());
        for (vip, entry) in vips {
            let (word, _) = vip_bitmap::locate(&vip.into());
            if self.written.get(&(word, vip)).copied() == entry.map(Some) {
                continue;
            }
            words.insert(word);
            if let Some(entry) = entry {
                self.written.insert((word, vip), None);
                changed.push(((word, vip), entry));
            } else {
                self.written.remove(&(word, vip));
                // Removal fails only for what is not there.
                let _ = self.map.remove(&Raw(vip.into()));
            }
        }
        self.bitmap.write(words.into_iter().map(|word| (word, self.bits(word))))?;
        self.bulk.write(changed.iter().map(|&((_, vip), entry)| (vip.into(), entry)))?;
        self.written.extend(changed.into_iter().map(|(key, entry)| (key, Some(entry))));
        Ok(())
    }

    fn bits(&self, word: u32) -> u64 {
        let first = |word| (word, IpAddr::from(Ipv4Addr::UNSPECIFIED));
        let vips = self.written.range(first(word)..first(word + 1));
        vips.fold(0, |bits, (&(_, vip), _)| bits | vip_bitmap::locate(&vip.into()).1)
    }
}
