//! etcd and the API server, on a host of their own at the lab's switch.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ClientConfig, pki_types::CertificateDer};
use serde_json::{Value, json};

use super::{Controller, Daemon, POOLS, api, program};
use crate::{DIR, Lab, Netns, WAS_COSTLY, binary, insist, manifests, netns::attempt, wait_until};

/// All are administrators. They have names so that their requests can be told apart.
pub const USERS: [&str; 4] = ["admin", "agent", "controller", "rival"];

/// Has a Go program collect garbage less often. It halves the API server's CPU time at the start.
pub(super) const LAZY_GC: [(&str, &str); 1] = [("GOGC", "400")];

pub(super) const ADDRESS: &str = "192.0.2.5";
pub(super) const API_PORT: u16 = 6443;
const SERVICE_RANGES: &str = "10.96.0.0/16,fd96::/112";
/// The first of those, at which pods find the API server.
const SERVICE_ADDRESS: &str = "10.96.0.1";

/// An API server with nothing around it: no kubelet runs a pod, and no controller makes an
/// EndpointSlice or finishes the deletion of a namespace.
///
/// Its programs die with the thread that started them.
pub struct ControlPlane {
    pub netns: Netns,
    pub(super) tls: Arc<ClientConfig>,
    flags: &'static [&'static str],
    api: Mutex<Option<Daemon>>,
    _etcd: Daemon,
    binary: Mutex<PathBuf>,
    controllers_started: AtomicUsize,
}

impl ControlPlane {
    pub fn start(lab: &Lab) -> Self {
        // Otherwise no pod can be created: it is the controller manager that makes the accounts.
        Self::start_with(lab, &["--disable-admission-plugins=ServiceAccount"])
    }

