//! Brings the host's routes, addresses and neighbour entries in line with those that VIPs need.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use itertools::Itertools;
use rtnetlink::Handle;

use super::{NetlinkEntry, batch};
use crate::model::Problem;

#[derive(Default)]
pub struct Entries {
    by_vip: BTreeMap<IpAddr, Vec<NetlinkEntry>>,
    /// With how many VIPs want each. Several may share a multicast group.
    wanted: BTreeMap<NetlinkEntry, usize>,
    /// Each with whether it is wanted, and so is to be added and not removed.
    pending: BTreeMap<NetlinkEntry, bool>,
    failed: BTreeMap<NetlinkEntry, Problem>,
    /// Those that the last reading has shown with our mark.
    addresses: BTreeSet<NetlinkEntry>,
    has_written: bool,
}

impl Entries {
    pub fn set(&mut self, vip: IpAddr, entries: Vec<NetlinkEntry>) {
        // The new ones first, so that one which stays is never unwanted.
        for &entry in &entries {
            let users = self.wanted.entry(entry).or_default();
            *users += 1;
            self.pending.extend((*users == 1).then_some((entry, true)));
        }
        for entry in self.by_vip.remove(&vip).into_iter().flatten() {
            match self.wanted.remove(&entry) {
                Some(users @ 2..) => _ = self.wanted.insert(entry, users - 1),
                _ => _ = self.pending.insert(entry, false),
            }
        }
        self.by_vip.extend((!entries.is_empty()).then_some((vip, entries)));
    }

    /// Takes what the kernel had a moment ago. That may be from before the last writes, so it makes
    /// no write needless unless there has been none.
    pub fn compare(&mut self, installed: &BTreeSet<NetlinkEntry>) {
        if !self.has_written {
            self.pending.clear();
        }
        self.addresses =
            installed.iter().filter(|it| matches!(it, NetlinkEntry::Address(_))).copied().collect();
        let all = self.wanted.keys().merge_join_by(installed, Ord::cmp);
        let differences = all.filter(|it| !it.is_both()).map(|it| (it.is_left(), it.into_left()));
        // One that has failed waits for its retry.
        let due = differences.filter(|(_, entry)| !self.failed.contains_key(entry));
        self.pending.append(&mut due.map(|(is_wanted, &entry)| (entry, is_wanted)).collect());
    }

    pub fn retry(&mut self) {
        self.pending.extend(self.failed.keys().map(|&it| (it, self.wanted.contains_key(&it))));
    }

    /// Adds the pending entries of some kinds.
    pub fn add(&mut self, netlink: &Handle, is_of_kind: impl Fn(&NetlinkEntry) -> bool) {
        self.write(netlink, true, is_of_kind);
    }

    pub fn remove(&mut self, netlink: &Handle, is_of_kind: impl Fn(&NetlinkEntry) -> bool) {
        self.write(netlink, false, is_of_kind);
    }

    fn take_due(
        &mut self,
        adds: bool,
        is_of_kind: impl Fn(&NetlinkEntry) -> bool,
    ) -> Vec<NetlinkEntry> {
        self.has_written = true;
        let is_due =
            |entry: &NetlinkEntry, is_wanted: &mut bool| *is_wanted == adds && is_of_kind(entry);
        let mut due = Vec::from_iter(self.pending.extract_if(.., is_due).map(|(entry, _)| entry));
        due.iter().for_each(|entry| drop(self.failed.remove(entry)));
        // The kernel would remove someone else's just as well. One of ours shows in the next reading.
        due.retain(|it| {
            adds || !matches!(it, NetlinkEntry::Address(_)) || self.addresses.contains(it)
        });
        due
    }

    fn write(&mut self, netlink: &Handle, adds: bool, is_of_kind: impl Fn(&NetlinkEntry) -> bool) {
        let mut due = self.take_due(adds, is_of_kind);
        if !adds {
            due.reverse();
        }
        for some in due.chunks(batch::AT_ONCE) {
            let refusals = batch::send(some.iter().map(|entry| entry.request(netlink, adds)));
            for (index, &entry) in (0..).zip(some) {
                let error = refusals.as_ref().map_or_else(Some, |each| each.get(&index));
                self.failed.extend(error.map(|error| (entry, entry.problem(adds, error))));
            }
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.failed.values().cloned()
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

    fn take_pending(entries: &mut Entries) -> Vec<NetlinkEntry> {
        [true, false].map(|adds| entries.take_due(adds, |_| true)).concat()
    }

    #[test]
    fn an_address_that_the_host_had_already_is_never_removed() {
        let (mut entries, address) = (Entries::default(), NetlinkEntry::Address(VIPS[0]));
        entries.set(VIPS[0], vec![address]);
        entries.compare(&BTreeSet::new());
        assert_eq!(take_pending(&mut entries), [address]);
        entries.set(VIPS[0], Vec::new());
        assert_eq!(take_pending(&mut entries), []);
    }

    #[test]
    fn a_group_is_left_only_with_its_last_vip() {
        let (mut entries, group) = (Entries::default(), NetlinkEntry::Group(VIPS[0], IfIndex(2)));
        let mut set = |vip, all: &[NetlinkEntry]| {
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
        let (mut entries, [kept, stray]) =
            (Entries::default(), VIPS.map(|vip| NetlinkEntry::Route(vip, IfIndex(2))));
        entries.set(VIPS[0], vec![kept]);
        entries.compare(&[kept, stray].into());
        assert_eq!(take_pending(&mut entries), [stray]);

        entries.set(VIPS[0], Vec::new());
        entries.compare(&BTreeSet::new());
        assert_eq!(take_pending(&mut entries), [kept]);
    }
}
