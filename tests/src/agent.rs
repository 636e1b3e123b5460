//! A node's agent: the real binary, seen only through its command line, its files and its ports.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::{BufReader, Write},
    net::IpAddr,
    os::unix::{net::UnixStream, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Output},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use crate::{
    Config, DIR, Netns, PATIENCE, Service, WAS_COSTLY, items, scaled, wait_for, wait_until,
};

/// The `penstock` that was built with the same profile as this program.
pub fn binary() -> PathBuf {
    let own = env::current_exe().unwrap();
    let found =
        own.ancestors().skip(1).take(2).map(|dir| dir.join("penstock")).find(|path| path.is_file());
    found.expect("the agent is not built; use `cargo xtask`")
}

/// Allocating tables of the default sizes takes a fifth of an agent's start, and the flow GC walks
/// them whole. A scenario's flags override these.
const SMALL_TABLES: [(&str, &str); 5] = [
    ("PENSTOCK_MAX_FRONTENDS", "1024"),
    ("PENSTOCK_MAX_BACKENDS", "4096"),
    ("PENSTOCK_MAX_FLOWS", "65536"),
    ("PENSTOCK_MAX_HALF_OPEN", "16384"),
    ("PENSTOCK_MAX_CLIENTS", "8192"),
];
/// The default ceilings, as flags for a scenario whose Services need more room.
pub const HIGH_CEILINGS: [&str; 2] = ["--max-frontends=131072", "--max-backends=524288"];
static HAS_DEFAULT_TABLES: AtomicBool = AtomicBool::new(false);

/// For a program that shows or measures the agent as it is shipped.
pub fn use_default_tables() {
    HAS_DEFAULT_TABLES.store(true, Ordering::Relaxed);
}

pub struct Agent {
    netns: Netns,
    dir: PathBuf,
    binary: Mutex<PathBuf>,
    flags: Mutex<Vec<String>>,
    kubeconfig: Mutex<Option<PathBuf>>,
    process: Mutex<Option<Child>>,
}

impl Agent {
    pub fn new(netns: Netns, config: &Config) -> Self {
        let dir = PathBuf::from(DIR).join(&netns.name);
        fs::create_dir_all(dir.join("manifests")).unwrap();
        let attach = config.attach.flag();
        let flags = config.flags.iter().chain([&attach]).map(|flag| flag.to_string()).collect();
        Self {
            netns,
            dir,
            binary: binary().into(),
            flags: Mutex::new(flags),
            kubeconfig: Mutex::new(None),
            process: Mutex::new(None),
        }
    }

    pub fn node(&self) -> &str {
        &self.netns.name
    }

