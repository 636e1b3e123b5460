//! Which addresses a Service gets: from files, those that it asks for, and in a cluster, those that
//! the controller has granted.

use std::net::IpAddr;

use itertools::Itertools;
use lb_common::net::Family;

use super::{
    AddressRequest, Effect, Finding, Policy, PoolChoice, Rules, limits, request::FIELD, revise,
};
use crate::model::{AddressPool, Grant, OWN_PORTS, Port, Service};

pub fn asked(
    service: &Service,
    request: &AddressRequest,
    rules: &Rules,
    findings: &mut Vec<Finding>,
) -> Vec<IpAddr> {
    let mut chosen = request.addresses.clone();
    // A Service exported from a cluster keeps the addresses that it had there.
    for &address in &service.ingress {
        let key = "status.loadBalancer.ingress";
        chosen.entry(Family::of(address)).or_insert((key.into(), address));
    }
    let is_picked = |pool: &AddressPool| matches!(&request.pools, PoolChoice::Named(names) if names.contains(&pool.name));
    let mut addresses: Vec<_> = chosen.into_values().collect();
    if request.addresses.is_empty()
        && let Some(pool) = rules.pools.iter().find(|pool| pool.is_of_nodes() && is_picked(pool))
    {
        let vips = rules.node_vips(pool, &request.nodes, &service.families);
        addresses = vips.into_iter().map(|address| (FIELD.into(), address)).collect();
    }
    for (key, address) in &addresses {
        if let Err(problem) = check(*address, service, rules) {
            revise(findings, Finding::new(key, Effect::Refused, problem));
        }
    }

    let addresses: Vec<_> = addresses.into_iter().map(|(_, address)| address).collect();
    let has = |family: &Family| addresses.iter().any(|&address| Family::of(address) == *family);
    if addresses.is_empty() {
        let effect = if rules.address_required { Effect::Refused } else { Effect::Ignored };
        let detail = "no address is asked for; a cluster's controller picks one, but an agent that reads files needs this field";
        findings.push(Finding::new(FIELD, effect, detail));
    } else if !service.families.iter().all(has) {
        let detail = "it lists a family in which no address is asked for; add one to the annotation penstock.dev/addresses";
        findings.push(Finding::new("spec.ipFamilies", Effect::Ignored, detail));
    }
    addresses
}

fn check(address: IpAddr, service: &Service, rules: &Rules) -> Result<(), String> {
    let pools: Vec<_> = rules.pools_of(address).collect();
    if let Some(whose) = rules.reserved.get(&address)
        && !pools.iter().any(|pool| pool.is_of_nodes())
    {
        return Err(format!("{address} is {whose}; choose a free address"));
    }
    for pool in &pools {
        if let Some(port) = service.ports.iter().find(|port| pool.reserves(port.port)) {
            return Err(host_port_problem(port.into(), pool));
        }
    }
    // Outside the pools, it may be that of a machine whose Node has gone, and which still runs.
    let may_be_a_hosts = pools.is_empty() && rules.pools.iter().any(|pool| pool.is_of_nodes());
    if rules.is_lenient && !may_be_a_hosts {
        return Ok(());
    }
    if let Some(closed) = pools.iter().find(|pool| !pool.is_open_to(&service.namespace)) {
        return Err(closed_pool_problem(address, closed, &service.namespace));
    }
    if pools.is_empty() && !rules.pools.is_empty() {
        return Err(no_pool_problem(address, rules));
    }
    Ok(())
}

pub fn host_port_problem(port: Port, pool: &AddressPool) -> String {
    if OWN_PORTS.contains(&port.number) {
        return limits::own_port_problem(port);
    }
    format!(
        "{port} is the nodes' own; choose another port, or change spec.reservedPorts of AddressPool {}",
        pool.name
    )
}

pub fn closed_pool_problem(address: IpAddr, pool: &AddressPool, namespace: &str) -> String {
    format!(
        "{address} lies in AddressPool {}, which is closed to namespace {namespace}; add that to its spec.namespaces",
        pool.name
    )
}

pub fn no_pool_problem(address: IpAddr, rules: &Rules) -> String {
    if rules.pools.is_empty() {
        return format!(
            "{address} lies in no AddressPool, since there is none; create one with it"
        );
    }
    let names = rules.pools.iter().map(|pool| &pool.name).join(" or ");
    format!("{address} lies in no AddressPool; choose one from {names}, or add it to a pool")
}

/// Gives the policy the granted addresses, and leaves it only the granted ports.
pub fn granted(policy: &mut Policy, grant: &Grant, rules: &Rules, findings: &mut Vec<Finding>) {
    for address in &grant.addresses {
        let Some(whose) = rules.reserved.get(address) else { continue };
        let problem = format!(
            "its address {address} is also {whose}; renumber that, or delete the AddressReservation to get another"
        );
        findings.push(Finding::new(FIELD, Effect::Refused, problem));
    }
    // Once its node has gone, an address is someone else's.
    let of_nodes = grant.node_addresses.iter().filter(|&&address| rules.is_node_address(address));
    policy.addresses = grant.addresses.iter().chain(of_nodes).copied().collect();
    policy.ports.retain(|port| grant.allows(port.into()));
}

/// What keeps a Service from being internal, if anything does.
pub fn exposure(addresses: &[IpAddr], grant: Option<&Grant>, rules: &Rules) -> Option<String> {
    let is_internal = |address: &&IpAddr| match grant {
        Some(grant) => !grant.is_public,
        None => is_private(**address) || rules.pools_of(**address).any(|pool| pool.internal),
    };
    let public = addresses.iter().find(|address| !is_internal(address))?;
    Some(if grant.is_some() {
        format!("the Service is to be internal, so it is no longer served at {public}")
    } else {
        format!(
            "the Service is to be internal, but {public} is not a private address, so no version \
             of it is served there; ask for one in an internal AddressPool, or in 10.0.0.0/8, \
             172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10 or fc00::/7"
        )
    })
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_private() || matches!(v4.octets(), [100, 64..=127, ..]),
        IpAddr::V6(v6) => v6.is_unique_local(),
    }
}
