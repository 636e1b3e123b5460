//! Renders `deploy/chart/crds.yaml` from the types, and fails while that file is stale.

use std::{env, fs};

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{pool, reservation, security_group};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart/crds.yaml");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test --workspace --exclude lb-ebpf --lib crds";

fn generate() -> String {
    let mut crds = [pool::Crd::crd(), reservation::Crd::crd(), security_group::Crd::crd()]
        .map(|crd| json!(crd));
    // The derive has no attribute for `metadata`. The limit bounds the cost of the name's CEL rule.
    crds[1]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["metadata"] =
        json!({"type": "object", "properties": {"name": {"type": "string", "maxLength": 140}}});
    let documents = crds.map(|mut crd| {
        normalise(&mut crd);
        serde_saphyr::to_string(&crd).unwrap()
    });
    let documents = documents.join("---\n");
    format!("# Generated from lb-userspace/src/model by `{REGENERATE}`.\n{documents}")
}

/// An `Option` means that a field may be left out. Were it nullable too, the API server would store
/// a null rather than prune it, and an agent would take `namespaces: null` for an empty list.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, value| {
                !["nullable", "title"].contains(&key.as_str()) && *value != json!([])
            });
            fields.values_mut().for_each(normalise);
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(normalise);
        }
        // A doc comment's line breaks.
        Value::String(text) => *text = text.replace('\n', " "),
        _ => {}
    }
}

#[test]
fn the_charts_file_is_current() {
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(FILE, generate()).unwrap();
    }
    let is_current = fs::read_to_string(FILE).is_ok_and(|written| written == generate());
    assert!(is_current, "deploy/chart/crds.yaml is stale; run `{REGENERATE}`");
}
