//! Starts the HTTP pools' listener once a Service needs it, and keeps it informed.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::reconcile::Agent;
pub use crate::proxy::Options;
use crate::{
    cluster::Key,
    plan::{Cluster, Listener},
    proxy::{Proxy, Secrets, SessionReplicas},
};

/// What a node with no cluster key makes its cookies from.
pub const SECRET: &str = "cookie.key";

pub struct Pools {
    options: Options,
    state_dir: PathBuf,
    /// It stays once it has started.
    pub running: Option<(Proxy, Listener)>,
    lone_secrets: Option<Secrets>,
}

impl Pools {
    pub fn new(options: &Options, state_dir: &Path) -> Self {
        Self {
            options: options.clone(),
            state_dir: state_dir.into(),
            running: None,
            lone_secrets: None,
        }
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.running.as_ref().map(|(proxy, _)| proxy)
    }

    pub fn listener(&self) -> Option<Listener> {
        self.running.as_ref().map(|&(_, listener)| listener)
    }

    /// The result ends when the requests in flight have. Peers must be told meanwhile.
    pub fn leave(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let (proxy, listener) = self.running.as_mut()?;
        listener.is_leaving = true;
        Some(proxy.finish())
    }

    fn lone_secrets(&mut self) -> Result<Secrets> {
        if let Some(secrets) = &self.lone_secrets {
            return Ok(secrets.clone());
        }
        let secrets = Secrets::load_or_create(&self.state_dir.join(SECRET))?;
        Ok(self.lone_secrets.insert(secrets).clone())
    }
}

impl Agent {
    fn secrets(&mut self) -> Result<Secrets> {
        match self.membership.key_file.keys() {
            Some(keys) => Ok(Secrets(keys.both().map(Key::for_http))),
            None => self.pools.lone_secrets(),
        }
    }

    pub(super) fn start_listener(&mut self) -> Result<()> {
        if self.pools.running.is_none() && self.services.has_an_http_pool() {
            let (secrets, run) = (self.secrets()?, getrandom::u32()?);
            let options = &self.pools.options;
            let proxy = Proxy::start(options, self.datapath.origins(), secrets)?;
            self.pools.running =
                Some((proxy, Listener { port: options.http_port, run, is_leaving: false }));
        }
        Ok(())
    }

    pub(super) fn introduce_listener(&mut self) {
        if self.pools.running.is_some()
            && let Ok(secrets) = self.secrets()
            && let Some((proxy, _)) = &mut self.pools.running
        {
            proxy.set_replicas(keepers(&self.state.cluster), secrets);
        }
    }
}

fn keepers(cluster: &Cluster) -> SessionReplicas {
    let own = &cluster.nodes[&cluster.this].node.internal;
    let is_in_reach = |address: &&IpAddr| own.iter().any(|it| it.is_ipv4() == address.is_ipv4());
    let mut keepers = SessionReplicas::default();
    for (name, view) in &cluster.nodes {
        if let Some(Listener { port, run, is_leaving: false }) = view.live_listener() {
            let address =
                view.node.internal.iter().find(is_in_reach).filter(|_| *name != cluster.this);
            keepers.add(name, run, address.map(|&address| SocketAddr::new(address, port)));
        }
    }
    keepers
}
