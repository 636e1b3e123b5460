//! Makes the cluster key, once. A Helm template would make another at each upgrade.

use anyhow::Result;
use kube::Client;
use tracing::info;

use super::{Options, retry::Retry, secret::Secret};
use crate::{
    api::peer::AgentEndpoint,
    cluster::{KEY_LEN, Key, Keys},
    model::Node,
    source::kubernetes::Failure,
};

const SECRET: &str = "penstock-key";
const ENTRY: &str = "key";

/// The keys and the port with which to send an agent a request.
#[derive(Clone)]
pub struct Keychain {
    /// `None` if the key is given in a file.
    secret: Option<Secret>,
    port: u16,
    keys: Option<Keys>,
}

impl Keychain {
    pub fn start(client: &Client, namespace: &str, options: &Options) -> Result<Self> {
        let given = options.key_file.as_deref().map(Key::read).transpose()?;
        let secret = given.is_none().then(|| Secret::start(client, namespace, SECRET));
        Ok(Self { secret, port: options.membership_port, keys: given.map(Keys::from) })
    }

    /// A copy that begins with the key that the Secret has now.
    pub fn current(&self) -> Self {
        Self { keys: self.in_secret().map(Keys::from).or(self.keys.clone()), ..self.clone() }
    }

    fn in_secret(&self) -> Option<Key> {
        self.secret.as_ref()?.read().get(ENTRY).map(|key| Key::derive(&key))
    }

    /// `None` while there is no key.
    pub fn endpoint(&mut self, node: &Node) -> Option<AgentEndpoint> {
        // Agents get a new key only when their kubelets next look at the Secret.
        let is_new = |key: &Key| self.keys.as_ref().is_none_or(|old| old.sending != *key);
        if let Some(new) = self.in_secret().filter(is_new) {
            let other = self.keys.take().map_or(new.clone(), |old| old.sending);
            self.keys = Some(Keys { sending: new, other });
        }
        let keys = self.keys.clone()?;
        Some(AgentEndpoint { addresses: node.internal.clone(), port: self.port, keys })
    }

    pub async fn keep_secret_filled(self) {
        let Some(mut secret) = self.secret else { return };
        let mut retry = Retry::default();
        loop {
            retry.after(fill(&secret).await.err());
            retry.or(secret.reflector.changed()).await;
        }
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
