//! Writes manifests for the lab's objects.

use std::{collections::BTreeMap, net::IpAddr};

use serde_json::{Value, json};

use crate::{Node, PORT, Pod, TARGET_PORT, VIPS};

const NLB: &str = "oci-network-load-balancer.oraclecloud.com";

/// A dual-stack Service with [`PORT`] for TCP and UDP, and its EndpointSlices.
#[derive(Clone)]
pub struct Service {
    pub name: String,
    pub vips: [IpAddr; 2],
    pub endpoints: Vec<Endpoint>,
    target_port: u16,
    protocols: Vec<&'static str>,
    annotations: BTreeMap<String, String>,
    spec: Value,
}

#[derive(Clone)]
pub struct Endpoint {
    pub addresses: [IpAddr; 2],
    pub node: String,
    pub terminating: bool,
}

impl Service {
    pub fn web<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let service = Self {
            name: "web".into(),
            vips: VIPS,
            endpoints: Vec::new(),
            target_port: TARGET_PORT,
            protocols: vec!["TCP", "UDP"],
            annotations: BTreeMap::new(),
            spec: json!({}),
        };
        service.with(pods)
    }

    /// Replaces its backends.
    pub fn with<'a>(mut self, pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let endpoint = |pod: &Pod| Endpoint {
            addresses: pod.addresses,
            node: pod.node.clone(),
            terminating: false,
        };
        self.endpoints = pods.into_iter().map(endpoint).collect();
        self
    }

    pub fn terminating(mut self, pod: &Pod) -> Self {
        self.endpoints.push(Endpoint {
            addresses: pod.addresses,
            node: pod.node.clone(),
            terminating: true,
        });
        self
    }

    pub fn at(mut self, name: &str, vips: [IpAddr; 2]) -> Self {
        (self.name, self.vips) = (name.into(), vips);
        self
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.into(), value.into());
        self
    }

    /// Sets one of Penstock's own annotations.
    pub fn ask(self, name: &str, value: &str) -> Self {
        self.annotate(&format!("penstock.dev/{name}"), value)
    }

    /// For a server of the test's own, rather than the pods' usual one.
    pub fn to_port(mut self, target_port: u16) -> Self {
        self.target_port = target_port;
        self
    }

    pub fn over(mut self, protocol: &'static str) -> Self {
        self.protocols = vec![protocol];
        self
    }

    pub fn hashing(self, method: &str) -> Self {
        self.annotate(&format!("{NLB}/backend-policy"), method)
    }

    /// A health check every second, for half of one.
    pub fn checked_often(self, retries: u32) -> Self {
        self.annotate(&format!("{NLB}/health-check-interval"), "1000")
            .annotate(&format!("{NLB}/health-check-timeout"), "500")
            .annotate(&format!("{NLB}/health-check-retries"), &retries.to_string())
    }

    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.spec[field] = value.into();
        self
    }

    pub fn file(&self) -> String {
        format!("{}.yaml", self.name)
    }

    pub fn manifest(&self) -> String {
        let ports = |port: u16| {
            let entry = |protocol: &&str| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": port});
            self.protocols.iter().map(entry).collect::<Value>()
        };
        let slice = |(family, kind): (usize, &str)| {
            let endpoint = |Endpoint { addresses, node, terminating }: &Endpoint| json!({"addresses": [addresses[family]], "nodeName": (!node.is_empty()).then_some(node), "conditions": {"ready": !terminating, "serving": true, "terminating": terminating}});
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {"name": format!("{}-{family}", self.name), "labels": {"kubernetes.io/service-name": self.name}},
                "addressType": kind, "ports": ports(self.target_port), "endpoints": self.endpoints.iter().map(endpoint).collect::<Value>(),
            })
        };
        let [v4, v6] = self.vips;
        let Self { mut annotations, spec, .. } =
            self.clone().set("type", "LoadBalancer").set("ports", ports(PORT));
        // A pool of nodes gives it `vips` and more, unasked.
        if !annotations.contains_key("penstock.dev/pool") {
            annotations.insert("penstock.dev/addresses".into(), format!("{v4},{v6}"));
        }
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name, "annotations": annotations}, "spec": spec});
        let documents =
            std::iter::once(service).chain(["IPv4", "IPv6"].into_iter().enumerate().map(slice));
        documents.map(|document| format!("---\n{document:#}\n")).collect()
    }
}

pub fn nodes(nodes: &[Node], families: [bool; 2]) -> String {
    let node = |node: &Node| {
        let listed = node.addresses.iter().zip(families).filter(|(_, listed)| *listed);
        let addresses: Value =
            listed.map(|(address, _)| json!({"type": "InternalIP", "address": address})).collect();
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name(), "labels": *node.labels.lock().unwrap()}, "status": {"addresses": addresses}})
    };
    json!({"apiVersion": "v1", "kind": "List", "items": nodes.iter().map(node).collect::<Value>()})
        .to_string()
}

pub fn pool(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "penstock.dev/v1alpha1", "kind": "AddressPool", "metadata": {"name": name}, "spec": spec})
}
