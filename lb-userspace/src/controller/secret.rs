//! A Secret that the controller fills.
//!
//! The chart makes it, empty: permission to create Secrets cannot be limited to one name.

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1 as api;
use kube::Client;
use serde_json::{Value, json};

use crate::{
    model::Name,
    source::kubernetes::{Failure, Reflector, Resource, Versioned},
};

#[derive(Clone)]
pub struct Secret {
    pub reflector: Reflector<Value>,
    name: Name,
}

/// A Secret at one moment.
pub struct Contents<'a> {
    secret: &'a Secret,
    /// `None` if it does not exist.
    current: Option<Versioned<Value>>,
}

impl Secret {
    pub fn start(client: &Client, namespace: &str, name: &str) -> Self {
        let name = Name::new(namespace, name);
        Self { reflector: Reflector::start(Resource::of::<api::Secret>(client).named(&name)), name }
    }

    pub fn read(&self) -> Contents<'_> {
        Contents { secret: self, current: self.reflector.get(&self.name) }
    }
}

impl Contents<'_> {
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.current.as_ref()?.value["data"][key].as_str()?).ok()
    }

    /// Fails if the Secret has changed since it was read.
    pub async fn write(&self, entries: &[(&str, impl AsRef<[u8]>)]) -> Result<(), Failure> {
        let data: Value =
            entries.iter().map(|(key, value)| (*key, BASE64_STANDARD.encode(value))).collect();
        let Secret { reflector, name } = self.secret;
        let version = self.current.as_ref().map(|current| &*current.version);
        reflector.upsert(name, version, json!({"data": data})).await
    }
}
