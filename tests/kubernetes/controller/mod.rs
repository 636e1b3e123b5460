//! The controller with nothing but an API server: no agent, no kubelet and, mostly, no Node.

mod addresses;
mod leader_election;
mod other_balancers;
mod ownership;
mod reservations;
mod schemas;
mod status;
mod tenants;
mod webhook;

use std::ops::Deref;

use lab::{
    Attach, Config, Lab, binary, items,
    kubernetes::{ControlPlane, Controller, POOLS},
    wait_for, wait_until,
};
use serde_json::{Value, json};

const RESERVATIONS: &str = "/apis/penstock.dev/v1alpha1/addressreservations";
const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
const IP: &str = "loadBalancerIP";

struct Plane {
    plane: ControlPlane,
    _lab: Lab,
}

impl Deref for Plane {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

/// `a/b` is Service `b` of namespace `a`.
fn split(service: &str) -> (&str, &str) {
    service.split_once('/').unwrap_or(("default", service))
}

fn path(service: &str) -> String {
    let (namespace, name) = split(service);
    format!("/api/v1/namespaces/{namespace}/services/{name}")
}

/// `settings` are fields of the spec or, with a slash, annotations. `port` is short for one.
fn fields(settings: Value) -> Value {
    let mut service = json!({"metadata": {}, "spec": {}});
    for (key, value) in settings.as_object().unwrap().clone() {
        match key.as_str() {
            "port" => service["spec"]["ports"] = json!([{"port": value}]),
            _ if key.contains('/') => service["metadata"]["annotations"][key] = value,
            _ => service["spec"][key] = value,
        }
    }
    service
}

fn addresses(service: &Value) -> Vec<&str> {
    let ingress = items(&service["status"]["loadBalancer"]["ingress"]);
    ingress.filter_map(|entry| entry["ip"].as_str().or(entry["hostname"].as_str())).collect()
}

fn condition(service: &Value) -> &Value {
    let mut conditions = items(&service["status"]["conditions"]);
    conditions.find(|condition| condition["type"] == "penstock.dev/Served").unwrap_or(&Value::Null)
}

/// Its addresses and, unless all is well, its condition's reason: `10.0.0.1`, or `PoolFull`.
fn state(service: &Value) -> String {
    let reason = condition(service)["reason"].as_str().unwrap_or("untouched");
    let trouble = (reason != "Served").then_some(reason);
    addresses(service).into_iter().chain(trouble).collect::<Vec<_>>().join(" ")
}

impl Plane {
    /// With our kinds, and the namespace `other`.
    fn start() -> Self {
        let plane = Self::bare();
        plane.define_kinds();
        plane.create("/api/v1/namespaces", json!({"metadata": {"name": "other"}}));
        plane
    }

    fn bare() -> Self {
        let lab = Lab::wire(Config { nodes: 0, ..Attach::Tc.into() });
        Self { plane: ControlPlane::start(&lab), _lab: lab }
    }

    /// A controller that leads.
    fn leader(&self, flags: &[&str]) -> Controller {
        let controller = self.controller(flags);
        wait_until("the controller to lead", || controller.log().contains("leading"));
        controller
    }

    /// Pools and Services reach the leader by different watches.
    fn wait_for_pool(&self, name: &str) {
        wait_until("the pool to be counted", || {
            self.get(&format!("{POOLS}/{name}")).unwrap()["status"].is_object()
        });
    }

    fn node(&self, name: &str, address: &str) {
        let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
        self.create("/api/v1/nodes", json!({"metadata": {"name": name}, "status": status}));
    }

    fn add(&self, service: &str, settings: Value) {
        let ((namespace, name), mut object) = (split(service), fields(settings));
        object["metadata"]["name"] = name.into();
        let spec = object["spec"].as_object_mut().unwrap();
        spec.entry("type").or_insert("LoadBalancer".into());
        spec.entry("ports").or_insert(json!([{"port": 80}]));
        self.create(&format!("/api/v1/namespaces/{namespace}/services"), object);
    }

    fn edit(&self, service: &str, settings: Value) {
        self.patch(&path(service), fields(settings));
    }

    /// Waits until it is gone.
    fn remove(&self, service: &str) {
        self.delete(&path(service));
        wait_until(&format!("{service} to go"), || self.get(&path(service)).is_none());
    }

    fn service(&self, service: &str) -> Value {
        self.get(&path(service)).unwrap()
    }

    /// Waits for a [`state`], and returns the Service.
    #[track_caller]
    fn expect(&self, service: &str, expected: &str) -> Value {
        let mut last = Value::Null;
        wait_for(&format!("{service} to show {expected:?}"), || {
            let latest = self.service(service);
            if std::mem::replace(&mut last, condition(&latest).clone()) != last {
                eprintln!("{service}: {}: {}", state(&latest), last["message"]);
            }
            (state(&latest) == expected).then_some(latest)
        })
    }

    #[track_caller]
    fn add_and_expect(&self, service: &str, settings: Value, expected: &str) -> Value {
        self.add(service, settings);
        self.expect(service, expected)
    }

    /// Returns once the leader has been through all that was done to Services before.
    fn catch_up(&self) {
        self.add_and_expect(
            "marker",
            json!({"loadBalancerClass": "penstock.dev/lb", "penstock.dev/pool": "none"}),
            "NoPool",
        );
        self.remove("marker");
    }

    /// The controller's, each as `Reason: message`. The API server adds one of its own whenever its
    /// repair loop sees a new Service before it sees the Service's ClusterIP.
    fn events(&self, service: &str) -> Vec<String> {
        let (namespace, name) = split(service);
        let events = self.list(&format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}"
        ));
        events
            .iter()
            .filter(|event| event["reportingComponent"] == "penstock")
            .map(|event| {
                format!(
                    "{}: {}",
                    event["reason"].as_str().unwrap(),
                    event["message"].as_str().unwrap()
                )
            })
            .collect()
    }

    fn times_told(&self, service: &str, text: &str) -> usize {
        self.events(service).iter().filter(|event| event.contains(text)).count()
    }

    fn reserved(&self) -> Vec<String> {
        self.list(RESERVATIONS)
            .iter()
            .map(|one| one["metadata"]["name"].as_str().unwrap().into())
            .collect()
    }
}

#[track_caller]
fn assert_says(service: &Value, text: &str) {
    let message = condition(service)["message"].as_str().unwrap();
    assert!(message.contains(text), "{message}");
}
