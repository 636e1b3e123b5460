//! Runs containerd, a kubelet and kube-proxy on one of the lab's nodes. `node.sh` confines them.

use std::{
    fs::{self, File},
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
};

use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use super::{KubeProxy, Shape, control_plane, daemon::show, images, program};
use crate::{Cni, DIR, Node};

/// Where distributions put them.
const CNI_PLUGINS: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];

/// Dropping it ends the node's pods, and waits until nothing of them is left.
pub struct Machine {
    fence: Child,
    dir: PathBuf,
}

impl Machine {
    pub fn boot(node: &Node, number: usize, shape: &Shape) -> Self {
        let dir = Path::new(DIR).join(node.name());
        let write = |file: &str, text: String| fs::write(dir.join(file), text).unwrap();
        for name in ["cni", "bpf"] {
            fs::create_dir(dir.join(name)).unwrap();
        }
        write("node.sh", include_str!("node.sh").into());
        write("containerd.toml", containerd(&dir));
        write("cni/lab.conflist", cni(number, shape.cni).to_string());
        write("kubelet.json", kubelet().to_string());
        if let Some(mode) = shape.kube_proxy {
            write("kube-proxy.json", kube_proxy(node, mode).to_string());
        }
        mount(Some("bpf"), &dir.join("bpf"), Some("bpf"), MsFlags::empty(), None::<&str>).unwrap();
        // So that `Agent` finds the agent in the pod as it would one of its own.
        symlink("var/lib/penstock", node.agent.path("state")).unwrap();

        let (log, [v4, v6]) = (File::create(dir.join("node.log")).unwrap(), node.addresses);
        // Not `Netns::command`: this must outlive a killed test, to tidy up after it.
        let fence = Command::new("nsenter")
            .arg(format!("--net={}", node.path()))
            .args(["sh", "node.sh", "fence", node.name(), &format!("{v4},{v6}")])
            .arg(program("kubelet").ancestors().nth(2).unwrap())
            .envs(control_plane::LAZY_GC)
            .current_dir(&dir)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        Self { fence, dir }
    }

    /// Prints what the containers of Penstock's pods have logged.
    pub fn show_penstock_logs(&self) {
        let entries = |dir: PathBuf| {
            fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let pods = entries(self.dir.join("var/log/pods"));
        let ours = pods.filter(|pod| pod.to_string_lossy().contains("_penstock-"));
        for log in ours.flat_map(entries).flat_map(entries) {
            show(&log.to_string_lossy(), &fs::read_to_string(&log).unwrap_or_default(), 25);
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() {
            for log in ["node.log", "kubelet.log", "kube-proxy.log"].map(|log| self.dir.join(log)) {
                show(&log.to_string_lossy(), &fs::read_to_string(&log).unwrap_or_default(), 5);
            }
            self.show_penstock_logs();
        }
        // This closes its input first.
        let _ = self.fence.wait();
    }
}

fn containerd(dir: &Path) -> String {
    let plugins = CNI_PLUGINS.into_iter().find(|dir| Path::new(dir).join("ptp").exists());
    format!(
        r#"version = 2
        # It would make a directory in /opt.
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = {sandbox:?}
        restrict_oom_score_adj = true
        # It would load a profile into the machine's kernel.
        disable_apparmor = true
        cni = {{ bin_dir = {plugins:?}, conf_dir = {cni:?} }}"#,
        sandbox = images::SANDBOX,
        plugins = plugins.expect("the CNI plugins are not installed; use `cargo xtask`"),
        cni = dir.join("cni"),
    )
}

/// The lab has already routed each node's range to it, and masquerades what leaves the cluster.
fn cni(number: usize, cni: Cni) -> Value {
    let mut plugin = match cni {
        Cni::Bridged => json!({"type": "bridge", "isGateway": true, "hairpinMode": true}),
        Cni::Routed => json!({"type": "ptp"}),
    };
    plugin["ipam"] = json!({
        "type": "host-local",
        "ranges": [[{"subnet": format!("10.244.{number}.0/24")}], [{"subnet": format!("fd00:{number}::/64")}]],
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    });
    json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [plugin]})
}

fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs", "cgroupsPerQOS": false, "enforceNodeAllocatable": [],
        "failSwapOn": false, "oomScoreAdj": 0, "resolvConf": "",
        "localStorageCapacityIsolation": false, "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    })
}

fn kube_proxy(node: &Node, mode: KubeProxy) -> Value {
    json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": control_plane::file("admin.kubeconfig")},
        "hostnameOverride": node.name(),
        "mode": format!("{mode:?}").to_lowercase(),
        "clusterCIDR": "10.244.0.0/16,fd00::/16",
        "oomScoreAdj": 0,
        // The size of conntrack's table is the machine's setting.
        "conntrack": {"maxPerCore": 0},
    })
}
