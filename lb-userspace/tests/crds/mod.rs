//! `penstock crds`: its CRDs are those of the release, and those that the plain manifests install.

use std::{collections::BTreeSet, process::Command};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

fn printed() -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_penstock")).arg("crds").output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// All that some CRDs say, as lines of `path = value`. A description may be reworded.
fn facts(yaml: &str) -> BTreeSet<String> {
    fn flatten(path: String, value: &Value) -> Vec<String> {
        let at = |(step, value): (String, &Value)| flatten(format!("{path}/{step}"), value);
        match value {
            Value::String(_) if path.ends_with("/description") => vec![path],
            Value::Object(fields) if !fields.is_empty() => {
                fields.iter().map(|(key, value)| (key.clone(), value)).flat_map(at).collect()
            }
            Value::Array(items) if !items.is_empty() => {
                (0..).map(|index: u32| index.to_string()).zip(items).flat_map(at).collect()
            }
            _ => vec![format!("{path} = {value}")],
        }
    }
    let crds: Vec<CustomResourceDefinition> = serde_saphyr::from_multiple(yaml).unwrap();
    let of_one = |mut crd: CustomResourceDefinition| {
        let names = &mut crd.spec.names;
        // The API server's default.
        names.singular.get_or_insert(names.kind.to_lowercase());
        flatten(crd.spec.names.kind.clone(), &json!(crd))
    };
    crds.into_iter().flat_map(of_one).collect()
}

/// So they accept, refuse, default and prune exactly what the release's do.
#[test]
fn they_differ_from_the_released_ones_only_by_more_descriptions() {
    let (released, current) =
        (facts(include_str!("../fixtures/crds-0.1.0.yaml")), facts(&printed()));
    let (lost, mut added) = (&released - &current, &current - &released);
    added.retain(|fact| !fact.ends_with("/description"));
    assert!(lost.is_empty() && added.is_empty(), "lost: {lost:#?}\nadded: {added:#?}");
    assert!(released.iter().any(|fact| fact.ends_with(r#"/rule = "self == oldSelf""#)));
}

/// Rendering them again takes Helm, but noticing that they are stale does not.
#[test]
fn the_plain_manifests_have_the_same() {
    let parse = |yaml: &str| serde_saphyr::from_multiple::<Value>(yaml).unwrap();
    let (crds, plain) = (parse(&printed()), parse(include_str!("../../../deploy/penstock.yaml")));
    assert_eq!(crds.len(), 3);
    assert!(
        crds.iter().all(|crd| plain.contains(crd)),
        "deploy/penstock.yaml is stale; run `UPDATE_DOCS=1 cargo xtask test plain_manifests`"
    );
}
