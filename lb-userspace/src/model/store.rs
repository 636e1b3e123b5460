//! All the objects there are, at one moment.
//!
//! What there may be many thousands of is in persistent maps. A copy of one costs nothing, and two
//! copies are compared in the time that their differences take.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use imbl::{OrdMap, ordmap::DiffItem};

use super::{
    AddressPool, EndpointSlice, Grant, Id, Manifest, Name, Node, NodeName, Object, Reservation,
    SecurityGroup, Service,
};

pub type Manifests = OrdMap<Id, Manifest>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    pub services: OrdMap<Name, Arc<Service>>,
    /// By the Service that they belong to.
    pub slices: OrdMap<Name, Vec<Arc<EndpointSlice>>>,
    pub nodes: BTreeMap<NodeName, Arc<Node>>,
    pub pools: Vec<Arc<AddressPool>>,
    pub groups: BTreeMap<String, Arc<SecurityGroup>>,
    /// By the Service that they are for.
    pub grants: OrdMap<Name, Arc<Grant>>,
}

impl Store {
    pub fn differs_only_in_slices(&self, other: &Self) -> bool {
        *self == Self { slices: self.slices.clone(), ..other.clone() }
    }

    pub fn grant(&self, service: &Name) -> Option<&Grant> {
        self.grants.get(service).map(|grant| &**grant)
    }
}

impl<'a> FromIterator<&'a Manifest> for Store {
    fn from_iter<I: IntoIterator<Item = &'a Manifest>>(manifests: I) -> Self {
        let mut store = Self::default();
        for Manifest { id, object, .. } in manifests {
            match object.clone() {
                Object::Service(service) => drop(store.services.insert(id.name.clone(), service)),
                Object::Node(node) => drop(store.nodes.insert(id.name.name.clone().into(), node)),
                Object::AddressPool(pool) => store.pools.push(pool),
                Object::AddressReservation(reservation) => {
                    let Reservation { subject, spec } = &*reservation;
                    for (service, holder) in spec.holders() {
                        let grant = store.grants.entry(service).or_default();
                        Arc::make_mut(grant).add(subject, spec, holder);
                    }
                }
                Object::SecurityGroup(group) => {
                    drop(store.groups.insert(id.name.name.to_string(), group))
                }
                Object::EndpointSlice(slice) => {
                    store.slices.entry(slice.service.clone()).or_default().push(slice);
                }
            }
        }
        store
    }
}

/// Each key at which two maps differ, with its old value and its new one.
pub fn changes<'a, K: Ord, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>, Option<&'a V>)> {
    old.diff(new).map(|change| match change {
        DiffItem::Add(key, new) => (key, None, Some(new)),
        DiffItem::Update { old: (key, old), new: (_, new) } => (key, Some(old), Some(new)),
        DiffItem::Remove(key, old) => (key, Some(old), None),
    })
}

/// Keeps a store in step with manifests, redoing only the Services that a change concerns.
#[derive(Default)]
pub struct StoreBuilder {
    /// A Service is left out, with its slices, until it has been granted an address.
    needs_grant: bool,
    manifests: Manifests,
    /// What bears on each Service, in order. `None` stands for them all.
    ids: BTreeMap<Option<Name>, Vec<Id>>,
    store: Store,
}

impl StoreBuilder {
    pub fn of_granted_services() -> Self {
        Self { needs_grant: true, ..Self::default() }
    }

    pub fn follow(&mut self, manifests: Manifests) -> Store {
        let before = std::mem::replace(&mut self.manifests, manifests);
        let mut concerned = BTreeSet::new();
        for (id, old, new) in changes(&before, &self.manifests) {
            for subject in old.into_iter().chain(new).flat_map(subjects) {
                let belongs = new.is_some_and(|new| subjects(new).contains(&subject));
                let ids = self.ids.entry(subject.clone()).or_default();
                match (ids.binary_search(id), belongs) {
                    (Err(place), true) => ids.insert(place, id.clone()),
                    (Ok(place), false) => drop(ids.remove(place)),
                    _ => {}
                }
                concerned.insert(subject);
            }
        }
        concerned.into_iter().for_each(|subject| self.redo(subject));
        self.store.clone()
    }

