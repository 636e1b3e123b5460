//! An AddressReservation: which namespace and Services an address belongs to.
//!
//! It is named by its address, so the API server itself lets no address be given twice. It belongs
//! to no namespace, so a Service's author cannot write it.

use std::{collections::BTreeSet, net::IpAddr};

use derive_more::Display;
use kube::CustomResource;
use lb_common::net::Family;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Invalid, NAMESPACE_PATTERN, Name, Protocol, ServicePort, at, manifest::typed_spec,
    parse_address,
};

/// Followed by a Service's namespace and name.
const NODES: &str = "nodes.";

/// What a reservation is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
pub enum Subject {
    Address(IpAddr),
    /// This Service's ports on the nodes' own addresses.
    #[display("the nodes' addresses")]
    Nodes(Name),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub subject: Subject,
    pub spec: ReservationSpec,
}

// Releases share it: a field may be added, and unknown or missing ones are no error to the reader.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, CustomResource,
)]
#[kube(group = "penstock.dev", version = "v1alpha1", kind = "AddressReservation", root = "Crd")]
#[kube(category = "penstock", annotation("helm.sh/resource-policy", "keep"))]
#[kube(shortname = "reservation", shortname = "reservations")]
#[kube(doc = "An address that belongs to a namespace. The controller makes one for each address \
    that it gives out. Make one yourself to hold an address before its Service exists.")]
#[kube(validation = Rule::new("self.metadata.name.startsWith('nodes.') \
    || (isIP(self.metadata.name.replace('-', ':')) && (self.metadata.name.endsWith('--0') \
    || ip.isCanonical(self.metadata.name.replace('-', ':'))))").message(
    "name it by its address in the shortest form, such as 192.0.2.200, or 2001-db8--200 for 2001:db8::200"
))]
#[kube(printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.namespace"))]
#[kube(printcolumn(name = "Service", type_ = "string", json_path = ".spec.services[0].name"))]
#[kube(printcolumn(name = "Pool", type_ = "string", json_path = ".spec.pool"))]
#[kube(printcolumn(name = "Permanent", type_ = "boolean", json_path = ".spec.permanent"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
pub struct ReservationSpec {
    /// Only Services of this namespace can have the address, and only by asking for it.
    #[schemars(pattern(NAMESPACE_PATTERN), extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "delete the reservation and make another"},
    ]))]
    pub namespace: String,
    /// It outlives its Services, unless one says keep-floatingip "false".
    #[schemars(with = "Option<bool>", extend("default" = true))]
    pub permanent: bool,
    /// The pool that it came from. Written by the controller.
    #[schemars(with = "Option<String>")]
    pub pool: String,
    /// The Services that have it. Written by the controller.
    #[schemars(with = "Option<Vec<Holder>>")]
    pub services: Vec<Holder>,
    /// The nodes' addresses that it stands for. Written by the controller.
    #[schemars(with = "Option<Vec<String>>")]
    pub node_addresses: Vec<IpAddr>,
}

/// A Service that has the address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(!default)]
pub struct Holder {
    pub name: String,
    #[schemars(with = "Option<Vec<String>>", inner(pattern("^[0-9]{1,5}/(TCP|UDP|SCTP)$")))]
    pub ports: BTreeSet<Port>,
    /// The address is to outlive this Service.
    #[schemars(with = "Option<bool>")]
    pub keep: bool,
    /// The Service got the address as an internal one.
    #[schemars(with = "Option<bool>")]
    pub internal: bool,
    // With `internal`, this tells an edit of the Service, which may move it, from an edit of the
    // pools, which never does.
    /// The pools that the Service named when it got the address.
    #[schemars(with = "Option<String>")]
    pub asked: String,
}

/// Written as `80/TCP`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(into = "String", try_from = "String")]
#[display("{number}/{protocol}")]
pub struct Port {
    pub number: u16,
    pub protocol: Protocol,
}

