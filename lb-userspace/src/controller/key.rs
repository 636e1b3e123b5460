//! Makes the cluster key, once. A Helm template would make another at each upgrade.

use std::path::Path;

use anyhow::Result;
use kube::Client;
use tracing::info;

use super::{retry::Retry, secret::Secret};
use crate::{
    api::peer::AgentEndpoint,
    cluster::{KEY_LEN, Key, Keys},
    model::Node,
    source::kubernetes::Failure,
};

const SECRET: &str = "penstock-key";
const ENTRY: &str = "key";

#[derive(Clone)]
pub enum ClusterKey {
    Given(Key),
    InSecret(Box<Secret>),
}

impl ClusterKey {
    pub fn start(client: &Client, namespace: &str, file: Option<&Path>) -> Result<Self> {
        Ok(match file {
            Some(file) => Self::Given(Key::read(file)?),
            None => Self::InSecret(Secret::start(client, namespace, SECRET).into()),
        })
    }

    pub fn get(&self) -> Option<Key> {
        match self {
            Self::Given(key) => Some(key.clone()),
            Self::InSecret(secret) => secret.read().get(ENTRY).map(|key| Key::derive(&key)),
        }
    }

    pub async fn ensure(self) {
        let Self::InSecret(mut secret) = self else { return };
        let mut retry = Retry::default();
        loop {
            retry.after(fill(&secret).await.err());
            retry.or(secret.reflector.changed()).await;
        }
    }
}

/// The keys and the port with which to send an agent a request.
pub struct Keychain {
    key: ClusterKey,
    port: u16,
    keys: Option<Keys>,
}

impl Keychain {
    pub fn new(key: ClusterKey, port: u16) -> Self {
        let keys = key.get().map(Keys::from);
        Self { key, port, keys }
    }

    /// `None` while there is no key.
    pub fn endpoint(&mut self, node: &Node) -> Option<AgentEndpoint> {
        // Agents get a new key only when their kubelets next look at the Secret.
        let is_new = |key: &Key| self.keys.as_ref().is_none_or(|old| old.sending != *key);
        if let Some(new) = self.key.get().filter(is_new) {
            let other = self.keys.take().map_or(new.clone(), |old| old.sending);
            self.keys = Some(Keys { sending: new, other });
        }
        let keys = self.keys.clone()?;
        Some(AgentEndpoint { addresses: node.internal.clone(), port: self.port, keys })
    }
}

async fn fill(secret: &Secret) -> Result<(), Failure> {
    let is_listed = secret.reflector.check()?;
    let contents = secret.read();
    if is_listed && contents.get(ENTRY).is_none() {
        let mut key = [0; KEY_LEN];
        getrandom::fill(&mut key)
            .map_err(|error| Failure::Refused(format!("cannot make a key: {error}")))?;
        contents.write(&[(ENTRY, key)]).await?;
        info!("made the cluster key, in Secret {SECRET}");
    }
    Ok(())
}