    fn redo(&mut self, subject: Option<Name>) {
        let ids = &self.ids[&subject];
        let part: Store = ids.iter().filter_map(|id| self.manifests.get(id)).collect();
        if ids.is_empty() {
            self.ids.remove(&subject);
        }
        let Store { services, slices, grants, nodes, pools, groups } = &mut self.store;
        let Some(name) = subject else {
            return (*nodes, *pools, *groups) = (part.nodes, part.pools, part.groups);
        };
        let counts = !self.needs_grant || part.grants.contains_key(&name);
        set(services, &name, part.services.get(&name).filter(|_| counts));
        set(slices, &name, part.slices.get(&name).filter(|_| counts));
        set(grants, &name, part.grants.get(&name));
    }
}

fn subjects(Manifest { id, object, .. }: &Manifest) -> Vec<Option<Name>> {
    match object {
        Object::Service(_) => vec![Some(id.name.clone())],
        Object::EndpointSlice(slice) => vec![Some(slice.service.clone())],
        Object::AddressReservation(it) => it.spec.holders().map(|(name, _)| Some(name)).collect(),
        Object::Node(_) | Object::AddressPool(_) | Object::SecurityGroup(_) => vec![None],
    }
}

fn set<V: Clone + PartialEq>(map: &mut OrdMap<Name, V>, name: &Name, value: Option<&V>) {
    match value {
        _ if map.get(name) == value => {}
        Some(value) => drop(map.insert(name.clone(), value.clone())),
        None => drop(map.remove(name)),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use serde_json::json;

    use super::*;

    fn any_manifest(random: &mut Rng) -> Manifest {
        let (number, kind) = (random.u8(1..100), random.u8(..4));
        let mut service = || format!("s{}", random.u8(1..100));
        let (address, ours) = (format!("10.0.0.{number}"), "penstock.dev/v1alpha1");
        let document = match kind {
            0 => {
                json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": service()}, "spec": {"type": "LoadBalancer", "ports": [{"port": number}]}})
            }
            1 => {
                json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": {"name": address, "labels": {"kubernetes.io/service-name": service()}}, "addressType": "IPv4"})
            }
            2 => {
                json!({"apiVersion": ours, "kind": "AddressReservation", "metadata": {"name": address}, "spec": {"namespace": "default", "services": [{"name": service()}, {"name": service()}]}})
            }
            _ => {
                json!({"apiVersion": ours, "kind": "AddressPool", "metadata": {"name": service()}, "spec": {"addresses": [address + "/32"]}})
            }
        };
        Manifest::read(document).unwrap().unwrap()
    }

    #[test]
    fn following_changes_ends_where_starting_afresh_does() {
        let (mut random, mut manifests) = (Rng::with_seed(1), Manifests::new());
        let (mut all, mut granted) = (StoreBuilder::default(), StoreBuilder::of_granted_services());
        for _ in 0..300 {
            for _ in 0..random.u8(..8) {
                let manifest = any_manifest(&mut random);
                match random.u8(..3) {
                    0 => manifests.remove(&manifest.id),
                    _ => manifests.insert(manifest.id.clone(), manifest),
                };
            }
            let mut afresh: Store = manifests.values().collect();
            assert_eq!(format!("{:?}", all.follow(manifests.clone())), format!("{afresh:?}"));

            let lacks_grant = |name: &&Name| afresh.grant(name).is_none();
            let names = afresh.services.keys().chain(afresh.slices.keys());
            for name in Vec::from_iter(names.filter(lacks_grant).cloned()) {
                afresh.services.remove(&name);
                afresh.slices.remove(&name);
            }
            assert_eq!(granted.follow(manifests.clone()), afresh);
        }
        all.follow(Manifests::new());
        assert!(all.ids.is_empty());
    }
}
