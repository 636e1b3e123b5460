//! Keys that are not in the table: misspelt ones, a later release's and other clouds'. All that can
//! be judged is how they look.

use super::{
    Annotation, Handled, honoured, ignored, refusal,
    table::{self, BETA, CILIUM, Handling, KUBE_VIP, METALLB, OCI, OLD_METALLB, PENSTOCK},
    values,
};

/// Every key under these is for a balancer, whatever its name.
const PREFIXES: [&str; 18] = [
    PENSTOCK,
    OCI,
    BETA,
    METALLB,
    OLD_METALLB,
    "cloud.google.com/",
    "networking.gke.io/",
    "kubernetes.io/elb.",
    "kubernetes.civo.com/",
    "lbipam.cilium.io/",
    CILIUM,
    "cilium.io/",
    "io.cilium/",
    "io.cilium.service/",
    KUBE_VIP,
    "projectcalico.org/",
    "lb.projectcalico.org/",
    "yawol.stackit.cloud/",
];

/// A key with one of these in its name bears on who can connect, or on what the backend receives.
pub const SENSITIVE: [&str; 29] = [
    "internal",
    "private",
    "disable-public",
    "proxy",
    "ppv2",
    "ssl",
    "tls",
    "cert",
    "https-port",
    "http2-port",
    "http3-port",
    "security-group",
    "source-range",
    "src-range",
    "firewall",
    "allow-rules",
    "deny-rules",
    "allowed-service-tags",
    "allowed-source",
    "allowed-cidr",
    "allowed-ip",
    "source-cidr",
    "access-control",
    "allow-list",
    "deny-list",
    "white-list",
    "black-list",
    "block-list",
    "preserve-dest",
];

/// `None` for a key that is not meant for a balancer.
pub fn judge(given: Annotation) -> Option<Handled> {
    let key = given.key.to_ascii_lowercase();
    let meant = nearest(&key);
    if meant.is_none() && !is_for_a_balancer(&key) {
        return None;
    }
    let hint = meant.as_ref().map(|meant| format!(" (did you mean {meant}?)")).unwrap_or_default();
    let cause = format!("Penstock does not know this key{hint}");

    let is_read = |known: &&String| {
        table::find(known).is_none_or(|(_, row)| !matches!(row.handling, Handling::Ignored(_)))
    };
    let is_sensitive = (meant.iter().filter(is_read))
        .chain(is_for_a_balancer(&key).then_some(&key))
        .any(|key| is_sensitive(key) || has_sensitive_value(key, given.value));
    Some(match (is_sensitive || is_live_acl(given), is_off(given.value)) {
        (true, false) => Err(refusal(&cause)),
        (true, true) if hint.is_empty() => {
            honoured("it is off, which is what Penstock does anyway")
        }
        _ => ignored(cause),
    })
}

fn is_for_a_balancer(key: &str) -> bool {
    // An ingress controller reads keys on the Services behind it, which are not meant for us.
    let domain = key.strip_suffix(name(key)).unwrap_or_default();
    let is_for_ingress = domain.contains("ingress") || domain.contains("haproxy");
    let looks_it =
        words(key).any(|word| word.ends_with("lb")) || squeezed(key).contains("proxyproto");
    PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        || squeezed(key).contains("loadbalancer")
        || (looks_it && !is_for_ingress)
}

fn is_sensitive(key: &str) -> bool {
    // A single word must not be found across two, as `ssl` would be in `access-log`.
    let (name, whole) = (name(key), squeezed(name(key)));
    (SENSITIVE.iter())
        .any(|part| name.contains(part) || (part.contains('-') && whole.contains(&squeezed(part))))
}

/// An access list takes several keys, of which one turns it off.
fn is_live_acl(given: Annotation) -> bool {
    let is_switched_off = |(key, value): (&String, &String)| {
        key.strip_suffix("status").is_some_and(|stem| {
            stem.ends_with("acl-") && given.key.starts_with(stem) && is_off(value)
        })
    };
    words(name(given.key)).any(|word| word.eq_ignore_ascii_case("acl"))
        && !given.service.annotations.iter().any(is_switched_off)
}

/// A value may be a list, of words or of settings, in JSON too.
fn has_sensitive_value(key: &str, value: &str) -> bool {
    const LISTENERS: [&str; 10] =
        ["https", "tls", "ssl", "http2", "http3", "quic", "proxy", "proxyv2", "v1", "v2"];
    let has = |text: &str, parts: &[&str]| parts.iter().any(|part| text.contains(part));
    let name = name(key);
    if ["name", "description", "tags", "labels"].iter().any(|text| name.ends_with(text)) {
        return false;
    }
    let is_about_listeners = has(key, &["protocol", "-port-"])
        && !has(name, &["check", "probe", "monitor", "app-protocols"]);
    value.to_ascii_lowercase().split(',').any(|item| {
        let (field, setting) = item.rsplit_once(['=', ':']).unwrap_or(("", item));
        let setting = setting.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        let is_kind = [name, field].iter().any(|text| has(text, &["type", "scheme", "network"]));
        let is_internal = match setting {
            "internal" | "intranet" => is_kind || field.is_empty(),
            "inner" | "private" => is_kind,
            _ => false,
        };
        let is_sensitive = is_internal
            || squeezed(item).contains("proxyproto")
            || (is_about_listeners && words(item).any(|word| LISTENERS.contains(&word)));
        is_sensitive && !is_off(setting)
    })
}

fn is_off(value: &str) -> bool {
    let is_word = ["off", "none"].iter().any(|word| values::is(value, word));
    is_word || values::is_blank(value) || values::boolean(value) == Ok(false)
}

/// The known key that is a typo away, or is Penstock's own with a word less, or else has
/// this name under another of the balancers' prefixes.
fn nearest(key: &str) -> Option<String> {
    const MAX_TYPOS: usize = 2;
    let near = table::keys()
        .filter(|known| known.len().abs_diff(key.len()) <= MAX_TYPOS)
        .map(|known| (strsim::osa_distance(key, &known.to_ascii_lowercase()), known))
        .filter(|&(typos, _)| typos <= MAX_TYPOS);
    let shorter = || {
        let name = key.strip_prefix(PENSTOCK)?;
        let mut ends =
            name.match_indices('-').map(|(at, _)| format!("{PENSTOCK}{}", &name[at + 1..]));
        ends.find(|own| table::find(own).is_some())
    };
    let misplaced = || {
        let prefix = key.strip_suffix(name(key))?;
        let is_ours = prefix.starts_with("penstock")
            || prefix.contains("oraclecloud")
            || prefix.contains("openstack");
        table::keys()
            .filter(|known| is_ours && name(known) == name(key))
            .min_by_key(|known| strsim::osa_distance(key, known))
    };
    near.min().map(|(_, known)| known).or_else(shorter).or_else(misplaced)
}

fn name(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

fn squeezed(text: &str) -> String {
    words(text).collect()
}