    pub(super) fn start_with(lab: &Lab, flags: &'static [&'static str]) -> Self {
        let netns = lab.add_host("control", ADDRESS, "2001:db8::5");
        fs::create_dir(file("")).unwrap();
        let tls = api::tls(write_certificates());
        write_users();
        write_audit_policy();
        let mut etcd = netns.command(program("etcd"));
        etcd.envs(LAZY_GC).current_dir(file("")).args(["--logger=zap", "--log-level=warn"]);
        // Its default is to wait a second before it elects itself.
        etcd.args(["--heartbeat-interval=20", "--election-timeout=100"]);
        etcd.arg("--listen-client-urls=http://127.0.0.1:2379");
        etcd.arg("--advertise-client-urls=http://127.0.0.1:2379");
        etcd.arg("--listen-peer-urls=http://127.0.0.1:2380");
        let etcd = Daemon::spawn(&mut etcd, file("etcd.log"), 3);
        wait_until("etcd to listen", || {
            netns.enter(|| std::net::TcpStream::connect("127.0.0.1:2379")).is_ok()
        });
        let plane = Self {
            netns,
            tls,
            flags,
            api: Mutex::default(),
            _etcd: etcd,
            binary: binary().into(),
            controllers_started: AtomicUsize::new(0),
        };
        plane.start_api();
        plane
    }

    /// Starts the API server again after [`Self::stop_api`], and waits until it is ready.
    pub fn start_api(&self) {
        let mut command = self.netns.command(program("kube-apiserver"));
        command.current_dir(file("")).args(self.flags).args([
            "--etcd-servers=http://127.0.0.1:2379",
            &format!("--advertise-address={ADDRESS}"),
            &format!("--secure-port={API_PORT}"),
            &format!("--service-cluster-ip-range={SERVICE_RANGES}"),
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--audit-policy-file=audit-policy.json",
            "--audit-log-path=audit.log",
            // This host has no kube-proxy and no DNS.
            "--enable-aggregator-routing",
            "--kubelet-preferred-address-types=InternalIP",
        ]);
        command.envs(LAZY_GC);
        let api = Daemon::spawn(&mut command, file("api.log"), 5);
        let answers = |path| self.request("GET", path, &Value::Null).is_ok_and(|it| it.0 == 200);
        insist("the API server to be ready", || {
            assert!(api.is_running(), "the API server has ended");
            answers("/readyz") && answers("/api/v1/namespaces/default/services/kubernetes")
        });
        assert!(self.api.lock().unwrap().replace(api).is_none(), "it was running already");
    }

    /// Kills the API server. etcd keeps its data.
    pub fn stop_api(&self) {
        self.api.lock().unwrap().take().expect("the API server is not running");
    }

    /// The administrator's. It works from every host of the lab.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_for("admin")
    }

    /// That of one of [`USERS`].
    pub fn kubeconfig_for(&self, user: &str) -> PathBuf {
        assert!(USERS.contains(&user), "there is no user {user}");
        file(&format!("{user}.kubeconfig"))
    }

    /// `kubectl` or `helm`, as the administrator.
    pub fn client(&self, name: &str) -> Command {
        let mut command = self.netns.command(program(name));
        // They keep caches at home.
        command.env("KUBECONFIG", self.kubeconfig()).env("HOME", file("")).envs(LAZY_GC);
        command
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.try_kubectl(arguments).unwrap()
    }

    /// What kubectl prints, or its complaint.
    pub fn try_kubectl(&self, arguments: &[&str]) -> Result<String, String> {
        attempt(self.client("kubectl").args(arguments), "")
    }

    /// `kubectl apply`, of YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifests: impl ToString) {
        self.try_apply(manifests).unwrap();
    }

    pub fn try_apply(&self, manifests: impl ToString) -> Result<String, String> {
        attempt(self.client("kubectl").args(["apply", "--filename=-"]), &manifests.to_string())
    }

    /// Has another release define the kinds and be the controller, from now on.
    pub fn set_binary(&self, binary: &Path) {
        *self.binary.lock().unwrap() = binary.into();
    }

    /// Applies what `penstock crds` prints.
    pub fn define_kinds(&self) {
        let crds = Command::new(&*self.binary.lock().unwrap()).arg("crds").output().unwrap().stdout;
        self.apply(String::from_utf8(crds).unwrap());
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
    }

    pub fn add_pool(&self, name: &str, spec: Value) {
        self.create(POOLS, manifests::pool(name, spec));
    }

    /// How many requests a user or a service account has made. The administrator's are not kept.
    pub fn requests_by(&self, user: &str) -> usize {
        self.audit(user).iter().filter(|event| event["stage"] == "RequestReceived").count()
    }

    /// The audit log's events for a user: one as each request arrives, and one as it ends.
    pub fn audit(&self, user: &str) -> Vec<Value> {
        WAS_COSTLY.set(true);
        let log = fs::read_to_string(file("audit.log")).unwrap_or_default();
        // The last line may be half written.
        (log.lines().filter(|line| line.contains(user)))
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|event| event["user"]["username"] == user)
            .collect()
    }

    /// Starts `penstock controller` on this host, as the user `controller`.
    pub fn controller(&self, flags: &[&str]) -> Controller {
        self.controller_by(&self.kubeconfig_for("controller"), flags)
    }

    pub fn controller_by(&self, kubeconfig: &Path, flags: &[&str]) -> Controller {
        let number = self.controllers_started.fetch_add(1, Ordering::Relaxed) + 1;
        let mut command = self.netns.command(&*self.binary.lock().unwrap());
        command.args(["controller", "--kubeconfig"]).arg(kubeconfig);
        Daemon::spawn(command.args(flags), file(&format!("controller-{number}.log")), 200)
    }
}

/// A file of the control plane's host.
pub(super) fn file(name: &str) -> PathBuf {
    Path::new(DIR).join("control").join(name)
}

/// Returns the authority's certificate.
fn write_certificates() -> CertificateDer<'static> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "the lab");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let server = CertificateParams::new([ADDRESS, SERVICE_ADDRESS].map(String::from)).unwrap();
    fs::write(file("ca.crt"), authority.pem()).unwrap();
    fs::write(file("server.crt"), server.signed_by(&key, &authority).unwrap().pem()).unwrap();
    fs::write(file("server.key"), key.serialize_pem()).unwrap();
    authority.der().clone()
}

/// A user's token is its name: nothing outside the lab can reach the server.
fn write_users() {
    let tokens = USERS.map(|user| format!("{user},{user},{user},system:masters\n"));
    fs::write(file("tokens.csv"), tokens.concat()).unwrap();
    for user in USERS {
        let server = format!("https://{ADDRESS}:{API_PORT}");
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": file("ca.crt")}}],
            "users": [{"name": user, "user": {"token": user}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        });
        fs::write(file(&format!("{user}.kubeconfig")), format!("{kubeconfig:#}")).unwrap();
    }
}

fn write_audit_policy() {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted"],
        "rules": [{"level": "None", "users": ["admin", "system:apiserver"]}, {"level": "Metadata"}],
    });
    fs::write(file("audit-policy.json"), policy.to_string()).unwrap();
}
