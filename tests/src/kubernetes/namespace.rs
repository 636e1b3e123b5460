//! A test's own part of a cluster: a Kubernetes namespace, a pool, and the pods and Services in it.

use std::{
    collections::BTreeSet, fs, net::IpAddr, process::Command, sync::atomic::Ordering, thread,
};

use nix::unistd::Pid;
use serde_json::{Value, json};

use super::{Cluster, KubeProxy, Server, holds};
use crate::{Netns, PORT, Pod, items, netns::attempt, wait_for, wait_until};

pub const POOLS: &str = "/apis/penstock.dev/v1alpha1/addresspools";

/// Of each family. No two namespaces share one, so a VIP that a test has given up stays silent.
const ADDRESSES: u8 = 4;

/// Dropping it deletes it. If the test has failed, that first prints what is in it.
pub struct Namespace<'a> {
    pub cluster: &'a Cluster,
    pub name: String,
    /// The last address of its pool, in each family, for tests that ask for one.
    pub spare: [IpAddr; 2],
}

impl Cluster {
    pub fn namespace(&self) -> Namespace<'_> {
        let number = self.namespaces_made.fetch_add(1, Ordering::Relaxed);
        let name = format!("test-{number}");
        let last = (number + 1).checked_mul(ADDRESSES).and_then(|used| used.checked_add(59));
        let last = last.expect("the subnet has run out of addresses");
        let first = last + 1 - ADDRESSES;
        let addresses = [
            format!("192.0.2.{first}-192.0.2.{last}"),
            format!("2001:db8::1:{first:x}-2001:db8::1:{last:x}"),
        ];
        let spare =
            addresses.each_ref().map(|range| range.split_once('-').unwrap().1.parse().unwrap());

        self.create("/api/v1/namespaces", json!({"metadata": {"name": name}}));
        let namespace = Namespace { cluster: self, name, spare };
        namespace.pool(&namespace.name, json!({"addresses": addresses}));
        wait_until("the namespace's service account", || {
            self.get(&namespace.path("serviceaccounts/default")).is_some()
        });
        namespace
    }
}

