//! The pods that a test asks for. They run `tests/pod/`.

use serde_json::{Value, json};

use super::images;
use crate::TARGET_PORT;

/// Labelled `app: web`, with its port named `tcp` and `udp`, and ready once it listens.
#[derive(Clone)]
pub struct Server {
    port: u16,
    app: &'static str,
    spec: Value,
    flags: Vec<String>,
    is_probed: bool,
}

impl Server {
    /// Where the scheduler puts it.
    pub fn anywhere() -> Self {
        let spec = json!({"automountServiceAccountToken": false, "dnsPolicy": "Default", "terminationGracePeriodSeconds": 20});
        Self { port: TARGET_PORT, app: "web", spec, flags: Vec::new(), is_probed: true }
    }

    /// On the node with this index.
    pub fn on(node: usize) -> Self {
        Self::anywhere().set("nodeName", format!("n{}", node + 1))
    }

    pub fn app(self, app: &'static str) -> Self {
        Self { app, ..self }
    }

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Tests that share a cluster must each take another port.
    pub fn host_network(self, port: u16) -> Self {
        self.port(port).set("hostNetwork", true)
    }

    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// The kubelet then takes it for ready as soon as it runs.
    pub fn unprobed(self) -> Self {
        Self { is_probed: false, ..self }
    }

    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.spec[field] = value.into();
        self
    }

    /// A Deployment or a DaemonSet of such pods, named as they are labelled, with more of its spec.
    pub fn workload(&self, mut spec: Value) -> Value {
        spec["template"] = self.template();
        spec["selector"] = json!({"matchLabels": {"app": self.app}});
        json!({"metadata": {"name": self.app}, "spec": spec})
    }

    /// A pod's metadata and spec.
    pub fn template(&self) -> Value {
        let port = self.port;
        let variable =
            |(name, path)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let env = [("NAME", "metadata.name"), ("UID", "metadata.uid"), ("IPS", "status.podIPs")];
        let usual = format!("server --name=$(NAME) --uid=$(UID) --addresses=$(IPS) --port={port}");
        let mut container = json!({
            "name": "server",
            "image": images::SERVER,
            "args": usual.split(' ').chain(self.flags.iter().map(String::as_str)).collect::<Value>(),
            "env": env.map(variable),
            "ports": [
                {"name": "tcp", "containerPort": port},
                {"name": "udp", "containerPort": port, "protocol": "UDP"},
            ],
        });
        if self.is_probed {
            container["readinessProbe"] = json!({"tcpSocket": {"port": port}, "periodSeconds": 1});
        }
        let Self { spec, app, .. } = self.clone().set("containers", [container]);
        json!({"metadata": {"labels": {"app": app}}, "spec": spec})
    }
}