    /// In its own directory, which has `manifests`, `state` and `pins`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn flags(&self) -> Vec<String> {
        self.flags.lock().unwrap().clone()
    }

    /// Replaces the flags of the next start, `--attach` among them.
    pub fn set_flags(&self, flags: &[&str]) {
        *self.flags.lock().unwrap() = flags.iter().map(|flag| flag.to_string()).collect();
    }

    /// Has the next start read a cluster instead of files.
    pub fn set_kubeconfig(&self, kubeconfig: &Path) {
        *self.kubeconfig.lock().unwrap() = Some(kubeconfig.into());
    }

    /// Has the next start run another release.
    pub fn set_binary(&self, binary: PathBuf) {
        *self.binary.lock().unwrap() = binary;
    }

    /// Sets this node's directories by the environment, so that flags can override them.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .env("PENSTOCK_NODE_NAME", self.node())
            .env("PENSTOCK_MANIFESTS", self.path("manifests"))
            .env("PENSTOCK_STATE_DIR", self.path("state"))
            .env("PENSTOCK_PIN_DIR", self.path("pins"))
            .env("PENSTOCK_KEY_FILE", format!("{DIR}/key"))
            .envs(SMALL_TABLES.into_iter().filter(|_| !HAS_DEFAULT_TABLES.load(Ordering::Relaxed)))
    }

    /// `penstock` on this node, of the same release as its agent.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.netns.command(&*self.binary.lock().unwrap());
        self.configure(&mut command).args(arguments);
        command
    }

    /// Runs it to its end.
    pub fn penstock(&self, arguments: &[&str]) -> Output {
        WAS_COSTLY.set(true);
        self.command(arguments).output().unwrap()
    }

    /// Whether it succeeds, and what it prints as JSON.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> (bool, Value) {
        let Output { status, stdout, stderr } =
            self.command(arguments).arg("--output=json").output().unwrap();
        let complaint = String::from_utf8_lossy(&stderr);
        (status.success(), serde_json::from_slice(&stdout).expect(&complaint))
    }

    pub fn spawn(&self) {
        let log = File::options().create(true).append(true).open(self.dir.join("log")).unwrap();
        let mut command = self.netns.command(&*self.binary.lock().unwrap());
        // In a group of its own, a Ctrl-C is not its business but the lab's.
        self.configure(&mut command)
            .arg("agent")
            .args(&*self.flags.lock().unwrap())
            .process_group(0);
        if let Some(kubeconfig) = &*self.kubeconfig.lock().unwrap() {
            command.env_remove("PENSTOCK_MANIFESTS").arg("--kubeconfig").arg(kubeconfig);
        }
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        assert!(
            self.process.lock().unwrap().replace(child).is_none(),
            "the agent is running already"
        );
    }

    pub fn start(&self) {
        self.spawn();
        self.wait_for("it to be ready", |status| status["ready"] == true);
    }

    pub fn is_running(&self) -> bool {
        self.process.lock().unwrap().is_some()
    }

    /// That of its process.
    pub fn id(&self) -> u32 {
        self.process.lock().unwrap().as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::SIGTERM);
        let mut child = self.process.lock().unwrap().take().unwrap();
        assert!(wait_for("the agent to stop", || child.try_wait().unwrap()).success());
    }

    pub fn kill(&self) {
        if let Some(mut child) =
            self.process.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).take()
        {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap_or_default()
    }

    /// What `penstock status` prints.
    pub fn describe(&self) -> String {
        String::from_utf8_lossy(&self.penstock(&["status"]).stdout).into()
    }

    /// `null` while the agent does not answer.
    pub fn status(&self) -> Value {
        if let Some(child) = self.process.lock().unwrap().as_mut() {
            assert_eq!(child.try_wait().unwrap(), None, "the agent of {} has ended", self.node());
        }
        // As `penstock status` does. Tests ask so often that starting that would take a CPU.
        let ask = || {
            let mut socket = UnixStream::connect(self.path("state").join("agent.sock")).ok()?;
            socket.set_read_timeout(Some(scaled(PATIENCE))).ok()?;
            socket.write_all(b"status\n").ok()?;
            serde_json::from_reader(BufReader::new(socket)).ok()
        };
        ask().unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, condition: impl Fn(&Value) -> bool) {
        wait_until(&format!("{} to show {what}", self.node()), || condition(&self.status()));
    }

    /// Replaces a file of manifests in one step.
    pub fn write(&self, file: &str, text: &str) {
        let draft = self.dir.join("draft");
        fs::write(&draft, text)
            .and_then(|()| fs::rename(draft, self.path("manifests").join(file)))
            .unwrap();
    }

    pub fn apply(&self, service: &Service) {
        self.write(&service.file(), &service.manifest());
        self.wait_until_serving(service);
    }

    pub(crate) fn wait_until_serving(&self, service: &Service) {
        // Not every field shows in the status. The saved state has them all, and follows the
        // kernel.
        let wanted: Value =
            serde_json::from_str(service.manifest().split("---").nth(1).unwrap()).unwrap();
        let is_wanted = |document: &Value| {
            let served: Value = serde_json::from_str(document.as_str().unwrap()).unwrap();
            served["spec"] == wanted["spec"]
                && served["metadata"]["annotations"] == wanted["metadata"]["annotations"]
        };
        wait_until(&format!("{} to take the Service", self.node()), || {
            let saved = fs::read(self.path("state").join("state.json")).unwrap_or_default();
            items(&serde_json::from_slice::<Value>(&saved).unwrap_or_default()["served"])
                .any(is_wanted)
        });

        let wanted: BTreeSet<_> = service
            .endpoints
            .iter()
            .map(|endpoint| (endpoint.addresses[0].to_string(), endpoint.terminating))
            .collect();
        let listed = |backend: &Value| {
            (backend["address"].as_str().unwrap().to_owned(), backend["state"] == "draining")
        };
        self.wait_for("the Service's backends", |status| {
            frontend(status, service.vips[0]).is_some_and(|frontend| {
                items(&frontend["backends"]).map(listed).collect::<BTreeSet<_>>() == wanted
            })
        });
    }

    pub fn owner(&self, vip: IpAddr) -> Option<String> {
        Some(frontend(&self.status(), vip)?["owner"].as_str()?.into())
    }

    /// How many backends of the TCP frontend at `vip` get new flows.
    pub fn in_rotation(&self, vip: IpAddr) -> usize {
        let status = self.status();
        let backends = frontend(&status, vip).into_iter().flat_map(|it| items(&it["backends"]));
        backends.filter(|backend| backend["in_rotation"] == true).count()
    }

    /// What the status says of a backend of the TCP frontend at `vip`.
    pub fn backend(&self, vip: IpAddr, pod: &Netns) -> Value {
        let address = pod.address_like(vip).to_string();
        let status = self.status();
        let backend = frontend(&status, vip).and_then(|frontend| {
            items(&frontend["backends"]).find(|backend| backend["address"] == *address)
        });
        backend.cloned().unwrap_or_default()
    }

    pub fn http(&self, method: &str, path: &str) -> Option<(u16, String)> {
        self.netns.http(method, path)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The first frontend at `vip`, which is the TCP one.
fn frontend(status: &Value, vip: IpAddr) -> Option<&Value> {
    items(&status["services"])
        .flat_map(|service| items(&service["frontends"]))
        .find(|frontend| frontend["address"] == *vip.to_string())
}
