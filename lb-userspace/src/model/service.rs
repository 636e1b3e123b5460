//! A Service of type LoadBalancer, its ports and its frontends.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use derive_more::Display;
use ipnet::IpNet;
use k8s_openapi::{api::core::v1 as api, apimachinery::pkg::util::intstr::IntOrString};
use lb_common::net::Family;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Invalid, at, manifest::typed, parse_address, parse_each, parse_range};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "UPPERCASE")]
#[display(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn numbered(number: lb_common::net::Protocol) -> Option<Self> {
        Self::ALL.into_iter().find(|&protocol| number == protocol.into())
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let named = Self::ALL.into_iter().find(|protocol| protocol.to_string() == text);
        named.ok_or_else(|| format!("is {text:?}; write TCP, UDP or SCTP"))
    }
}

impl From<Protocol> for lb_common::net::Protocol {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::TCP,
            Protocol::Udp => Self::UDP,
            Protocol::Sctp => Self::SCTP,
        }
    }
}

/// A port of a Service or of an EndpointSlice. The two are joined by name and protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

impl ServicePort {
    /// What the two are joined by.
    pub fn key(&self) -> (&str, Protocol) {
        (&self.name, self.protocol)
    }

    pub(super) fn parse(
        name: Option<String>,
        protocol: Option<&str>,
        number: i32,
    ) -> Result<Self, Invalid> {
        let protocol = Protocol::parse(protocol.unwrap_or("TCP")).map_err(at("protocol"))?;
        let Ok(port @ 1..) = u16::try_from(number) else {
            let problem =
                format!("{number} is missing or not a port; write a number from 1 to 65535");
            return Err(Invalid::new("port", problem));
        };
        Ok(Self { name: name.unwrap_or_default(), protocol, port })
    }
}

/// One port of a Service in one address family: what a client connects to.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("{}/{protocol}", self.socket())]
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub namespace: String,
    pub annotations: BTreeMap<String, String>,
    /// Those annotations that have nothing after their colon, and so are blank.
    pub valueless: Vec<String>,
    pub ports: Vec<ServicePort>,
    /// For each of the `ports`, the number that its author gave as `targetPort`. Traffic goes by
    /// the EndpointSlices alone.
    pub target_ports: Vec<Option<i32>>,
    pub load_balancer_ip: Option<IpAddr>,
    /// The addresses that a cluster gave it.
    pub ingress: Vec<IpAddr>,
    pub families: Vec<Family>,
    /// `ipFamilyPolicy: RequireDualStack`.
    pub needs_all_families: bool,
    pub source_ranges: Vec<IpNet>,
    /// `externalTrafficPolicy: Local`.
    pub local: bool,
    /// `sessionAffinity: ClientIP`.
    pub affinity: bool,
    /// `sessionAffinityConfig.clientIP.timeoutSeconds`.
    pub affinity_seconds: Option<i32>,
    /// Fields of `spec` that Kubernetes does not have.
    pub unknown_fields: Vec<String>,
    /// The JSON that it can be read from again.
    pub document: String,
}

