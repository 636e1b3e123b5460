//! OKE's health check, which packs the settings of several keys into one JSON object.

use serde_json::{Map, Value};

use super::{
    Annotation, Draft, Handled, Handler,
    health::{self, Scheme},
    honoured, ignored, values,
};
use crate::policy::Effect;

const SCHEMES: [(&str, Scheme); 4] =
    [("TCP", Scheme::Tcp), ("UDP", Scheme::Udp), ("HTTP", Scheme::Http), ("HTTPS", Scheme::Https)];

pub fn health_check(draft: &mut Draft, given: Annotation) -> Handled {
    let mut fields: Map<String, Value> = serde_json::from_str(given.value).map_err(|error| {
        format!("is not a health check ({error}); write JSON such as {{\"protocol\": \"TCP\", \"port\": 8080}}")
    })?;
    let protocol = fields.remove("protocol").as_ref().map(text).unwrap_or_default();
    let scheme = values::one_of(&protocol, &SCHEMES).map_err(|e| format!("protocol: {e}"))?;
    if let Some(holder) = draft.health.scheme.key() {
        return ignored(format!("{holder} decides how backends are probed"));
    }
    let handled = health::scheme(draft, given, scheme);
    let Ok((Effect::Honoured, detail)) = handled else { return handled };

    let (mut details, mut is_whole) = (vec![detail], true);
    for (name, value) in fields.iter().filter(|(name, value)| !is_unset(name, value)) {
        let (effect, detail) =
            handler(name, scheme)(draft, Annotation { value: &text(value), ..given })
                .map_err(|problem| format!("{name}: {problem}"))?;
        is_whole &= effect == Effect::Honoured;
        details.push(match effect {
            Effect::Honoured => detail,
            _ => format!("{name} is not used: {detail}"),
        });
    }
    if is_whole { honoured(details.join("; ")) } else { ignored(details.join("; ")) }
}

fn handler(field: &str, scheme: Scheme) -> Handler {
    let is_http = matches!(scheme, Scheme::Http | Scheme::Https);
    match field {
        "port" => health::port,
        "retries" => health::oci_retries,
        "intervalInMillis" => health::oci_interval,
        "timeoutInMillis" => health::oci_timeout,
        "urlPath" if is_http => health::path,
        "returnCode" if is_http => health::codes,
        // OCI's dialect may have what ours lacks, such as look-around, so it need not be invalid.
        "responseBodyRegex" if is_http => {
            |draft, given| health::body(draft, given).or_else(ignored)
        }
        "requestData" if !is_http => health::request,
        "responseData" if !is_http => health::response,
        _ => |_, _| ignored("a check by this protocol has no such field"),
    }
}

/// What tools write for a field that was left out.
fn is_unset(field: &str, value: &Value) -> bool {
    value.is_null() || value == "" || (value == 0 && ["port", "returnCode"].contains(&field))
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
