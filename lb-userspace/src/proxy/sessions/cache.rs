//! Holds sessions up to a limit, so that no Service's push out those of a Service with fewer.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{BackendId, ServiceId};

/// It takes memory only as it fills. Once it is full, the Service with the most forgets the one
/// that was used longest ago.
pub struct SessionCache<K: Hash + Eq> {
    /// A peer's query does not name the Service.
    services: HashMap<K, ServiceId>,
    by_service: HashMap<ServiceId, LruCache<K, (BackendId, Instant)>>,
    /// Nothing expires, so the sessions of any other Service would keep their quota for ever.
    served: HashSet<ServiceId>,
    limit: NonZeroUsize,
}

impl<K: Hash + Eq + Copy> SessionCache<K> {
    pub fn new(limit: NonZeroUsize) -> Self {
        Self { services: HashMap::new(), by_service: HashMap::new(), served: HashSet::new(), limit }
    }

    /// The sessions of all other Services are the first to be forgotten.
    pub fn set_services(&mut self, services: impl IntoIterator<Item = ServiceId>) {
        self.served = services.into_iter().chain([ServiceId::UNKNOWN]).collect();
    }

    pub fn count(&self) -> usize {
        self.services.len()
    }

    /// With the time since it was put.
    pub fn get(&mut self, key: &K) -> Option<(BackendId, Duration)> {
        let &(id, since) = self.by_service.get_mut(self.services.get(key)?)?.get(key)?;
        Some((id, since.elapsed()))
    }

    pub fn put(&mut self, service: ServiceId, key: K, id: BackendId) {
        if self.services.get(&key).is_some_and(|&known| known != service) {
            self.remove(key);
        }
        self.services.insert(key, service);
        let lru = self.by_service.entry(service).or_insert_with(LruCache::unbounded);
        lru.put(key, (id, Instant::now()));
        if self.count() > self.limit.get()
            && let Some(key) = self.victim()
        {
            self.remove(key);
        }
    }

    /// Of each Service, the oldest first.
    pub fn entries(&self) -> impl Iterator<Item = (ServiceId, K, BackendId)> {
        self.by_service.iter().flat_map(|(&service, lru)| {
            lru.iter().rev().map(move |(&key, &(id, _))| (service, key, id))
        })
    }

    fn victim(&self) -> Option<K> {
        let by_service = self.by_service.iter();
        let (_, lru) = by_service.max_by_key(|(it, lru)| (!self.served.contains(it), lru.len()))?;
        lru.peek_lru().map(|(&key, _)| key)
    }

    fn remove(&mut self, key: K) {
        if let Some(service) = self.services.remove(&key)
            && let Some(lru) = self.by_service.get_mut(&service)
        {
            lru.pop(&key);
            if lru.is_empty() {
                self.by_service.remove(&service);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::model::Name;

    fn cache() -> (SessionCache<u32>, [ServiceId; 3]) {
        let services = ["a", "b", "c"].map(|name| ServiceId::of(&Name::new("default", name)));
        let mut cache = SessionCache::new(12.try_into().unwrap());
        cache.set_services(services);
        (cache, services)
    }

    fn fill(cache: &mut SessionCache<u32>, service: ServiceId, keys: Range<u32>) {
        keys.for_each(|key| cache.put(service, key, BackendId::default()));
    }

    fn keys(cache: &SessionCache<u32>, service: ServiceId) -> Vec<u32> {
        cache.entries().filter(|it| it.0 == service).map(|it| it.1).collect()
    }

    #[test]
    fn a_flood_of_sessions_pushes_out_only_its_own() {
        let (mut cache, [quiet, busy, other]) = cache();
        fill(&mut cache, quiet, 0..2);
        fill(&mut cache, busy, 100..200);
        assert_eq!((keys(&cache, quiet), keys(&cache, busy).len()), (vec![0, 1], 10));
        cache.get(&190).unwrap();
        fill(&mut cache, other, 200..300);
        assert_eq!(keys(&cache, busy), [196, 197, 198, 199, 190]);
        assert_eq!((keys(&cache, quiet), cache.count()), (vec![0, 1], 12));
    }

    #[test]
    fn a_service_that_has_gone_loses_its_quota() {
        let (mut cache, [gone, busy, _]) = cache();
        fill(&mut cache, gone, 0..2);
        cache.set_services([busy]);
        fill(&mut cache, busy, 100..112);
        assert_eq!((keys(&cache, busy).len(), cache.by_service.len()), (12, 1));
    }

    #[test]
    fn a_session_is_held_once_when_its_service_becomes_known() {
        let (mut cache, [service, ..]) = cache();
        fill(&mut cache, ServiceId::UNKNOWN, 0..1);
        fill(&mut cache, service, 0..1);
        assert_eq!(Vec::from_iter(cache.entries().map(|it| it.0)), [service]);
    }
}
