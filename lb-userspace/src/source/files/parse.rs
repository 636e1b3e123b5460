//! Reads one file, however it was saved, within stated limits.

use std::{fs::File, io::Read, path::Path};

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Error::DuplicateMappingKey};

use crate::model::{Kind, Manifest, Rejected};

const MAX_FILE_MIB: u64 = 64;
const MAX_DEPTH: usize = 64;
/// How many values all of a file's aliases may stand for.
const MAX_ALIAS_EXPANSION: usize = 1_000_000;
const MAX_VALUES: usize = 8_000_000;

pub struct Contents {
    /// It has nothing but white space.
    pub is_empty: bool,
    /// The objects that are ours, in their order.
    pub objects: Vec<Result<Manifest, Rejected>>,
    /// Something odd that does not keep the file from being used.
    pub warning: Option<String>,
}

/// An error says what is wrong and what to do, but leaves naming the file to the caller.
pub fn read(path: &Path) -> Result<Contents, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_FILE_MIB << 20) + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_MIB << 20 {
        return Err(format!(
            "is larger than the limit of {MAX_FILE_MIB} MiB; split it into several files"
        ));
    }
    // A byte order mark picks UTF-16 instead. YAML has no NUL, and its parser would stop at one.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err("is not UTF-8 text, or UTF-16 with a byte order mark; save it as UTF-8".into());
    }
    let (documents, warning) = match parse_json(&text) {
        Some(documents) => (documents, None),
        None => parse_yaml(&text)?,
    };
    let mut objects = Vec::new();
    for (document, number) in documents.into_iter().zip(1usize..) {
        collect(document, &mut objects)
            .map_err(|problem| format!("document {number} {problem}"))?;
    }
    Ok(Contents { is_empty: text.trim().is_empty(), objects, warning })
}

/// JSON is YAML too, but tools also write several values with nothing between them.
fn parse_json(text: &str) -> Option<Vec<Value>> {
    if !text.trim_start().starts_with(['{', '[']) {
        return None;
    }
    serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>().ok()
}

/// Returns the documents, and perhaps a warning.
fn parse_yaml(text: &str) -> Result<(Vec<Value>, Option<String>), String> {
    let parse = |duplicates| serde_saphyr::from_multiple_with_options(text, options(duplicates));
    let (documents, warning) = match parse(DuplicateKeyPolicy::Error) {
        Err(ref error @ DuplicateMappingKey { ref key, .. }) => {
            let error = describe(error);
            if matches!(key.as_deref(), Some("apiVersion" | "kind" | "metadata" | "spec")) {
                return Err(format!("{error}; put a line with `---` between two objects"));
            }
            // Helm charts repeat labels, and kubectl takes the last.
            (parse(DuplicateKeyPolicy::LastWins), Some(format!("{error}; the last one counts")))
        }
        result => (result, None),
    };
    match documents.map_err(|error| describe(&error)) {
        Ok(documents) => Ok((documents, warning)),
        Err(text) if ["budget", "limit", "replay"].iter().any(|word| text.contains(word)) => {
            Err(format!(
                "is over a limit ({text}); keep nesting within {MAX_DEPTH} levels, aliases within \
                 {MAX_ALIAS_EXPANSION} values and a file within {MAX_VALUES}"
            ))
        }
        Err(text) => Err(format!("is not valid YAML or JSON: {text}; correct it")),
    }
}

fn describe(error: &serde_saphyr::Error) -> String {
    error.render_with_formatter(&serde_saphyr::UserMessageFormatter)
}

fn options(duplicate_keys: DuplicateKeyPolicy) -> serde_saphyr::Options {
    let mut options = serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        // `no` is a fine name for a port.
        strict_booleans: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
            max_documents: MAX_VALUES,
            max_aliases: MAX_ALIAS_EXPANSION,
            max_anchors: MAX_ALIAS_EXPANSION,
            max_merge_keys: MAX_ALIAS_EXPANSION,
            enforce_alias_anchor_ratio: false,
        },
    };
    options.alias_limits.max_total_replayed_events = MAX_ALIAS_EXPANSION;
    options
}

/// Adds a document's object, or those of a list.
fn collect(
    mut document: Value,
    objects: &mut Vec<Result<Manifest, Rejected>>,
) -> Result<(), &'static str> {
    let fields = match &mut document {
        Value::Null => return Ok(()),
        Value::Array(items) => return items.drain(..).try_for_each(|item| collect(item, objects)),
        Value::Object(fields) => fields,
        _ => Err("is not a Kubernetes object; it should start with `apiVersion:` and `kind:`")?,
    };
    let Some(kind) = fields.get("kind").and_then(Value::as_str) else {
        // Directories of manifests hold other YAML too, such as a chart's values.
        let is_object =
            ["metadata", "spec", "items"].iter().any(|&field| fields.contains_key(field));
        return if is_object { Err("has no `kind`; add it") } else { Ok(()) };
    };
    // Taken for another kind, a misspelt one would be skipped silently.
    let is_near = |ours: Kind| {
        fields.get("apiVersion").is_some_and(|version| version == ours.api_version())
            && strsim::osa_distance(&kind.to_lowercase(), &format!("{ours:?}").to_lowercase()) == 1
    };
    if Kind::ALL.into_iter().any(is_near)
        || (kind != "List" && kind.eq_ignore_ascii_case("List"))
        || !kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    {
        return Err("has a `kind` that is misspelt; correct it");
    }
    let Some(item_kind) = kind.strip_suffix("List").map(str::to_owned) else {
        objects.extend(Manifest::read_from_file(document));
        return Ok(());
    };
    let Some(Value::Array(items)) = fields.remove("items") else { return Ok(()) };
    for mut item in items {
        // The API leaves these out of the items of a ServiceList and the like.
        if let Some(item) = item.as_object_mut().filter(|_| !item_kind.is_empty()) {
            item.entry("kind").or_insert(item_kind.as_str().into());
            item.entry("apiVersion").or_insert(document["apiVersion"].clone());
        }
        collect(item, objects)?;
    }
    Ok(())
}
