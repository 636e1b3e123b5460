//! A SecurityGroup: its CRD, and its rules indexed by port.

use std::{collections::BTreeSet, iter, ops::RangeInclusive};

use ipnet::IpNet;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Invalid, Name, PORTS_PATTERN, Protocol, at, manifest::typed_spec, parse_each, parse_ports,
    parse_range, present,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecurityGroup {
    pub name: String,
    /// What else a Service may call it, such as the OCID that it had in a cloud.
    aliases: Vec<String>,
    rules: Vec<Rule>,
    /// Each rule's index under the blocks that its ports make up, since a group may have a rule for
    /// each of a Service's many ports.
    by_port: BTreeSet<(Block, usize)>,
}

/// The ports that share a prefix, as a CIDR's addresses do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Block {
    first: u32,
    size: u32,
}

impl Block {
    /// The fewest that make up a range.
    fn covering(ports: &RangeInclusive<u16>) -> impl Iterator<Item = Self> {
        let end = u32::from(*ports.end()) + 1;
        let largest_at = move |first: u32| {
            let bits = (end - first).checked_ilog2()?.min(first.trailing_zeros());
            Some(Self { first, size: 1 << bits })
        };
        let first = largest_at((*ports.start()).into());
        iter::successors(first, move |last| largest_at(last.first + last.size))
    }

    fn containing(port: u16) -> impl Iterator<Item = Self> {
        (0..=u16::BITS)
            .map(move |bits| Self { first: u32::from(port) >> bits << bits, size: 1 << bits })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    ranges: Vec<IpNet>,
    protocols: Vec<Protocol>,
    ports: Vec<RangeInclusive<u16>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "penstock.dev", version = "v1alpha1", kind = "SecurityGroup", root = "Crd")]
#[kube(category = "penstock", annotation("helm.sh/resource-policy", "keep"))]
#[kube(doc = "Who may connect to the Services that name it.")]
#[kube(printcolumn(name = "Aliases", type_ = "string", json_path = ".spec.aliases"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
// Here and in a rule, a field that is ignored could admit someone whom it was to keep out.
#[serde(deny_unknown_fields)]
pub struct Spec {
    /// What else a Service may call it, such as the OCID that it had in a cloud.
    #[schemars(inner(length(min = 1)))]
    aliases: Option<Vec<String>>,
    /// A client is admitted if any rule admits it.
    rules: Vec<RuleSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RuleSpec {
    #[schemars(length(min = 1), extend("items" = {"type": "string", "format": "cidr"}))]
    cidrs: Vec<String>,
    /// Unset, all.
    #[serde(default, deserialize_with = "present")]
    #[schemars(length(min = 1), extend("items" = {
        "type": "string", "enum": ["TCP", "UDP", "SCTP", "tcp", "udp", "sctp"],
    }))]
    protocols: Option<Vec<String>>,
    /// Ports and first-last ranges. Unset, all.
    #[serde(default, deserialize_with = "present")]
    #[schemars(length(min = 1), extend("items" = {
        "x-kubernetes-int-or-string": true, "minimum": 1, "maximum": 65535, "pattern": PORTS_PATTERN,
    }))]
    ports: Option<Vec<Value>>,
    #[schemars(with = "Option<String>")]
    description: Option<Value>,
}

impl SecurityGroup {
    pub(super) fn read(name: &Name, document: &Value) -> Result<Self, Invalid> {
        let spec: Spec = typed_spec(document)?;
        let known = ["apiVersion", "kind", "metadata", "spec", "status"];
        let mut fields = document.as_object().into_iter().flat_map(|fields| fields.keys());
        if let Some(stray) = fields.find(|field| !known.contains(&field.as_str())) {
            let problem = "is no field of a SecurityGroup; check its spelling and indentation";
            return Err(Invalid::new(stray, problem));
        }
        let rules = parse_each("spec.rules", spec.rules, Rule::read)?;
        let by_port = rules.iter().enumerate().flat_map(|(index, rule)| {
            rule.ports.iter().flat_map(Block::covering).map(move |block| (block, index))
        });
        Ok(Self {
            name: name.name.to_string(),
            aliases: spec.aliases.iter().flatten().map(|alias| alias.trim().into()).collect(),
            by_port: by_port.collect(),
            rules,
        })
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }

    /// The numbers of the rules that cover a port.
    pub fn rules_for(&self, protocol: Protocol, port: u16) -> impl Iterator<Item = usize> {
        Block::containing(port)
            .flat_map(|block| self.by_port.range((block, 0)..=(block, usize::MAX)))
            .map(|&(_, index)| index)
            .filter(move |&index| self.rules[index].protocols.contains(&protocol))
    }

    /// The clients, of both families, that it admits to a port.
    pub fn admitted(&self, protocol: Protocol, port: u16) -> impl Iterator<Item = &IpNet> {
        self.rules_for(protocol, port).flat_map(|index| &self.rules[index].ranges)
    }

    pub fn range_count(&self) -> usize {
        self.rules.iter().map(|rule| rule.ranges.len()).sum()
    }
}

impl Rule {
    fn read(RuleSpec { cidrs, protocols, ports, .. }: RuleSpec) -> Result<Self, Invalid> {
        let unset_means_all = "is empty; list some, or leave it out to mean all";
        if protocols.as_ref().is_some_and(Vec::is_empty) {
            return Err(Invalid::new("protocols", unset_means_all));
        }
        if ports.as_ref().is_some_and(Vec::is_empty) {
            return Err(Invalid::new("ports", unset_means_all));
        }
        if cidrs.is_empty() {
            let problem = "is empty; list the clients' CIDRs, or 0.0.0.0/0 and ::/0 for everyone";
            return Err(Invalid::new("cidrs", problem));
        }
        let protocol = |name: String| Protocol::parse(&name.trim().to_uppercase()).map_err(at(""));
        Ok(Self {
            ranges: parse_each("cidrs", &cidrs, |text| parse_range(text).map_err(at("")))?,
            protocols: match protocols {
                Some(names) => parse_each("protocols", names, protocol)?,
                None => Protocol::ALL.into(),
            },
            ports: match ports {
                Some(ports) => parse_each("ports", &ports, parse_ports)?,
                None => vec![0..=u16::MAX],
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_covers_its_ports_and_no_other() {
        for (first, last) in [(1, 1), (80, 89), (1023, 4097), (1, 65535), (65535, 65535)] {
            let rule = json!({"cidrs": ["10.0.0.0/8"], "ports": [format!("{first}-{last}")]});
            let document = json!({"spec": {"rules": [rule]}});
            let group = SecurityGroup::read(&Name::default(), &document).unwrap();
            let is_open = |&port: &u16| group.admitted(Protocol::Tcp, port).next().is_some();
            assert!((0..=u16::MAX).filter(is_open).eq(first..=last), "{first}-{last}");
        }
    }
}
