//! An object as it crosses the wire.
//!
//! One object that cannot be parsed would fail every list of its kind, and anyone can write into
//! their own objects' `managedFields` a time that no clock has, or JSON of any depth. So nothing is
//! made of an object here but its name and version.

use std::borrow::Cow;

use kube::{
    api::{ApiResource, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json, value::RawValue};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(from = "RawDocument")]
pub struct Document {
    #[serde(skip)]
    identity: ObjectMeta,
    #[serde(flatten)]
    pub json: Value,
}

#[derive(Deserialize)]
struct RawDocument {
    #[serde(default)]
    metadata: Metadata,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct Metadata {
    #[serde(rename = "managedFields")]
    entries: Option<Vec<ManagedFields>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct ManagedFields {
    manager: Option<String>,
    #[serde(rename = "fieldsV1")]
    fields: Option<Box<RawValue>>,
}

impl From<RawDocument> for Document {
    fn from(RawDocument { metadata, rest }: RawDocument) -> Self {
        let entry = |ManagedFields { manager, fields }| {
            let fields = fields.and_then(|fields| serde_json::from_str::<Value>(fields.get()).ok());
            json!({"manager": manager, "fieldsV1": fields})
        };
        let mut json = Value::Object(rest);
        json["metadata"] = metadata.rest.into();
        json["metadata"]["managedFields"] =
            metadata.entries.into_iter().flatten().map(entry).collect();
        Self::from(json)
    }
}

impl From<Value> for Document {
    fn from(json: Value) -> Self {
        let text = |field| json["metadata"][field].as_str().map(str::to_owned);
        let (name, namespace, resource_version) =
            (text("name"), text("namespace"), text("resourceVersion"));
        let identity = ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() };
        Self { identity, json }
    }
}

impl kube::Resource for Document {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(kind: &ApiResource) -> Cow<'_, str> {
        kind.kind.as_str().into()
    }

    fn group(kind: &ApiResource) -> Cow<'_, str> {
        kind.group.as_str().into()
    }

    fn version(kind: &ApiResource) -> Cow<'_, str> {
        kind.version.as_str().into()
    }

    fn plural(kind: &ApiResource) -> Cow<'_, str> {
        kind.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.identity
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.identity
    }
}
