//! What a source of objects hands to the agent.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::SystemTime};

use super::{Invalid, Manifest, Manifests, Name, Object, Store};

#[derive(Clone, Default)]
pub struct Snapshot {
    pub store: Store,
    /// What the store was made from, if that is files.
    pub files: BTreeMap<PathBuf, Accepted>,
    /// And all that a cluster has, if it is one.
    pub cluster: Manifests,
    pub problems: Vec<String>,
    /// The Services whose latest version could not be read. The store may have an earlier one.
    pub invalid: BTreeMap<Name, Invalid>,
    /// When the objects were last known to be current, unless they are now.
    pub stale_since: Option<SystemTime>,
    /// Some objects may be missing, so nothing is to be done with it.
    pub is_partial: bool,
}

/// A file as it was last accepted: its manifests, and earlier versions of those that are bad there.
pub type Accepted = Arc<[Manifest]>;

impl Snapshot {
    /// Those of a cluster's manifests that the store was made from.
    pub fn in_use(&self) -> impl Iterator<Item = &Manifest> {
        self.cluster.values().filter(|Manifest { id, object, .. }| match object {
            Object::Service(_) => self.store.grants.contains_key(&id.name),
            Object::EndpointSlice(slice) => self.store.grants.contains_key(&slice.service),
            _ => true,
        })
    }

    /// Takes the place of `old`. Returns whether that is news to the agent.
    pub fn replace(self, old: &mut Arc<Self>) -> bool {
        let is_news = (&self.store, &self.problems, self.stale_since, self.is_partial)
            != (&old.store, &old.problems, old.stale_since, old.is_partial);
        *old = Arc::new(self);
        is_news
    }
}
