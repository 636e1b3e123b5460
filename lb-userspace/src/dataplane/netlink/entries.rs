//! Brings the host's routes, addresses and neighbour entries in line with those that VIPs need.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use rtnetlink::Handle;

use super::{Entry, batch};
use crate::model::Problem;

#[derive(Default)]
pub struct Entries {
    by_vip: BTreeMap<IpAddr, Vec<Entry>>,
    /// With how many VIPs want each. Several may share a multicast group.
    wanted: BTreeMap<Entry, usize>,
    /// Those that are to be added if they are wanted, and removed if they are not.
    pending: BTreeSet<Entry>,
    failed: BTreeMap<Entry, Problem>,
    has_written: bool,
}

impl Entries {
    pub fn set(&mut self, vip: IpAddr, entries: Vec<Entry>) {
        // The new ones first, so that one which stays is never unwanted.
        for &entry in &entries {
            let users = self.wanted.entry(entry).or_default();
            *users += 1;
            self.pending.extend((*users == 1).then_some(entry));
        }
        for entry in self.by_vip.remove(&vip).into_iter().flatten() {
            match self.wanted.remove(&entry) {
                Some(users @ 2..) => _ = self.wanted.insert(entry, users - 1),
                _ => _ = self.pending.insert(entry),
            }
        }
        self.by_vip.extend((!entries.is_empty()).then_some((vip, entries)));
    }

    /// Takes what the kernel had a moment ago. That may be from before the last writes, so it makes
    /// no write needless unless there has been none.
    pub fn compare(&mut self, installed: &BTreeSet<Entry>) {
        if !self.has_written {
            self.pending.clear();
        }
        let missing = self.wanted.keys().filter(|entry| !installed.contains(entry));
        let stray = installed.iter().filter(|entry| !self.wanted.contains_key(entry));
        // One that has failed waits for its retry.
        self.pending.extend(missing.chain(stray).filter(|entry| !self.failed.contains_key(entry)));
    }

    pub fn retry(&mut self) {
        self.pending.extend(self.failed.keys());
    }

    /// Adds the pending entries of some kinds. Returns whether there were any.
    pub fn add(&mut self, netlink: &Handle, is_of_kind: fn(&Entry) -> bool) -> bool {
        self.write(netlink, true, is_of_kind)
    }

    pub fn remove(&mut self, netlink: &Handle, is_of_kind: fn(&Entry) -> bool) -> bool {
        self.write(netlink, false, is_of_kind)
    }

    fn write(&mut self, netlink: &Handle, adds: bool, is_of_kind: fn(&Entry) -> bool) -> bool {
        self.has_written = true;
        let is_due = |entry: &Entry| is_of_kind(entry) && self.wanted.contains_key(entry) == adds;
        let mut due = Vec::from_iter(self.pending.extract_if(.., is_due));
        if !adds {
            due.reverse();
        }
        for some in due.chunks(batch::AT_ONCE) {
            some.iter().for_each(|entry| drop(self.failed.remove(entry)));
            let refusals = batch::send(some.iter().map(|entry| entry.request(netlink, adds)));
            let refusals = match refusals {
                Ok(each) => Vec::from_iter(each.iter().map(|(index, it)| (*index, it.to_string()))),
                Err(error) => (0..some.len()).map(|index| (index, error.to_string())).collect(),
            };
            self.failed.extend(refusals.into_iter().filter_map(|(index, cause)| {
                let (actions, address) = some.get(index)?.describe();
                Some((
                    some[index],
                    Problem::Netlink { action: actions[usize::from(!adds)], address, cause },
                ))
            }));
        }
        !due.is_empty()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.failed.values().cloned()
    }

    /// The exported routes that are in the kernel, each as its VIP and its metric.
    pub fn exports(&self) -> impl Iterator<Item = (IpAddr, u32)> {
        let is_written = |entry: &&Entry| !self.failed.contains_key(entry);
        let stuck = self.failed.keys().filter(|entry| !self.wanted.contains_key(entry));
        let wanted = self.wanted.keys().rev().take_while(|entry| entry.as_export().is_some());
        wanted.filter(is_written).chain(stuck).filter_map(Entry::as_export)
    }
}

#[cfg(test)]
mod tests {
    use lb_common::net::IfIndex;

    use super::*;

    const VIPS: [IpAddr; 2] = [
        IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1)),
        IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2)),
    ];

    /// Stands in for a write.
    fn take_pending(entries: &mut Entries) -> Vec<Entry> {
        entries.has_written = true;
        std::mem::take(&mut entries.pending).into_iter().collect()
    }

    #[test]
    fn a_group_is_left_only_with_its_last_vip() {
        let (mut entries, group) = (Entries::default(), Entry::Group(VIPS[0], IfIndex(2)));
        let mut set = |vip, all: &[Entry]| {
            entries.set(vip, all.into());
            take_pending(&mut entries).len()
        };
        let [a, b] = VIPS;
        assert_eq!(
            [set(a, &[group]), set(b, &[group]), set(b, &[group]), set(a, &[]), set(b, &[])],
            [1, 0, 0, 0, 1]
        );
    }

    #[test]
    fn a_restart_writes_only_differences_and_an_old_reading_loses_no_write() {
        let (mut entries, [kept, stray]) = (Entries::default(), VIPS.map(Entry::Address));
        entries.set(VIPS[0], vec![kept]);
        entries.compare(&[kept, stray].into());
        assert_eq!(take_pending(&mut entries), [stray]);

        entries.set(VIPS[0], Vec::new());
        entries.compare(&BTreeSet::new());
        assert_eq!(take_pending(&mut entries), [kept]);
    }
}
