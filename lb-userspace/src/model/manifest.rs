//! Turns a document into an [`Object`], or says why it is none of ours or cannot be used.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned, ser::Error};
use serde_json::{Map, Value, json, value::RawValue};

use super::{
    AddressPool, EndpointSlice, Id, Invalid, Kind, Name, Node, Object, Reservation, SecurityGroup,
    Service,
};

pub const CLASS: &str = "penstock.dev/lb";

/// An object, and the document that it can be read from again.
#[derive(Clone, Debug, derive_more::PartialEq)]
pub struct Manifest {
    pub id: Id,
    pub object: Object,
    /// Compressed: it is needed only for saving, and is several times the size of the object.
    #[partial_eq(skip)]
    json: Arc<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{id}: {invalid}")]
pub struct Rejected {
    pub id: Id,
    pub invalid: Invalid,
}

impl Rejected {
    pub fn as_service(&self) -> Option<(Name, Invalid)> {
        let is_one = self.id.kind == Kind::Service && !self.id.name.name.is_empty();
        is_one.then(|| (self.id.name.clone(), self.invalid.clone()))
    }
}

impl Serialize for Manifest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = lz4_flex::decompress_size_prepended(&self.json).map_err(S::Error::custom)?;
        serde_json::from_slice::<&RawValue>(&json).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::Service,
        Self::EndpointSlice,
        Self::Node,
        Self::AddressPool,
        Self::AddressReservation,
        Self::SecurityGroup,
    ];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Service | Self::Node => "v1",
            Self::EndpointSlice => "discovery.k8s.io/v1",
            Self::AddressPool | Self::AddressReservation | Self::SecurityGroup => {
                "penstock.dev/v1alpha1"
            }
        }
    }

    /// Other API groups have kinds of the same names.
    fn of(document: &Value) -> Option<Self> {
        let name = document["kind"].as_str()?;
        let kind =
            Self::ALL.into_iter().find(|kind| format!("{kind:?}").eq_ignore_ascii_case(name))?;
        let group = |version: &str| version.split_once('/').map(|(group, _)| group.to_owned());
        let given = document["apiVersion"].as_str().and_then(group);
        (given.is_none() || given == group(kind.api_version())).then_some(kind)
    }
}

impl Manifest {
    /// `None` for another kind, another type of Service or another balancer's class.
    pub fn read(mut document: Value) -> Option<Result<Self, Rejected>> {
        let kind = Kind::of(&document).filter(|&kind| is_ours(kind, &document))?;
        let text =
            |field: &str| scalar(&document["metadata"][field]).filter(|text| !text.is_empty());
        let namespace = match kind {
            Kind::Service | Kind::EndpointSlice => text("namespace").unwrap_or("default".into()),
            _ => String::new(),
        };
        let id = Id { kind, name: Name::new(&namespace, &text("name").unwrap_or_default()) };
        Some(match convert(&id, &mut document) {
            Ok((object, json)) => Ok(Self { id, object, json }),
            Err(invalid) => Err(Rejected { id, invalid }),
        })
    }

    /// As [`Self::read`], but source ranges with nothing after their colon are a mistake. A cluster
    /// never sends that, and a saved state that has it must still open.
    pub fn read_from_file(document: Value) -> Option<Result<Self, Rejected>> {
        let is_valueless = document["spec"].get("loadBalancerSourceRanges") == Some(&Value::Null);
        Some(Self::read(document)?.and_then(|manifest| {
            if is_valueless && manifest.id.kind == Kind::Service {
                let problem =
                    "has no value; list the clients' CIDRs, or remove it to admit everyone";
                let invalid = Invalid::new("spec.loadBalancerSourceRanges", problem);
                return Err(Rejected { id: manifest.id, invalid });
            }
            Ok(manifest)
        }))
    }
}

fn is_ours(kind: Kind, document: &Value) -> bool {
    let spec = &document["spec"];
    match kind {
        // Anything but a valid other type is ours to complain about.
        Kind::Service if let Value::Object(fields) = spec => {
            let misspelt = fields.values().any(|value| value == "LoadBalancer");
            let others = ["ClusterIP", "NodePort", "ExternalName", ""];
            let other_type = (spec["type"].is_null() && !misspelt)
                || others.iter().any(|&it| spec["type"] == it);
            !other_type && matches!(spec["loadBalancerClass"].as_str(), None | Some(CLASS | ""))
        }
        Kind::EndpointSlice => document["addressType"] != "FQDN",
        _ => true,
    }
}

