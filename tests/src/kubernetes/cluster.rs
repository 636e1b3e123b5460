//! A whole cluster on the lab's nodes, and Penstock installed in it as a user would.

use std::{
    fs::File,
    ops::Deref,
    sync::{LazyLock, atomic::AtomicU8, mpsc},
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;
use xtask::exit;

use super::{ControlPlane, Daemon, control_plane, images, node::Machine, program};
use crate::{
    Agent, Attach, Cni, Config, Lab, exclusive::leave_the_pool, items, netns::attempt, wait_until,
};

/// The repository's `deploy/`.
pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeProxy {
    Iptables,
    Nftables,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub nodes: u8,
    pub cni: Cni,
    pub kube_proxy: Option<KubeProxy>,
    pub attach: Attach,
    /// The namespace for Penstock.
    pub system: &'static str,
    /// Whether the nodes have [`BIRD_IMAGE`](super::BIRD_IMAGE).
    pub has_bird: bool,
}

impl Default for Shape {
    fn default() -> Self {
        let kube_proxy = Some(KubeProxy::Iptables);
        Self {
            nodes: 3,
            cni: Cni::Bridged,
            kube_proxy,
            attach: Attach::Native,
            system: "penstock-system",
            has_bird: false,
        }
    }
}

/// It has all the methods of its [`ControlPlane`], and dies with the thread that started it.
pub struct Cluster {
    // In the order in which they stop.
    machines: Vec<Machine>,
    _controllers: [Daemon; 2],
    plane: ControlPlane,
    pub lab: Lab,
    pub shape: Shape,
    /// The lab's mount namespace and its empty network namespace.
    home: [File; 2],
    pub(super) namespaces_made: AtomicU8,
}

impl Cluster {
    /// One of the default shape with Penstock in it, for all tests that keep to a [`Namespace`] of
    /// their own. The calling thread moves into its lab.
    ///
    /// [`Namespace`]: super::Namespace
    pub fn shared() -> &'static Self {
        leave_the_pool(exit::RUN_IN_SHARED_CLUSTER);
        static SHARED: LazyLock<&Cluster> = LazyLock::new(|| {
            let (sender, receiver) = mpsc::channel();
            thread::spawn(move || {
                let mut cluster = Cluster::with_penstock(Shape::default());
                // It never ends, so a lab that wants to be alone cannot wait for that.
                cluster.lab.turn = None;
                sender.send(&*Box::leak(cluster.into())).unwrap();
                loop {
                    thread::park();
                }
            });
            receiver.recv().expect("the shared cluster did not start")
        });
        // A thread that shares its working directory with others cannot change its mounts.
        unshare(CloneFlags::CLONE_FS).unwrap();
        SHARED.home.iter().for_each(|namespace| setns(namespace, CloneFlags::empty()).unwrap());
        &SHARED
    }

    pub fn with_penstock(shape: Shape) -> Self {
        let cluster = Self::start(shape);
        cluster.install(&[]);
        cluster
    }

    /// Kubernetes alone, with its nodes Ready.
    pub fn start(shape: Shape) -> Self {
        // With routed pods the lab makes no bridge, and so leaves that to the real plugin.
        let lab = Lab::wire(Config { nodes: shape.nodes, cni: Cni::Routed, ..shape.attach.into() });
        images::write(shape.has_bird);
        let plane = ControlPlane::start_with(&lab, &[]);
        let manager = [
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=server.key",
            "--flex-volume-plugin-dir=plugins",
        ];
        let cluster = Self {
            _controllers: [
                start_controller(&plane, "kube-controller-manager", &manager),
                start_controller(&plane, "kube-scheduler", &[]),
            ],
            machines: (lab.nodes.iter().zip(1..))
                .map(|(node, number)| Machine::boot(node, number, &shape))
                .collect(),
            home: ["mnt", "net"]
                .map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap()),
            namespaces_made: AtomicU8::new(0),
            plane,
            lab,
            shape,
        };
        wait_until("the nodes to be Ready", || {
            let takes_pods =
                |node: &&Value| holds(node, "Ready") && node["spec"]["taints"].is_null();
            cluster.list("/api/v1/nodes").iter().filter(takes_pods).count()
                == cluster.machines.len()
        });
        cluster
    }

    /// Installs the chart or upgrades it, with these `KEY=VALUE`s, and waits until it works.
    pub fn install(&self, values: &[&str]) {
        let chart = format!("{DEPLOY}/chart");
        let attach = format!("agent.attach={:?}", self.shape.attach).to_lowercase();
        let api_server = format!("apiServer.host={}", control_plane::ADDRESS);
        let mut arguments = vec!["upgrade", "--install", "penstock", &chart, "--create-namespace"];
        arguments.extend(["--set", &attach]);
        if self.shape.kube_proxy.is_none() {
            arguments.extend(["--set", &api_server]);
        }
        arguments.extend(values.iter().flat_map(|value| ["--set", value]));
        self.helm(&arguments);
        self.wait_for_penstock();
    }

    #[track_caller]
    pub fn helm(&self, arguments: &[&str]) -> String {
        attempt(self.client("helm").args(["--namespace", self.shape.system]).args(arguments), "")
            .unwrap()
    }

    /// Waits until Penstock's pods are current and ready, and its agents see each other.
    pub fn wait_for_penstock(&self) {
        let apps = format!("/apis/apps/v1/namespaces/{}", self.shape.system);
        self.wait_for_rollout(&format!("{apps}/deployments/penstock-controller"));
        self.wait_for_rollout(&format!("{apps}/daemonsets/penstock-agent"));
        for agent in self.agents() {
            agent.wait_for("all its peers", |status| {
                let is_up = |peer: &&Value| peer["alive"] == true && peer["agent_alive"] == true;
                items(&status["peers"]).filter(is_up).count() == self.machines.len() - 1
            });
        }
    }

    /// Waits until a Deployment or a DaemonSet has only current pods, and all are available.
    #[track_caller]
    pub fn wait_for_rollout(&self, path: &str) {
        let progress = || {
            let object = self.get(path).unwrap();
            let status = &object["status"];
            let count = |field: &str| status[field].as_u64().unwrap_or(0);
            let (wanted, counts) = match object["spec"]["replicas"].as_u64() {
                Some(wanted) => (wanted, ["replicas", "updatedReplicas", "availableReplicas"]),
                None => (
                    self.machines.len() as u64,
                    ["currentNumberScheduled", "updatedNumberScheduled", "numberAvailable"],
                ),
            };
            let is_current = status["observedGeneration"] == object["metadata"]["generation"];
            (is_current && counts.map(count) == [wanted; 3], status.clone())
        };
        // Pods take their turns, so the deadline is for each step.
        while let (false, before) = progress() {
            wait_until(&format!("{path} to get beyond {before}"), || progress().1 != before);
        }
    }

    /// The agents in the pods. Only their status and their metrics can be asked for.
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.lab.nodes.iter().map(|node| &node.agent)
    }

    /// Fails if the roles of these of Penstock's components have not allowed a request of theirs.
    #[track_caller]
    pub fn assert_roles_suffice(&self, components: &[&str]) {
        for component in components {
            let events = self.audit(&format!(
                "system:serviceaccount:{}:penstock-{component}",
                self.shape.system
            ));
            let forbidden: Vec<_> = (events.iter())
                .filter(|event| event["annotations"]["authorization.k8s.io/decision"] == "forbid")
                .map(|event| format!("{} {}", event["verb"], event["requestURI"]))
                .collect();
            assert!(!events.is_empty() && forbidden.is_empty(), "{component}: {forbidden:#?}");
        }
    }

    /// Prints what helps to explain a failure in a namespace.
    pub(super) fn show(&self, namespace: &str) {
        eprintln!("──── {namespace} ────");
        for what in
            ["pods,services,endpointslices --output=wide", "events --field-selector=type=Warning"]
        {
            let line = format!("get {what} --namespace={namespace}");
            let listing = self.try_kubectl(&line.split(' ').collect::<Vec<_>>());
            eprintln!("{}", listing.unwrap_or_else(|error| error));
        }
    }

    pub(super) fn show_penstock(&self) {
        self.machines.iter().for_each(Machine::show_penstock_logs);
        self.agents().for_each(|agent| eprintln!("{}", agent.describe()));
    }
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            self.show(self.shape.system);
        }
    }
}

/// Whether an object's condition of this type is true.
pub fn holds(object: &Value, condition: &str) -> bool {
    items(&object["status"]["conditions"])
        .any(|found| found["type"] == condition && found["status"] == "True")
}

fn start_controller(plane: &ControlPlane, name: &str, flags: &[&str]) -> Daemon {
    let mut command = plane.netns.command(program(name));
    command.envs(control_plane::LAZY_GC).current_dir(control_plane::file("")).args(flags);
    command.args(["--kubeconfig=admin.kubeconfig", "--leader-elect=false", "--secure-port=0"]);
    Daemon::spawn(&mut command, control_plane::file(&format!("{name}.log")), 3)
}