impl Service {
    pub(super) fn read(document: &Value) -> Result<Self, Invalid> {
        let annotations = document["metadata"]["annotations"].as_object().into_iter().flatten();
        let valueless: Vec<_> =
            annotations.filter(|(_, value)| value.is_null()).map(|(key, _)| key.clone()).collect();
        let mut blanked = Cow::Borrowed(document);
        for key in &valueless {
            blanked.to_mut()["metadata"]["annotations"][key] = "".into();
        }
        let api::Service { metadata, spec, status } = typed(&blanked)?;
        let spec = spec.ok_or_else(|| {
            Invalid::new("spec", "is missing; it belongs beside `metadata`, not under it")
        })?;
        let known = serde_json::to_value(&spec).unwrap_or_default();
        let unknown_fields = unknown_fields("spec", &document["spec"], &known);
        if !either("spec.type", spec.type_.as_deref(), "ClusterIP", "LoadBalancer")? {
            let problem = "is missing or misspelt; write `type: LoadBalancer`";
            return Err(Invalid::new("spec.type", problem));
        }

        let is_defaulted = spec.cluster_ips.is_some();
        let target_ports =
            spec.ports.iter().flatten().map(|port| target_port(port, is_defaulted)).collect();
        let ports = parse_each("spec.ports", spec.ports.into_iter().flatten(), |port| {
            ServicePort::parse(port.name, port.protocol.as_deref(), port.port)
        })?;
        check_ports(&ports)?;
        let requested = spec.load_balancer_ip.filter(|text| !text.trim().is_empty());
        let requested = requested.as_deref().map(parse_address);
        let ingress = status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
        let ranges = spec.load_balancer_source_ranges.iter().flatten();
        let (traffic, affinity) = (spec.external_traffic_policy, spec.session_affinity);
        let client_ip = spec.session_affinity_config.and_then(|config| config.client_ip);
        Ok(Self {
            namespace: metadata.namespace.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            valueless,
            ports,
            target_ports,
            load_balancer_ip: requested.transpose().map_err(at("spec.loadBalancerIP"))?,
            ingress: ingress.iter().filter_map(|it| parse_address(it.ip.as_ref()?).ok()).collect(),
            families: parse_each("spec.ipFamilies", spec.ip_families.iter().flatten(), |family| {
                Ok(if either("", Some(family), "IPv4", "IPv6")? { Family::V6 } else { Family::V4 })
            })?,
            needs_all_families: spec.ip_family_policy.as_deref() == Some("RequireDualStack"),
            source_ranges: parse_each("spec.loadBalancerSourceRanges", ranges, |range| {
                parse_range(range).map_err(at(""))
            })?,
            local: either("spec.externalTrafficPolicy", traffic.as_deref(), "Cluster", "Local")?,
            affinity: either("spec.sessionAffinity", affinity.as_deref(), "None", "ClientIP")?,
            affinity_seconds: client_ip.and_then(|config| config.timeout_seconds),
            unknown_fields,
            document: document.to_string().into_boxed_str().into(),
        })
    }
}

/// An API server fills in a missing `targetPort` with the port, as it fills in `clusterIPs`.
fn target_port(port: &api::ServicePort, is_defaulted: bool) -> Option<i32> {
    let number = match port.target_port.as_ref()? {
        IntOrString::Int(number) => *number,
        IntOrString::String(name) => name.parse().ok()?,
    };
    (number != 0 && !(is_defaulted && number == port.port)).then_some(number)
}

/// Whether a field with two values has the one that is not its default.
fn either(field: &str, value: Option<&str>, default: &str, other: &str) -> Result<bool, Invalid> {
    match value {
        Some(value) if value == other => Ok(true),
        Some(value) if value != default && !value.is_empty() => {
            Err(Invalid::new(field, format!("is {value:?}; write {other} or {default}")))
        }
        _ => Ok(false),
    }
}

fn check_ports(ports: &[ServicePort]) -> Result<(), Invalid> {
    if ports.is_empty() {
        return Err(Invalid::new("spec.ports", "is empty; list at least one port"));
    }
    let (mut numbers, mut names) = (BTreeMap::new(), BTreeMap::new());
    for (index, ServicePort { name, protocol, port }) in ports.iter().enumerate() {
        let field = format!("spec.ports[{index}]");
        if let Some(first) = numbers.insert((protocol, port), index) {
            let problem = format!("{port}/{protocol} is also ports[{first}]; remove one");
            return Err(Invalid::new(field, problem));
        }
        if let Some(first) = names.insert((protocol, name), index) {
            let problem =
                format!("{name:?} is also the name of ports[{first}]; give each port its own");
            return Err(Invalid::new(field + ".name", problem));
        }
    }
    Ok(())
}

/// The API's types drop a field that they do not know, so it is missing from a round trip.
fn unknown_fields(path: &str, given: &Value, known: &Value) -> Vec<String> {
    match given {
        Value::Object(fields) => (fields.iter().filter(|(_, value)| !value.is_null()))
            .flat_map(|(name, value)| match known.get(name) {
                Some(known) => unknown_fields(&format!("{path}.{name}"), value, known),
                None => vec![format!("{path}.{name}")],
            })
            .collect(),
        Value::Array(items) => (items.iter().enumerate())
            .flat_map(|(index, item)| {
                unknown_fields(&format!("{path}[{index}]"), item, &known[index])
            })
            .collect(),
        _ => Vec::new(),
    }
}