fn convert(id: &Id, document: &mut Value) -> Result<(Object, Arc<[u8]>), Invalid> {
    let kind = format!("{:?}", id.kind);
    for (field, expected) in [("apiVersion", id.kind.api_version()), ("kind", &kind)] {
        if document[field] != expected {
            return Err(Invalid::new(field, format!("is {}; write {expected}", document[field])));
        }
    }
    if id.name.name.is_empty() {
        return Err(Invalid::new("metadata.name", "is missing; give the object a name"));
    }
    if id.kind == Kind::Service {
        check_indentation(document)?;
    }
    normalise(id, document)?;
    let name = &id.name;
    let object = match id.kind {
        Kind::Service => Object::Service(Service::read(document)?.into()),
        Kind::EndpointSlice => Object::EndpointSlice(EndpointSlice::read(name, document)?.into()),
        Kind::Node => Object::Node(Node::read(document)?.into()),
        Kind::AddressPool => Object::AddressPool(AddressPool::read(name, document)?.into()),
        Kind::AddressReservation => {
            Object::AddressReservation(Reservation::read(name, document)?.into())
        }
        Kind::SecurityGroup => Object::SecurityGroup(SecurityGroup::read(name, document)?.into()),
    };
    let json = serde_json::to_vec(document).map_err(|e| Invalid::new("", e.to_string()))?;
    Ok((object, lz4_flex::compress_prepend_size(&json).into()))
}

/// If it were ignored, a field with the wrong indentation could open a Service that is meant to be
/// closed. Other stray keys are left alone: people keep anchors under them.
fn check_indentation(document: &Value) -> Result<(), Invalid> {
    for (parent, fields) in [("", document), ("metadata.", &document["metadata"])] {
        for field in fields.as_object().into_iter().flat_map(Map::keys) {
            let (path, lower) = (format!("{parent}{field}"), field.to_lowercase());
            let problem = if lower.starts_with("annot") && path != "metadata.annotations" {
                "is misspelt or misplaced; write `annotations` under `metadata`"
            } else if !parent.is_empty() && field.contains('/') {
                "is misplaced; indent it under `annotations` or `labels`"
            } else if lower.starts_with("loadbalancer") || lower.starts_with("externaltraffic") {
                "is misplaced; indent it under `spec`"
            } else {
                continue;
            };
            return Err(Invalid::new(path, problem));
        }
    }
    Ok(())
}

/// Drops what a cluster added and we never read, and takes unquoted annotations and labels as text.
fn normalise(id: &Id, document: &mut Value) -> Result<(), Invalid> {
    let mut metadata = json!({"name": id.name.name, "namespace": id.name.namespace});
    let deleted_at = document["metadata"].get("deletionTimestamp");
    if let Some(time) = deleted_at.filter(|_| id.kind == Kind::Node) {
        metadata["deletionTimestamp"] = time.clone();
    }
    for field in ["annotations", "labels"] {
        let entries = match &document["metadata"][field] {
            Value::Null => continue,
            Value::Object(entries) => entries,
            _ => {
                let problem = "is not a map; write `key: value` lines";
                return Err(Invalid::new(format!("metadata.{field}"), problem));
            }
        };
        let mut texts = json!({});
        for (key, value) in entries {
            if value.is_null() && (id.kind, field) == (Kind::Service, "annotations") {
                // Some keys may be blank, but not without a value.
                texts[key] = Value::Null;
            } else if key != "kubectl.kubernetes.io/last-applied-configuration" {
                // JSON that was left unquoted has been read as YAML, and means the same.
                texts[key] = scalar(value).unwrap_or_else(|| value.to_string()).into();
            }
        }
        metadata[field] = texts;
    }
    document["metadata"] = metadata;
    let endpoints =
        document.get_mut("endpoints").and_then(Value::as_array_mut).into_iter().flatten();
    for target in endpoints.filter_map(|endpoint| endpoint.get_mut("targetRef")?.as_object_mut()) {
        target.retain(|field, _| field == "name");
    }
    if let Some(status) = document.get_mut("status").and_then(Value::as_object_mut) {
        status.retain(|field, _| field == "loadBalancer" || field == "addresses");
    }
    Ok(())
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some(String::new()),
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Array(_) | Value::Object(_) => None,
    }
}

/// Reads the `spec` of one of Penstock's own kinds.
pub(super) fn typed_spec<T: DeserializeOwned>(document: &Value) -> Result<T, Invalid> {
    #[derive(Deserialize)]
    struct Document<T> {
        spec: T,
    }
    typed(document).map(|Document { spec }| spec)
}

/// Reads a document as the API's own type for it.
pub(super) fn typed<T: DeserializeOwned>(document: &Value) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(document).map_err(|error| {
        let problem = error.inner().to_string();
        let fix = match problem.rsplit_once("expected ").map(|(_, expected)| expected) {
            Some("i32") => "write a whole number, without quotes",
            Some("a boolean") => "write true or false, without quotes",
            Some("a string") => "put the value in quotes",
            Some("a sequence") => "write a list, each item on a line that starts with `- `",
            _ => "check the field's spelling and indentation",
        };
        Invalid::new(error.path().to_string(), format!("{problem}; {fix}"))
    })
}
