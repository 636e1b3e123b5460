//! Turns a Service, in any cloud's dialect, into one typed [`Policy`] and a list of findings.
//! Nothing after this knows an annotation's name.

mod addresses;
mod admit;
mod annotations;
mod health;
mod values;

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use lb_common::hash::Method;
use serde::{Deserialize, Serialize};

pub use self::{
    addresses::Rules,
    admit::{Admission, Candidate, Outcome, admit},
    health::{Probe, ProbeKind, Probing},
};
use crate::objects::{Protocol, Service, ServicePort};

const MAX_SOURCE_RANGES: usize = 16_384;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub method: Method,
    /// Empty admits everyone. Otherwise it closes a family that it does not mention.
    pub source_ranges: Vec<IpNet>,
    /// `externalTrafficPolicy: Local`.
    pub local: bool,
    pub ip_mode: IpMode,
    pub probing: Probing,
}

impl Policy {
    pub fn frontends(&self) -> impl Iterator<Item = (Frontend, &ServicePort)> {
        self.addresses.iter().flat_map(|&address| {
            self.ports.iter().map(move |port| {
                (Frontend { address, port: port.port, protocol: port.protocol }, port)
            })
        })
    }
}

/// One port of a Service in one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frontend {
    pub address: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

impl Frontend {
    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.socket(), self.protocol)
    }
}

/// What a Service's status tells kube-proxy about its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum IpMode {
    #[default]
    #[serde(rename = "VIP")]
    Vip,
    Proxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Honoured,
    Ignored,
    Refused,
}

/// What became of one annotation or field.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub key: String,
    pub effect: Effect,
    pub detail: String,
}

impl Finding {
    pub fn new(key: impl Into<String>, effect: Effect, detail: impl Into<String>) -> Self {
        Self { key: key.into(), effect, detail: detail.into() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = format!("{:?}", self.effect).to_lowercase();
        write!(f, "{effect} {}: {}", self.key, self.detail)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Served,
    Refused,
}

impl Verdict {
    pub fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        let refused = findings.into_iter().any(|finding| finding.effect == Effect::Refused);
        if refused { Self::Refused } else { Self::Served }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Served { "served" } else { "refused" })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution {
    /// `None` if any finding is a refusal.
    pub policy: Option<Policy>,
    pub findings: Vec<Finding>,
}

pub fn resolve(service: &Service, rules: &Rules) -> Resolution {
    let (draft, mut findings) = annotations::read(service);
    let mut find =
        |key: &str, effect, detail: &str| findings.push(Finding::new(key, effect, detail));

    for field in &service.unknown_fields {
        // A slip of the pen must not open a Service that was meant to be closed.
        let lower = field.to_lowercase();
        if lower.contains("source") || lower.contains("range") {
            find(
                field,
                Effect::Refused,
                "a Service has no such field; write spec.loadBalancerSourceRanges",
            );
        } else {
            find(field, Effect::Ignored, "a Service has no such field; check its spelling");
        }
    }
    if let Some(index) = service.ports.iter().position(|port| port.protocol == Protocol::Sctp) {
        find(
            &format!("spec.ports[{index}].protocol"),
            Effect::Refused,
            "SCTP is not implemented; remove the port",
        );
    }

    let mut method = draft.method.unwrap_or(Method::FIVE_TUPLE);
    if service.affinity {
        method = Method::TWO_TUPLE;
        let detail = "remembering a client's backend is not implemented; clients are hashed by address \
                      instead, so one may move when the backends change";
        find("spec.sessionAffinity", Effect::Ignored, detail);
    }

    let source_ranges =
        draft.source_ranges.clone().unwrap_or_else(|| service.source_ranges.clone());
    if source_ranges.len() > MAX_SOURCE_RANGES {
        let detail = format!(
            "has {} ranges, over the limit of {MAX_SOURCE_RANGES}; merge them",
            source_ranges.len()
        );
        find("spec.loadBalancerSourceRanges", Effect::Refused, &detail);
    }

    let addresses = addresses::choose(service, &draft.requests, rules, &mut findings);
    let policy = (Verdict::of(&findings) == Verdict::Served).then(|| Policy {
        addresses,
        ports: service.ports.clone(),
        method,
        source_ranges,
        local: service.local,
        ip_mode: draft.ip_mode.unwrap_or_default(),
        probing: draft.health.finish(),
    });
    Resolution { policy, findings }
}

#[cfg(test)]
mod tests;
