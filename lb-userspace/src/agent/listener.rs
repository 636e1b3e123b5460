//! Starts the HTTP pools' listener once a Service needs it, and keeps it informed.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{
    api::status::Status,
    cluster::{Key, Keys},
    dataplane::bpf::Origins,
    plan::{Cluster, DesiredState, Listener},
    proxy::{Options, Proxy, Secrets, SessionReplicas},
};

/// What a node with no cluster key makes its cookies from.
pub const SECRET: &str = "cookie.key";

pub struct HttpListener {
    options: Options,
    secret_file: PathBuf,
    lone_secrets: Option<Secrets>,
    /// It stays once it has started.
    running: Option<(Proxy, Listener)>,
}

impl HttpListener {
    pub fn new(options: &Options, state_dir: &Path) -> Self {
        let (options, secret_file) = (options.clone(), state_dir.join(SECRET));
        Self { options, secret_file, lone_secrets: None, running: None }
    }

    pub fn start(&mut self, keys: Option<&Keys>, origins: Origins) -> Result<Listener> {
        let (secrets, run) = (self.secrets(keys)?, getrandom::u32()?);
        let proxy = Proxy::start(&self.options, origins, secrets)?;
        let listener = Listener { port: self.options.http_port, run, is_leaving: false };
        Ok(self.running.insert((proxy, listener)).1)
    }

    pub fn set_plans(&mut self, desired: &DesiredState) {
        self.running.iter_mut().for_each(|(proxy, _)| proxy.set_plans(&desired.http));
    }

    pub fn set_cluster(&mut self, cluster: &Cluster, keys: Option<&Keys>) {
        if self.running.is_some()
            && let Ok(secrets) = self.secrets(keys)
            && let Some((proxy, _)) = &mut self.running
        {
            proxy.set_replicas(replicas(cluster), secrets);
        }
    }

    /// Returns what peers are to be told, and a future that ends when the requests in flight have.
    pub fn leave(&self) -> Option<(Listener, impl Future<Output = ()> + use<>)> {
        let (proxy, listener) = self.running.as_ref()?;
        Some((Listener { is_leaving: true, ..*listener }, proxy.finish()))
    }

    pub fn report(&self, status: &mut Status) {
        let Some((proxy, _)) = &self.running else { return };
        status.http = Some(proxy.status());
        for it in status.services.iter_mut().flat_map(|service| &mut service.frontends) {
            let requests = proxy.requests(it.frontend);
            for backend in &mut it.backends {
                backend.http_requests = requests.get(&backend.socket()).copied();
                // The flows that are counted end at the listeners.
                backend.connections.take_if(|_| backend.http_requests.is_some());
            }
        }
    }

    fn secrets(&mut self, keys: Option<&Keys>) -> Result<Secrets> {
        Ok(match (keys, &self.lone_secrets) {
            (Some(keys), _) => Secrets(keys.both().map(Key::for_http)),
            (None, Some(secrets)) => secrets.clone(),
            (None, None) => {
                self.lone_secrets.insert(Secrets::load_or_create(&self.secret_file)?).clone()
            }
        })
    }
}

fn replicas(cluster: &Cluster) -> SessionReplicas {
    let own = &cluster.nodes[&cluster.this].node.internal;
    let is_in_reach = |address: &&IpAddr| own.iter().any(|it| it.is_ipv4() == address.is_ipv4());
    let mut replicas = SessionReplicas::default();
    for (name, view) in &cluster.nodes {
        if let Some(Listener { port, run, is_leaving: false }) = view.live_listener() {
            let address =
                view.node.internal.iter().find(is_in_reach).filter(|_| *name != cluster.this);
            replicas.add(name, run, address.map(|&address| SocketAddr::new(address, port)));
        }
    }
    replicas
}
