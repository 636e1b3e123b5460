//! Reads a Service's annotations, as the one [`table`] says.

mod allocation;
mod backends;
mod balancing;
mod cilium;
mod connections;
mod draft;
mod exposure;
#[cfg(test)]
mod fuzz;
mod health;
mod http;
mod oke;
mod proxy;
#[cfg(test)]
mod reference;
mod table;
mod unknown;
mod values;

#[cfg(test)]
pub use self::table::keys as known_keys;
use self::table::{CILIUM, Handling, NLB, Row};
pub use self::{
    draft::Draft,
    table::{PENSTOCK, RANGES_POLICY},
};
use super::{Effect, Finding};
use crate::model::{Protocol, Service};

/// Each unknown key is compared with all the known ones, and a cluster takes tens of thousands.
const MAX_KEYS: usize = 512;
const TO_PASS_TLS: &str =
    "pass it through to an ingress controller or a backend that holds the certificate";

/// A message shows it as its value, in quotes.
#[derive(Clone, Copy, derive_more::Display)]
#[display("{value:?}")]
struct Annotation<'a> {
    key: &'a str,
    value: &'a str,
    service: &'a Service,
}

impl Annotation<'_> {
    fn has_port(self, protocol: Protocol) -> bool {
        self.service.ports.iter().any(|port| port.protocol == protocol)
    }
}

/// An error refuses the Service.
type Handled = Result<(Effect, String), String>;

type Handler = fn(&mut Draft, Annotation) -> Handled;

/// Keys are read in order of precedence, and the first to set a thing keeps it.
pub fn read(service: &Service) -> (Draft, Vec<Finding>) {
    let is_nlb = balancing::is_oci_type(service, "nlb");
    let mut annotations: Vec<_> = (service.annotations.iter())
        .map(|(key, value)| (table::find(key), Annotation { key, value, service }))
        .collect();
    annotations.sort_by_key(|&(found, Annotation { key, .. })| {
        let is_other_type = key.starts_with(NLB) && !is_nlb;
        // This key decides what `loadBalancerSourceRanges` means, so it is read first.
        let is_first = key.strip_prefix(CILIUM) == Some(RANGES_POLICY);
        (!is_first, !key.starts_with(PENSTOCK), is_other_type, found.map(|(index, _)| index))
    });

    let (mut draft, mut findings) = (Draft::default(), Vec::new());
    if annotations.len() > MAX_KEYS {
        let problem = format!("has more keys than the limit of {MAX_KEYS}; remove some");
        findings.push(finding("metadata.annotations", Err(problem)));
        annotations.retain(|(found, _)| found.is_some());
    }
    for (found, annotation) in annotations {
        let handled = match found {
            Some((_, row)) => Some(handle(row, &mut draft, annotation)),
            None => unknown::judge(annotation),
        };
        findings.extend(handled.map(|handled| finding(annotation.key, handled)));
    }
    findings.sort_by(|a, b| a.key.cmp(&b.key));
    findings.extend(balancing::session_affinity(&mut draft, service));
    (draft, findings)
}

fn handle(row: &Row, draft: &mut Draft, annotation: Annotation) -> Handled {
    let Annotation { key, service, .. } = annotation;
    if service.valueless.iter().any(|valueless| valueless == key) && row.is_filter {
        return Err("has no value, and it limits who can connect; give it one, or remove it".into());
    }
    // The clouds take a blank for no annotation. Our own filters need not.
    let may_be_blank = !(key.starts_with(PENSTOCK) && row.is_filter);
    match row.handling {
        Handling::Optional(_) if may_be_blank && values::is_blank(annotation.value) => {
            honoured("it is blank, and so asks for nothing")
        }
        Handling::Read(read) | Handling::Optional(read) => read(draft, annotation),
        Handling::Ignored(reason) => ignored(reason),
        Handling::Unsupported(_, is_harmless) if is_harmless(annotation.value) => {
            honoured("it asks for what Penstock does anyway")
        }
        Handling::Unsupported(what, _) => {
            let problem = refusal(&format!("{what} is not implemented"));
            Err(if what == table::TLS { format!("{problem}, and {TO_PASS_TLS}") } else { problem })
        }
    }
}

fn finding(key: &str, handled: Handled) -> Finding {
    let (effect, detail) = handled.unwrap_or_else(|problem| (Effect::Refused, problem));
    Finding::new(key, effect, detail)
}

fn honoured(detail: impl Into<String>) -> Handled {
    Ok((Effect::Honoured, detail.into()))
}

fn ignored(detail: impl Into<String>) -> Handled {
    Ok((Effect::Ignored, detail.into()))
}

fn refusal(cause: &str) -> String {
    format!(
        "{cause}, and going without could change who can connect or what the backend receives; remove the annotation to accept that"
    )
}
