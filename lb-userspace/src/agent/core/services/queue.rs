//! The Services that are to be planned and written again, the most urgent first.

use std::collections::BTreeMap;

use crate::model::Name;

/// While there is a backlog, one batch in so many goes to those that have waited longest. So a large
/// Service that changes all the time starves no other.
const FAIR_BATCH: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Something about the Service itself has changed, and clients are using it.
    Edit,
    /// A node has changed. The programs pass over a dead one by themselves meanwhile.
    Cluster,
    /// It is not in the kernel yet.
    New,
}

/// A place in the order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

impl Ticket {
    pub const LAST: Self = Self(u64::MAX);
}

#[derive(Default)]
pub struct Queue {
    by_priority: [BTreeMap<Ticket, Name>; 3],
    places: BTreeMap<Name, (Priority, Ticket)>,
    next: Ticket,
    /// How many batches have begun since it was last empty.
    batches: u32,
    is_fair: bool,
}

impl Queue {
    /// One that is there already keeps the higher of the two priorities.
    pub fn push(&mut self, name: &Name, priority: Priority) {
        match self.places.get(name) {
            Some(&(old, _)) if old <= priority => return,
            Some(&(old, ticket)) => drop(self.by_priority[old as usize].remove(&ticket)),
            None => {}
        }
        self.by_priority[priority as usize].insert(self.next, name.clone());
        self.places.insert(name.clone(), (priority, self.next));
        self.next.0 += 1;
    }

    pub fn begin_batch(&mut self, may_be_fair: bool) {
        self.batches = self.batches.wrapping_add(1);
        self.is_fair = may_be_fair && self.batches.is_multiple_of(FAIR_BATCH);
    }

    pub fn first(&self) -> Option<&Name> {
        let mut heads = self.by_priority.iter().filter_map(BTreeMap::first_key_value);
        if self.is_fair { heads.min() } else { heads.next() }.map(|(_, name)| name)
    }

    pub fn pop(&mut self) -> Option<Name> {
        let name = self.first()?.clone();
        let (priority, ticket) = self.places.remove(&name)?;
        if self.places.is_empty() {
            self.batches = 0;
        }
        self.by_priority[priority as usize].remove(&ticket)
    }

    pub fn next_ticket(&self) -> Ticket {
        self.next
    }

    pub fn has_an_edit_before(&self, ticket: Ticket) -> bool {
        self.by_priority[Priority::Edit as usize].range(..ticket).next().is_some()
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.places.contains_key(name)
    }
}

#[cfg(test)]
mod tests {
    use super::{Priority::*, *};

    fn queue(names: &[(&str, Priority)]) -> Queue {
        let mut queue = Queue::default();
        names
            .iter()
            .for_each(|&(name, priority)| queue.push(&Name::new("default", name), priority));
        queue
    }

    #[test]
    fn an_edit_overtakes_whatever_waits_and_is_done_once() {
        let mut queue = queue(&[
            ("a", New),
            ("b", Cluster),
            ("c", Cluster),
            ("d", Edit),
            ("c", Edit),
            ("d", New),
        ]);
        let order = std::iter::from_fn(|| queue.pop()).map(|it| it.name.to_string());
        assert_eq!(String::from_iter(order), "dcba");
    }

    #[test]
    fn one_that_fills_each_batch_and_changes_again_starves_no_other() {
        let mut queue = queue(&[("a", Edit), ("b", Edit), ("c", Cluster), ("d", New)]);
        let order = [(); 8].map(|()| {
            queue.begin_batch(true);
            let name = queue.pop().unwrap().name.to_string();
            queue.push(&Name::new("default", "a"), Edit);
            name
        });
        assert_eq!(order.concat(), "abacaaad");
    }
}
