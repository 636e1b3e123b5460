//! The lab's plain agents and pods around a real API server. With no kubelet and no controller
//! manager, Nodes and EndpointSlices are made by hand.

use std::{net::IpAddr, ops::Deref, path::Path};

use serde_json::{Value, json};

use super::{ControlPlane, Daemon, control_plane::file, program};
use crate::{Config, Lab, Node, PORT, Pod, TARGET_PORT, binary, items, wait_for};

pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub struct Plain {
    pub plane: ControlPlane,
    pub lab: Lab,
}

impl Deref for Plain {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

impl Plain {
    /// With our kinds, the Nodes and a pool on their subnet. No agent or controller runs yet.
    pub fn wire(config: Config) -> Self {
        Self::wire_for(&binary(), config)
    }

    /// The same with the kinds of another release, which is then the controller too.
    pub fn wire_for(release: &Path, config: Config) -> Self {
        let lab = Lab::wire(config);
        let plane = ControlPlane::start(&lab);
        plane.set_binary(release);
        plane.define_kinds();
        for node in &lab.nodes {
            let addresses = node.addresses.map(|it| json!({"type": "InternalIP", "address": it}));
            let object =
                json!({"metadata": {"name": node.name()}, "status": {"addresses": addresses}});
            plane.create("/api/v1/nodes", object);
        }
        let plain = Self { plane, lab };
        plain.pool("near", &["192.0.2.200-192.0.2.209"]);
        plain
    }

    pub fn start_agents(&self, kubeconfig: &Path) {
        self.lab.nodes.iter().for_each(|node| node.agent.set_kubeconfig(kubeconfig));
        self.lab.start_agents();
    }

    pub fn pool(&self, name: &str, addresses: &[&str]) {
        self.add_pool(name, json!({"addresses": addresses}));
    }

    /// An IPv4 Service with [`PORT`] for TCP and UDP, under the names `tcp` and `udp`.
    pub fn add_service(&self, name: &str, annotations: Value) {
        let spec = json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false, "ports": ports(PORT)});
        self.create(
            SERVICES,
            json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec}),
        );
    }

    /// Waits until the controller has given a Service one.
    pub fn address(&self, service: &str) -> IpAddr {
        wait_for(&format!("{service} to get an address"), || {
            let service = self.get(&format!("{SERVICES}/{service}"))?;
            service["status"]["loadBalancer"]["ingress"][0]["ip"].as_str()?.parse().ok()
        })
    }

    /// Makes or replaces one of a Service's slices.
    pub fn set_slice(&self, service: &str, slice: &str, port: u16, endpoints: Vec<Value>) {
        let name = format!("{service}-{slice}");
        let object = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4", "ports": ports(port), "endpoints": endpoints,
        });
        let path = format!("{SLICES}/{name}");
        if self.get(&path).is_some() {
            self.patch(&path, object);
        } else {
            self.create(SLICES, object);
        }
    }

    pub fn set_backends<'a>(&self, service: &str, pods: impl IntoIterator<Item = &'a Pod>) {
        let endpoints = pods.into_iter().map(|pod| endpoint(pod, json!({"ready": true})));
        self.set_slice(service, "pods", TARGET_PORT, endpoints.collect());
    }

    /// Waits until each running agent gives new flows for `vip` to these pods, and to no other.
    #[track_caller]
    pub fn wait_for_rotation<'a>(&self, vip: IpAddr, pods: impl IntoIterator<Item = &'a Pod>) {
        let mut wanted: Vec<_> = pods.into_iter().map(|pod| pod.addresses[0]).collect();
        wanted.sort();
        for agent in self.lab.agents() {
            agent.wait_for(&format!("{wanted:?} behind {vip}"), |status| {
                let mut frontends =
                    items(&status["services"]).flat_map(|it| items(&it["frontends"]));
                frontends.find(|it| it["address"] == json!(vip)).is_some_and(|frontend| {
                    let used = items(&frontend["backends"]).filter(|it| it["in_rotation"] == true);
                    used.map(|it| it["address"].clone()).eq(wanted.iter().map(|it| json!(it)))
                })
            });
        }
    }

    /// Runs kube-proxy on a node. It may change the machine's own settings.
    pub fn kube_proxy(&self, node: &Node, mode: &str) -> Daemon {
        let mut command = node.command(program("kube-proxy"));
        command.arg("--kubeconfig").arg(self.kubeconfig());
        command.args(["--proxy-mode", mode, "--hostname-override", node.name()]);
        command.args(["--cluster-cidr=10.244.0.0/16", "--conntrack-max-per-core=0"]);
        Daemon::spawn(&mut command, file(&format!("kube-proxy-{}.log", node.name())), 20)
    }
}

pub fn endpoint(pod: &Pod, conditions: Value) -> Value {
    json!({"addresses": [pod.addresses[0]], "nodeName": pod.node, "conditions": conditions})
}

fn ports(port: u16) -> Value {
    json!([{"name": "tcp", "protocol": "TCP", "port": port}, {"name": "udp", "protocol": "UDP", "port": port}])
}
