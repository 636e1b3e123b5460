//! What one Service may ask for, so that it cannot take the room of all others. The agent, the
//! controller and `check` refuse alike what is past these.

use super::{Effect, Finding, Policy, Rules};
use crate::model::Port;

/// A Service's ports times its addresses.
pub const FRONTENDS: usize = 1 << 15;
/// The backends of all its frontends together.
pub const BACKENDS: usize = 1 << 17;
/// The CIDRs in its list of source ranges, and again in its security groups.
pub const SOURCE_RANGES: usize = 1 << 14;
/// The CIDRs in all its ports' filters together. Ports that admit the same clients count once.
pub const FILTER_RANGES: usize = 1 << 16;

pub(super) fn frontend_count(policy: &Policy) -> Option<Finding> {
    let (ports, addresses) = (policy.ports.len(), policy.addresses.len().max(1));
    (ports * addresses > FRONTENDS).then(|| {
        let detail = format!(
            "{ports} ports at {addresses} addresses are over the limit of {FRONTENDS} frontends \
             for one Service; split it"
        );
        Finding::new("spec.ports", Effect::Refused, detail)
    })
}

/// A Service on one of the agents' ports would get their traffic.
pub(super) fn own_port(policy: &Policy, rules: &Rules) -> Option<Finding> {
    policy.addresses.iter().find(|&&address| rules.is_node_address(address))?;
    let port = policy.ports.iter().find(|port| rules.own_ports.contains(&port.port))?;
    Some(Finding::new("spec.ports", Effect::Refused, own_port_problem(port.into())))
}

pub(super) fn own_port_problem(port: Port) -> String {
    format!("{port} is Penstock's own on the nodes' addresses; choose another port")
}
