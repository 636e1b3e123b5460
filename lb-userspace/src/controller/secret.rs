//! A Secret that the controller fills.
//!
//! The chart makes it, empty: permission to create Secrets cannot be limited to one name.

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1 as api;
use kube::Client;
use serde_json::{Value, json};

use crate::{
    model::Name,
    source::kubernetes::{Failure, Reflector, Resource},
};

#[derive(Clone)]
pub struct Secret {
    pub mirror: Reflector<Value>,
    name: Name,
}

/// A Secret at one moment.
pub struct Contents<'a> {
    secret: &'a Secret,
    /// `None` if it does not exist.
    version: Option<String>,
    data: Value,
}

impl Secret {
    pub fn start(client: &Client, namespace: &str, name: &str) -> Self {
        let name = Name::new(namespace, name);
        Self { mirror: Reflector::start(Resource::of::<api::Secret>(client).named(&name)), name }
    }

    pub fn read(&self) -> Contents<'_> {
        let current = self.mirror.get(&self.name);
        let (version, mut document) =
            current.map_or((None, Value::Null), |current| (Some(current.version), current.value));
        Contents { secret: self, version, data: document["data"].take() }
    }
}

impl Contents<'_> {
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.data[key].as_str()?).ok()
    }

    /// Fails if the Secret has changed since it was read.
    pub async fn write(&self, entries: &[(&str, &[u8])]) -> Result<(), Failure> {
        let data: Value =
            entries.iter().map(|&(key, value)| (key, BASE64_STANDARD.encode(value))).collect();
        let Secret { mirror, name } = self.secret;
        mirror.upsert(name, self.version.as_deref(), json!({"data": data})).await
    }
}
