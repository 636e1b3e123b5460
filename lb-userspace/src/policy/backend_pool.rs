//! Settings for a Service's backends, which Octavia calls a pool and its members.

use std::{collections::BTreeSet, net::IpAddr, str::FromStr};

use ipnet::IpNet;

use crate::model::Endpoint;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackendPool {
    /// Its admin state is down: no backend gets a new flow.
    pub disabled: bool,
    pub description: Option<String>,
    pub tags: BTreeSet<String>,
    /// The first that matches counts.
    pub weights: Vec<(Members, u16)>,
    pub backups: Vec<Members>,
}

impl BackendPool {
    /// From 0, which drains it, to 256.
    pub fn weight(&self, endpoint: &Endpoint) -> u16 {
        let first = self.weights.iter().find(|(members, _)| members.include(endpoint));
        first.map_or(1, |&(_, weight)| weight)
    }

    pub fn is_backup(&self, endpoint: &Endpoint) -> bool {
        self.backups.iter().any(|members| members.include(endpoint))
    }
}

/// A pattern that picks backends by address, or by their own or their node's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Members {
    Within(IpNet),
    Named(String),
    Prefixed(String),
}

impl Members {
    fn include(&self, endpoint: &Endpoint) -> bool {
        let mut names = endpoint.name.as_deref().into_iter().chain(endpoint.node.as_deref());
        match self {
            Self::Within(range) => range.contains(&endpoint.address),
            Self::Named(wanted) => names.any(|name| name == wanted),
            Self::Prefixed(start) => start.is_empty() || names.any(|name| name.starts_with(start)),
        }
    }
}

impl FromStr for Members {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(range) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Within(range));
        }
        let start = text.strip_suffix('*');
        let name = start.unwrap_or(text);
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        // Taken for a name, a mistyped address would silently match nothing.
        let is_numeric = name.contains('.') && name.chars().all(|c| c.is_ascii_digit() || c == '.');
        if text.is_empty() || !is_name || is_numeric {
            return Err(format!(
                "{text:?} picks no backends; write an address, a CIDR, or the name of a pod, host or node, which may end in *"
            ));
        }
        Ok(if start.is_some() { Self::Prefixed(name.into()) } else { Self::Named(name.into()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_picks_by_address_name_or_node() {
        let endpoint = Endpoint {
            address: "fd00::7".parse().unwrap(),
            node: Some("n1".into()),
            name: Some("web-7".into()),
            ready: true,
            serving: true,
            terminating: false,
        };
        let picks = |pattern: &str| pattern.parse::<Members>().unwrap().include(&endpoint);
        for pattern in ["fd00::7", "fd00::1/64", "web-7", "web-*", "n1", "n*", "*"] {
            assert!(picks(pattern), "{pattern}");
        }
        for pattern in ["fd00::8", "0.0.0.0/0", "web", "eb*", "n11"] {
            assert!(!picks(pattern), "{pattern}");
        }
        for pattern in ["", "10.0.0.256", "10.0.0.*", "fd00::/129", "*-7", "a b"] {
            assert!(pattern.parse::<Members>().is_err(), "{pattern}");
        }
    }
}
