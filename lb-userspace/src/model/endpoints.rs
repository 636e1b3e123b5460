//! An EndpointSlice.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1 as api;
use lb_common::net::Family;
use serde_json::Value;

use super::{Invalid, Name, NodeName, ServicePort, at, manifest::typed, parse_address, parse_each};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointSlice {
    pub service: Name,
    pub family: Family,
    /// Sorted by name and protocol.
    pub ports: Vec<ServicePort>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub node: Option<NodeName>,
    /// Its pod's name, or else its host name.
    pub name: Option<String>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

impl EndpointSlice {
    /// Where its endpoints serve one of the Service's ports.
    pub fn target_port(&self, port: &ServicePort) -> Option<u16> {
        let index = self.ports.partition_point(|own| own.key() < port.key());
        self.ports.get(index).filter(|own| own.key() == port.key()).map(|own| own.port)
    }

    pub(super) fn read(name: &Name, document: &Value) -> Result<Self, Invalid> {
        let slice: api::EndpointSlice = typed(document)?;
        let Some(service) = slice.metadata.labels.unwrap_or_default().remove(SERVICE_LABEL) else {
            let problem =
                format!("lacks {SERVICE_LABEL}; add it, with the Service's name as its value");
            return Err(Invalid::new("metadata.labels", problem));
        };
        let family = match slice.address_type.as_str() {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            other => {
                let problem = format!("is {other:?}; write IPv4 or IPv6");
                return Err(Invalid::new("addressType", problem));
            }
        };
        let known = ["apiVersion", "kind", "metadata", "addressType", "ports", "endpoints"];
        let mut fields = document.as_object().into_iter().flat_map(|fields| fields.keys());
        if let Some(stray) = fields.find(|field| !known.contains(&field.as_str()))
            && (document.get("endpoints").is_none() || document.get("ports").is_none())
        {
            let problem = "is no field of an EndpointSlice; write `endpoints` or `ports`";
            return Err(Invalid::new(stray, problem));
        }
        let ports = parse_each("ports", slice.ports.into_iter().flatten(), |port| {
            port.port
                .map(|number| ServicePort::parse(port.name, port.protocol.as_deref(), number))
                .transpose()
        })?;
        let mut ports: Vec<_> = ports.into_iter().flatten().collect();
        ports.sort_by(|a, b| a.key().cmp(&b.key()));
        let endpoints = parse_each("endpoints", slice.endpoints, |it| Endpoint::read(it, family))?;
        Ok(Self { service: Name::new(&name.namespace, &service), family, ports, endpoints })
    }
}

impl Endpoint {
    fn read(endpoint: api::Endpoint, family: Family) -> Result<Self, Invalid> {
        // The API gives further addresses no meaning.
        let first = endpoint.addresses.first();
        let first = first
            .ok_or_else(|| Invalid::new("addresses", "is empty; list the backend's address"))?;
        let address = parse_address(first).map_err(at("addresses[0]"))?;
        if Family::of(address) != family {
            let problem = format!(
                "{address} is not of the slice's addressType; move it to a slice of its own"
            );
            return Err(Invalid::new("addresses[0]", problem));
        }
        let conditions = endpoint.conditions.unwrap_or_default();
        let ready = conditions.ready.unwrap_or(true);
        let terminating = conditions.terminating.unwrap_or(false);
        // Unset means true to the API. But who writes only `ready: false` means "not serving".
        let serving = conditions.serving.unwrap_or(ready || terminating);
        let name = endpoint.target_ref.and_then(|target| target.name).or(endpoint.hostname);
        let node = endpoint.node_name.map(NodeName::from);
        Ok(Self { address, node, name, ready, serving, terminating })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Protocol::{Sctp, Tcp, Udp};

    #[test]
    fn a_port_is_found_by_name_and_protocol_in_any_order() {
        let ports = [
            ("z", "TCP", 1),
            ("a", "UDP", 2),
            ("", "TCP", 3),
            ("a", "TCP", 4),
            ("z", "TCP", 5),
        ]
        .map(|(name, protocol, port)| json!({"name": name, "protocol": protocol, "port": port}));
        let document = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": {"labels": {SERVICE_LABEL: "web"}}, "addressType": "IPv4", "ports": ports});
        let slice = EndpointSlice::read(&Name::default(), &document).unwrap();
        let targets = [("z", Tcp), ("a", Udp), ("", Tcp), ("a", Tcp), ("a", Sctp), ("zz", Tcp)]
            .map(|(name, protocol)| {
                slice.target_port(&ServicePort { name: name.into(), protocol, port: 80 })
            });
        assert_eq!(targets, [Some(1), Some(2), Some(3), Some(4), None, None]);
    }
}
