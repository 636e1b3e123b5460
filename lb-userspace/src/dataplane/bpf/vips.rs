//! Writes what each VIP is to this node, and the bitmap that tells other addresses from them.

use std::{
    collections::BTreeMap,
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
    sys::{Array, Hash, Raw},
};

pub struct Vips {
    map: Hash<Addr, Vip>,
    /// What was last written for each, or `None` if that is in doubt. They are in the order of their
    /// words in the bitmap.
    written: BTreeMap<(u32, IpAddr), Option<Vip>>,
    bitmap: Array<u64>,
}

impl Vips {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        let bitmap = load::map(ebpf, "SIEVE")?;
        Ok(Self { map: load::map(ebpf, "VIPS")?, written: BTreeMap::new(), bitmap })
    }

    /// Goes on with the map of `larger`, which has been filled from this one's.
    pub(super) fn move_to(&mut self, larger: Self) {
        self.map = larger.map;
    }

    /// Has [`Self::set`] write them all again.
    pub(super) fn invalidate(&mut self) {
        self.written.values_mut().for_each(|written| *written = None);
    }

    /// With no `entry`, it is no VIP any more.
    pub fn set(&mut self, vip: IpAddr, entry: Option<Vip>) -> Result<()> {
        let (word, bit) = vip_bitmap::locate(&vip.into());
        let written = self.written.get(&(word, vip)).copied();
        if written.is_some() != entry.is_some() {
            let first = |word| (word, IpAddr::from(Ipv4Addr::UNSPECIFIED));
            let others = self.written.range(first(word)..first(word + 1)).map(|(key, _)| key.1);
            let bits = others.filter(|&it| it != vip).map(|it| vip_bitmap::locate(&it.into()).1);
            self.bitmap.set(word, Raw(bits.fold(entry.map_or(0, |_| bit), |a, b| a | b)), 0)?;
        }
        match entry {
            _ if written == entry.map(Some) => {}
            Some(entry) => {
                self.map.insert(Raw(vip.into()), Raw(entry), 0)?;
                self.written.insert((word, vip), Some(entry));
            }
            None => {
                self.written.remove(&(word, vip));
                self.map.remove(&Raw(vip.into()))?;
            }
        }
        Ok(())
    }
}