/// All that the reservations give to one Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    pub addresses: BTreeSet<IpAddr>,
    pub node_addresses: BTreeSet<IpAddr>,
    /// The ports that the Service holds at every one of its addresses.
    pub ports: Option<BTreeSet<Port>>,
    /// The Service got an address without asking for an internal one.
    pub is_public: bool,
}

impl Reservation {
    pub(super) fn read(name: &Name, document: &Value) -> Result<Self, Invalid> {
        let spec = typed_spec(document)?;
        let subject = Subject::named(&name.name).map_err(at("metadata.name"))?;
        Ok(Self { subject, spec })
    }
}

impl Subject {
    fn named(name: &str) -> Result<Self, String> {
        let service = name.strip_prefix(NODES).and_then(|service| service.split_once('.'));
        let subject = match service {
            Some((namespace, name)) => Self::Nodes(Name::new(namespace, name)),
            None => Self::Address(parse_address(&name.replace('-', ":"))?),
        };
        let own = subject.name();
        if own == name { Ok(subject) } else { Err(format!("is {name}; write {own}")) }
    }

    pub fn address(&self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }

    pub fn family(&self) -> Option<Family> {
        self.address().map(Family::of)
    }

    /// The nodes' addresses serve both families.
    pub fn serves(&self, family: Family) -> bool {
        self.family().is_none_or(|own| own == family)
    }

    /// The name of its reservation. A name has no colons, and ends in a letter or a digit.
    pub fn name(&self) -> String {
        match self {
            Self::Nodes(service) => format!("{NODES}{}.{}", service.namespace, service.name),
            Self::Address(address) => {
                let name = address.to_string().replace(':', "-");
                if name.ends_with('-') { name + "0" } else { name }
            }
        }
    }
}

impl ReservationSpec {
    pub fn holder_names(&self) -> impl Iterator<Item = Name> {
        self.holders().map(|(name, _)| name)
    }

    pub fn holders(&self) -> impl Iterator<Item = (Name, &Holder)> {
        self.services.iter().map(|holder| (Name::new(&self.namespace, &holder.name), holder))
    }
}

impl Grant {
    pub fn add(&mut self, subject: &Subject, spec: &ReservationSpec, holder: &Holder) {
        match subject {
            Subject::Address(address) => drop(self.addresses.insert(*address)),
            Subject::Nodes(_) => self.node_addresses.extend(&spec.node_addresses),
        }
        self.ports =
            Some(self.ports.as_ref().map_or(holder.ports.clone(), |so_far| so_far & &holder.ports));
        self.is_public |= !holder.internal;
    }

    pub fn allows(&self, port: Port) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
    }
}

impl From<&ServicePort> for Port {
    fn from(port: &ServicePort) -> Self {
        Self { number: port.port, protocol: port.protocol }
    }
}

impl From<Port> for String {
    fn from(port: Port) -> Self {
        port.to_string()
    }
}

impl TryFrom<String> for Port {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = |(number, protocol): (&str, &str)| {
            Some(Self { number: number.parse().ok()?, protocol: Protocol::parse(protocol).ok()? })
        };
        text.split_once('/').and_then(parse).ok_or_else(|| format!("{text:?} is not like 80/TCP"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_address_has_exactly_one_name() {
        for name in ["192.0.2.200", "2001-db8--200", "2001-db8--0", "nodes.shop.web"] {
            assert_eq!(Subject::named(name).unwrap().name(), name);
        }
        for name in ["2001-0db8--200", "2001-db8-0-0-0-0-0-200", "127.0.0.1", "web", "nodes.web"] {
            assert!(Subject::named(name).is_err(), "{name}");
        }
    }

    /// Every later release must still read this, and write it so.
    #[test]
    fn golden() {
        let spec = json!({
            "namespace": "shop", "permanent": false, "pool": "nodes", "nodeAddresses": ["192.0.2.11"],
            "services": [
                {"name": "dns", "ports": ["53/TCP", "53/UDP"], "keep": true, "internal": false, "asked": "nodes"},
            ],
        });
        let read: ReservationSpec = serde_json::from_value(spec.clone()).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), spec);
    }
}
