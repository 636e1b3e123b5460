//! The Services that are to be planned and written again, the most urgent first.

use std::collections::BTreeSet;

use crate::objects::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Something about the Service itself has changed, and clients are using it.
    Edit,
    /// A node has changed. The programs pass over a dead one by themselves meanwhile.
    Cluster,
    /// It is not in the kernel yet.
    New,
}

#[derive(Default)]
pub struct Queue([BTreeSet<Name>; 3]);

impl Queue {
    /// One that is there already keeps the higher of the two priorities.
    pub fn push(&mut self, name: &Name, priority: Priority) {
        let (higher, rest) = self.0.split_at_mut(priority as usize);
        if let Some((own, lower)) = rest.split_first_mut()
            && !higher.iter().any(|names| names.contains(name))
            && own.insert(name.clone())
        {
            lower.iter_mut().for_each(|names| _ = names.remove(name));
        }
    }

    pub fn first(&self) -> Option<&Name> {
        self.0.iter().find_map(BTreeSet::first)
    }

    pub fn pop(&mut self) -> Option<Name> {
        self.0.iter_mut().find_map(BTreeSet::pop_first)
    }

    pub fn has(&self, priority: Priority) -> bool {
        !self.0[priority as usize].is_empty()
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.0.iter().any(|names| names.contains(name))
    }
}

#[cfg(test)]
mod tests {
    use super::{Priority::*, *};

    #[test]
    fn an_edit_overtakes_whatever_waits_and_is_done_once() {
        let mut queue = Queue::default();
        for (name, priority) in
            [("a", New), ("b", Cluster), ("c", Cluster), ("c", Edit), ("d", Edit), ("d", New)]
        {
            queue.push(&Name::new("default", name), priority);
        }
        let order = std::iter::from_fn(|| queue.pop()).map(|it| it.name.to_string());
        assert_eq!(String::from_iter(order), "cdba");
    }
}
