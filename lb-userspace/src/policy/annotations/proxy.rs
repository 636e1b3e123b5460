//! The keys that turn the PROXY protocol on. Each cloud has its own idea of which version is meant.

use std::collections::BTreeSet;

use itertools::Itertools;
use lb_common::net::proxy::Version;

use super::{Annotation, Draft, Handled, honoured, ignored, table::BETA, values};
use crate::model::{Port, Protocol};

pub fn version(draft: &mut Draft, given: Annotation) -> Handled {
    let names = [("none", Version::NONE), ("v1", Version::V1), ("v2", Version::V2)];
    let is_off = values::boolean(given.value) == Ok(false);
    send(draft, given, if is_off { Version::NONE } else { values::one_of(given.value, &names)? })
}

pub fn octavia_version(draft: &mut Draft, given: Annotation) -> Handled {
    match values::boolean(given.value) {
        Ok(true) => send(draft, given, Version::V1),
        _ => version(draft, given).map_err(|problem| format!("{problem}, true, false")),
    }
}

pub fn lb_version(draft: &mut Draft, given: Annotation) -> Handled {
    match given.value.trim().parse() {
        Ok(1) => send(draft, given, Version::V1),
        Ok(2) => send(draft, given, Version::V2),
        _ => Err(format!("{given} is not valid; write one of 1, 2")),
    }
}

pub fn nlb_switch(draft: &mut Draft, given: Annotation) -> Handled {
    send(draft, given, if values::boolean(given.value)? { Version::V2 } else { Version::NONE })
}

pub fn aws_switch(draft: &mut Draft, given: Annotation) -> Handled {
    let kind = given.service.annotations.get(&format!("{BETA}aws-load-balancer-type"));
    switch(draft, given, kind.map_or(Version::V1, |kind| aws_version(kind)))
}

pub fn aws_type(draft: &mut Draft, given: Annotation) -> Handled {
    let switch = format!("{BETA}aws-load-balancer-proxy-protocol");
    if draft.proxy.key() == Some(&switch) {
        honoured(format!("the PROXY header is of version {}", aws_version(given.value).0))
    } else {
        ignored(format!("it only picks the version for {switch}, which is not in use"))
    }
}

/// AWS's classic balancer sends version 1, and its network balancer version 2.
fn aws_version(kind: &str) -> Version {
    let network = ["nlb", "nlb-ip", "external"].map(|kind| (kind, Version::V2));
    values::one_of(kind, &network).unwrap_or(Version::V1)
}

pub fn aws_attributes(draft: &mut Draft, given: Annotation) -> Handled {
    let mut attributes = values::list(given.value).filter_map(|item| item.split_once('='));
    let Some((_, value)) = attributes.find(|(name, _)| name.trim() == "proxy_protocol_v2.enabled")
    else {
        return ignored("of these attributes, Penstock reads only proxy_protocol_v2.enabled");
    };
    let (effect, detail) = switch(draft, Annotation { value, ..given }, Version::V2)?;
    Ok((effect, format!("{detail}; no other attribute is read")))
}

/// A boolean, `*`, or the ports that it is on for. Off, it leaves the matter to other keys.
pub fn switch(draft: &mut Draft, given: Annotation, version: Version) -> Handled {
    let listed: BTreeSet<u16> = values::list(given.value).flat_map(str::parse).collect();
    let lists_all = values::list(given.value).any(|item| item == "*");
    let mut tcp = given.service.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
    let is_on_for_all = tcp.all(|port| lists_all || listed.contains(&port.port));
    match values::boolean(given.value) {
        Ok(false) => honoured("it does not ask for a PROXY header"),
        Ok(true) => send(draft, given, version),
        Err(_) if is_on_for_all => send(draft, given, version),
        Err(_) => Err(format!(
            "{given} is not valid, since all TCP ports of a Service get the header or none does; write \"true\", \"*\" or \"false\", or split the Service"
        )),
    }
}

pub fn send(draft: &mut Draft, given: Annotation, version: Version) -> Handled {
    if version == Version::NONE {
        return draft.proxy.set(given.key, version, "no PROXY header is sent");
    }
    if !given.has_port(Protocol::Tcp) {
        return ignored("the Service has no TCP port");
    }
    let mut detail = format!("each TCP connection starts with a PROXY v{} header", version.0);
    let others = given.service.ports.iter().filter(|port| port.protocol != Protocol::Tcp);
    let others = others.map(Port::from).join(", ");
    if !others.is_empty() {
        detail += &format!("; it is for TCP ports only, so none is sent on {others}");
    }
    draft.proxy.set(given.key, version, detail)
}