impl Namespace<'_> {
    /// The API's path for something like `pods` or `deployments/web`.
    pub fn path(&self, tail: &str) -> String {
        let is_app = tail.starts_with("deployments") || tail.starts_with("daemonsets");
        let group = if is_app { "apis/apps" } else { "api" };
        format!("/{group}/v1/namespaces/{}/{tail}", self.name)
    }

    #[track_caller]
    pub fn get(&self, tail: &str) -> Value {
        self.cluster.get(&self.path(tail)).expect(tail)
    }

    #[track_caller]
    pub fn patch(&self, tail: &str, patch: Value) -> Value {
        self.cluster.patch(&self.path(tail), patch)
    }

    /// Deletes an object, and waits until it is gone.
    #[track_caller]
    pub fn delete(&self, tail: &str) {
        self.cluster.delete(&self.path(tail));
        wait_until(&format!("{tail} to go"), || self.cluster.get(&self.path(tail)).is_none());
    }

    /// Adds a pool that only this namespace may use.
    pub fn pool(&self, name: &str, mut spec: Value) {
        spec["namespaces"] = json!([self.name]);
        self.cluster.add_pool(name, spec);
    }

    /// Starts pods, and waits until they are Ready.
    pub fn run<const N: usize>(&self, servers: [Server; N]) -> [Pod; N] {
        servers.map(|server| self.create_pod(&server)).map(|name| self.pod_when(&name, "Ready"))
    }

    /// Returns its name.
    pub fn create_pod(&self, server: &Server) -> String {
        let mut pod = server.template();
        pod["metadata"]["generateName"] = "server-".into();
        text(&self.cluster.create(&self.path("pods"), pod)["metadata"]["name"])
    }

    /// Waits until a pod has a condition, and then lets the lab send traffic from it.
    pub fn pod_when(&self, name: &str, condition: &str) -> Pod {
        let pod = wait_for(&format!("{name} to be {condition}"), || {
            Some(self.get(&format!("pods/{name}"))).filter(|pod| holds(pod, condition))
        });
        let node = text(&pod["spec"]["nodeName"]);
        let is_on_host = pod["spec"]["hostNetwork"] == true;
        let netns = Netns {
            name: if is_on_host { node.clone() } else { text(&pod["metadata"]["uid"]) },
            addresses: [0, 1].map(|family| address(&pod["status"]["podIPs"][family]["ip"])),
        };
        if !fs::exists(netns.path()).unwrap() {
            let process = self.process_of(name).to_string();
            attempt(Command::new("ip").args(["netns", "attach", &netns.name, &process]), "")
                .unwrap();
        }
        Pod { netns, name: name.into(), node, heard: Default::default() }
    }

    /// Waits until a pod's server has started, whether or not it listens.
    pub fn wait_until_running(&self, pod: &str) {
        wait_until(&format!("{pod} to run"), || {
            self.get(&format!("pods/{pod}"))["status"]["phase"] == "Running"
        });
    }

    /// The server in a pod, as the machine numbers it.
    pub fn process_of(&self, pod: &str) -> Pid {
        let mark =
            format!("\0--uid={}\0", text(&self.get(&format!("pods/{pod}"))["metadata"]["uid"]));
        let is_it = |id: &i32| {
            fs::read_to_string(format!("/proc/{id}/cmdline")).is_ok_and(|line| line.contains(&mark))
        };
        wait_for("the pod's process", || {
            let entries = fs::read_dir("/proc").unwrap().flatten();
            let mut ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            ids.find(is_it).map(Pid::from_raw)
        })
    }

    /// Starts the Deployment `web`, and waits until it is available.
    pub fn deploy(&self, replicas: usize, server: &Server) {
        let strategy = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
        self.start_workload(
            "deployments",
            server,
            json!({"replicas": replicas, "strategy": strategy}),
        );
    }

    /// Starts a workload named `web`, of a kind such as `daemonsets`, and waits for its pods.
    pub fn start_workload(&self, kind: &str, server: &Server, spec: Value) {
        self.cluster.create(&self.path(kind), server.workload(spec));
        self.cluster.wait_for_rollout(&self.path(&format!("{kind}/web")));
    }

    /// The Ready pods labelled `app: web` that are not on their way out.
    pub fn ready_pods(&self) -> Vec<Pod> {
        (self.cluster.list(&self.path("pods?labelSelector=app=web")).iter())
            .filter(|pod| holds(pod, "Ready") && pod["metadata"]["deletionTimestamp"].is_null())
            .map(|pod| self.pod_when(&text(&pod["metadata"]["name"]), "Ready"))
            .collect()
    }

    /// Creates a dual-stack LoadBalancer with [`PORT`] for TCP and UDP, for the pods labelled with
    /// its name as `app`. `spec` replaces fields of that.
    pub fn create_service(&self, name: &str, annotations: Value, spec: Value) {
        let mut whole = json!({
            "type": "LoadBalancer",
            "ipFamilyPolicy": "RequireDualStack",
            "selector": {"app": name},
            "ports": [
                {"name": "tcp", "port": PORT, "targetPort": "tcp"},
                {"name": "udp", "port": PORT, "targetPort": "udp", "protocol": "UDP"},
            ],
        });
        whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        let metadata = json!({"name": name, "annotations": annotations});
        self.cluster.create(&self.path("services"), json!({"metadata": metadata, "spec": whole}));
    }

    /// Creates the Service `web`, and returns its addresses once these pods serve them.
    #[track_caller]
    pub fn expose(&self, pods: &[Pod], annotations: Value, spec: Value) -> Vec<IpAddr> {
        self.create_service("web", annotations, spec);
        self.wait_until_served("web", pods)
    }

    /// The addresses in a Service's status, once it has any.
    #[track_caller]
    pub fn addresses(&self, service: &str) -> Vec<IpAddr> {
        wait_for(&format!("{service} to get an address"), || {
            let service = self.get(&format!("services/{service}"));
            let ingress = items(&service["status"]["loadBalancer"]["ingress"]);
            let addresses: Vec<_> = ingress.map(|entry| address(&entry["ip"])).collect();
            (!addresses.is_empty()).then_some(addresses)
        })
    }

    /// Waits until every agent gives new flows of a Service to just these pods, at each of its
    /// addresses. Returns those.
    #[track_caller]
    pub fn wait_until_served(&self, service: &str, pods: &[Pod]) -> Vec<IpAddr> {
        let vips = self.addresses(service);
        let is_served = |status: &Value, vip: IpAddr| {
            let wanted: BTreeSet<_> = pods.iter().map(|pod| pod.address_like(vip)).collect();
            let frontends: Vec<_> = items(&status["services"])
                .filter(|found| found["namespace"] == *self.name && found["name"] == service)
                .flat_map(|service| items(&service["frontends"]))
                .filter(|frontend| address(&frontend["address"]) == vip)
                .collect();
            !frontends.is_empty() && frontends.into_iter().all(|it| in_rotation(it) == wanted)
        };
        for agent in self.cluster.agents() {
            let what = format!("{service} with {} backends", pods.len());
            agent.wait_for(&what, |status| vips.iter().all(|&vip| is_served(status, vip)));
        }
        vips
    }

    /// Waits until kube-proxy, if there is one, has rules for these addresses on every node.
    pub fn wait_for_kube_proxy(&self, addresses: &[IpAddr]) {
        let listings: &[_] = match self.cluster.shape.kube_proxy {
            Some(KubeProxy::Iptables) => &["iptables-save -t nat", "ip6tables-save -t nat"],
            Some(KubeProxy::Nftables) => {
                &["nft list table ip kube-proxy", "nft list table ip6 kube-proxy"]
            }
            None => return,
        };
        for node in &self.cluster.lab.nodes {
            wait_until(&format!("kube-proxy on {} to know {addresses:?}", node.name()), || {
                let rules: String = listings.iter().map(|listing| node.run(listing)).collect();
                let words: BTreeSet<_> = rules.split([' ', '/', '\t', '\n']).collect();
                addresses.iter().all(|address| words.contains(&*address.to_string()))
            });
        }
    }
}

impl Drop for Namespace<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.cluster.show(&self.name);
            self.cluster.show_penstock();
        }
        let path = format!("/api/v1/namespaces/{}", self.name);
        let _ = self.cluster.request("DELETE", &path, &Value::Null);
    }
}

fn in_rotation(frontend: &Value) -> BTreeSet<IpAddr> {
    let backends = items(&frontend["backends"]).filter(|backend| backend["in_rotation"] == true);
    backends.map(|backend| address(&backend["address"])).collect()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

fn address(value: &Value) -> IpAddr {
    text(value).parse().unwrap()
}
