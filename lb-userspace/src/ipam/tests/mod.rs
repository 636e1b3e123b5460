//! From manifests to addresses, as the controller goes: pass after pass, until nothing changes.

mod examples;
mod properties;

use serde_json::{Value, json};

use super::*;
use crate::{
    model::{Manifest, Object, Service, Store},
    policy::evaluate,
};

#[derive(Clone, Default)]
struct World {
    /// Pools and nodes, by name.
    others: BTreeMap<String, Manifest>,
    /// Oldest first.
    services: Vec<TestService>,
    allocation: Allocation,
}

#[derive(Clone)]
struct TestService {
    name: Name,
    service: Service,
    is_deleted: bool,
    in_status: Vec<IpAddr>,
    is_inherited: bool,
}

fn read(document: Value) -> Manifest {
    Manifest::read(document).unwrap().unwrap()
}

/// `a/b` is Service `b` of namespace `a`.
fn name(text: &str) -> Name {
    let (namespace, name) = text.split_once('/').unwrap_or(("default", text));
    Name::new(namespace, name)
}

impl World {
    fn with_pools<const N: usize>(pools: [(&str, Value); N]) -> Self {
        let mut world = Self::default();
        pools.into_iter().for_each(|(name, spec)| world.pool(name, spec));
        world
    }

    fn pool(&mut self, name: &str, spec: Value) {
        let pool = json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "AddressPool", "metadata": {"name": name}, "spec": spec});
        self.others.insert(name.into(), read(pool));
    }

    fn node(&mut self, name: &str, address: &str, labels: Value) {
        let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status});
        self.others.insert(name.into(), read(node));
    }

    /// `settings` are fields of the spec or, with a slash, annotations. `port` is short for one.
    fn put(&mut self, service: &str, settings: Value) -> &mut TestService {
        let name = name(service);
        let mut document = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": name.namespace, "name": name.name},
            "spec": {"type": "LoadBalancer", "ports": [{"port": 80}], "ipFamilies": ["IPv4"]},
        });
        for (key, value) in settings.as_object().unwrap().clone() {
            match key.as_str() {
                "port" => document["spec"]["ports"][0]["port"] = value,
                _ if key.contains('/') => document["metadata"]["annotations"][key] = value,
                _ => document["spec"][key] = value,
            }
        }
        let Object::Service(service) = read(document).object else { panic!() };
        let service = (*service).clone();
        let Some(index) = self.services.iter().position(|entry| entry.name == name) else {
            return self.services.push_mut(TestService {
                name,
                service,
                is_deleted: false,
                in_status: Vec::new(),
                is_inherited: false,
            });
        };
        self.services[index].service = service;
        &mut self.services[index]
    }

    /// Returns the Service's addresses and its error, as [`Self::state`] does.
    fn apply(&mut self, service: &str, settings: Value) -> String {
        self.put(service, settings);
        self.state(service)
    }

    fn delete(&mut self, service: &str) {
        self.services
            .iter_mut()
            .filter(|entry| entry.name == name(service))
            .for_each(|entry| entry.is_deleted = true);
        self.settle();
    }

    fn rules(&self) -> Rules {
        Rules::new(&self.others.values().collect::<Store>(), false)
    }

    /// Returns whether it changed anything.
    fn pass(&mut self) -> bool {
        let rules = self.rules();
        let evaluated: Vec<_> = self
            .services
            .iter()
            .map(|entry| evaluate(&entry.service, Some(&Grant::default()), &rules))
            .collect();
        let services: Vec<_> = (self.services.iter().zip(&evaluated))
            .map(|(entry, evaluation)| ServiceRequest {
                name: &entry.name,
                phase: match evaluation.policy {
                    _ if entry.is_deleted => Phase::Releasing,
                    Some(_) => Phase::Active,
                    None => Phase::Refused,
                },
                request: &evaluation.request,
                in_status: &entry.in_status,
                is_inherited: entry.is_inherited,
            })
            .collect();
        let next = allocate(&services, &self.allocation.reservations, &rules);
        let has_changed = std::mem::replace(&mut self.allocation, next) != self.allocation;

        self.services.retain(|entry| !entry.is_deleted);
        for entry in &mut self.services {
            let Assignment { grant, .. } =
                self.allocation.assignments.get(&entry.name).cloned().unwrap_or_default();
            let addresses: Vec<_> =
                grant.addresses.into_iter().chain(grant.node_addresses).collect();
            if !(addresses.is_empty() && entry.is_inherited) {
                (entry.in_status, entry.is_inherited) = (addresses, false);
            }
        }
        has_changed
    }

    fn settle(&mut self) {
        assert!((0..20).any(|_| !self.pass() && !self.pass()), "it does not settle");
    }

    fn assignment(&mut self, service: &str) -> Assignment {
        self.settle();
        self.allocation.assignments.get(&name(service)).cloned().unwrap_or_default()
    }

    /// Such as `10.0.0.1 fd00::1`, `PoolFull` or `10.0.0.1 PortTaken`.
    fn state(&mut self, service: &str) -> String {
        let Assignment { grant, error, .. } = self.assignment(service);
        let addresses =
            grant.addresses.iter().chain(&grant.node_addresses).map(ToString::to_string);
        Vec::from_iter(addresses.chain(error.map(|it| format!("{:?}", it.reason)))).join(" ")
    }

    fn message(&mut self, service: &str) -> String {
        self.assignment(service).error.unwrap().message
    }

    fn reserved(&self) -> Vec<String> {
        self.allocation.reservations.keys().map(Subject::name).collect()
    }
}
