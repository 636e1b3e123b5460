//! As much of an API server's storage as the reconciler relies on: versions, preconditions,
//! finalizers and a log of changes.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde_json::{Value, json};

/// The plural of a kind, and a name. There is one namespace.
pub type Key = (String, String);
pub type Answer = Result<Value, StatusCode>;

#[derive(Default)]
pub struct Store {
    objects: BTreeMap<Key, Value>,
    /// An object's version is the length of this after its last change.
    pub changes: Vec<Change>,
}

pub struct Change {
    pub key: Key,
    /// `ADDED`, `MODIFIED` or `DELETED`.
    pub verb: &'static str,
    pub object: Value,
}

impl Store {
    pub fn list(&self, plural: &str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |((kind, _), _)| kind == plural).map(|(_, object)| object)
    }

    pub fn get(&self, key: &Key) -> Answer {
        self.objects.get(key).cloned().ok_or(StatusCode::NOT_FOUND)
    }

    pub fn create(&mut self, plural: &str, mut object: Value) -> Answer {
        let key = (plural.into(), object["metadata"]["name"].as_str().unwrap().into());
        if self.objects.contains_key(&key) {
            return Err(StatusCode::CONFLICT);
        }
        object["metadata"]["uid"] = self.changes.len().to_string().into();
        Ok(self.record(key, "ADDED", object))
    }

    pub fn patch(&mut self, key: Key, patch: &Value) -> Answer {
        let mut object = self.get_at(&key, &patch["metadata"]["resourceVersion"])?;
        json_patch::merge(&mut object, patch);
        let metadata = &object["metadata"];
        let is_held =
            metadata["deletionTimestamp"].is_null() || !metadata["finalizers"][0].is_null();
        Ok(self.record(key, if is_held { "MODIFIED" } else { "DELETED" }, object))
    }

    /// An object with a finalizer is only marked, as of `time`.
    pub fn delete(&mut self, key: Key, version: &Value, time: &str) -> Answer {
        self.get_at(&key, version)?;
        self.patch(key, &json!({"metadata": {"deletionTimestamp": time}}))
    }

    fn get_at(&self, key: &Key, version: &Value) -> Answer {
        let object = self.get(key)?;
        let is_current = version.is_null() || object["metadata"]["resourceVersion"] == *version;
        if is_current { Ok(object) } else { Err(StatusCode::CONFLICT) }
    }

    fn record(&mut self, key: Key, verb: &'static str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        if verb == "DELETED" {
            self.objects.remove(&key);
        } else {
            self.objects.insert(key.clone(), object.clone());
        }
        self.changes.push(Change { key, verb, object: object.clone() });
        object
    }
}
