//! What a Service asks of the address pools.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use itertools::Itertools;
use lb_common::net::Family;

use super::{
    Effect, Finding, NodeSelector, Rules,
    annotations::{Draft, PENSTOCK},
    revise,
};
use crate::model::{Port, Service};

pub const FIELD: &str = "spec.loadBalancerIP";

/// Each with the key that asks for it.
type Addresses = BTreeMap<Family, (String, IpAddr)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressRequest {
    pub addresses: Addresses,
    pub pools: PoolChoice,
    /// The names by which it asked for those, whether or not any pool has them.
    pub asked: String,
    /// It names a pool by Penstock's own key, and so is not just as another balancer left it.
    pub has_own_pool_key: bool,
    pub internal: bool,
    /// Whether its addresses are to outlive it, if it says.
    pub keep: Option<bool>,
    /// It shares its addresses with the Services of its namespace that have one of these keys too.
    pub sharing: BTreeSet<String>,
    /// The address that it last had, according to its annotation.
    pub previous: Option<IpAddr>,
    /// What its status shows in place of the addresses.
    pub hostname: Option<String>,
    pub ports: BTreeSet<Port>,
    pub families: Vec<Family>,
    pub needs_all_families: bool,
    pub nodes: NodeSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PoolChoice {
    #[default]
    Automatic,
    Named(BTreeSet<String>),
    /// It requires a pool that does not exist. This says which, and what to do.
    Missing(String),
}

/// One key's way of picking a pool.
pub struct PoolSelector {
    pub key: String,
    /// Names or aliases.
    pub names: Vec<String>,
    /// It names a pool, rather than a cloud's network that a pool may stand in for.
    pub is_required: bool,
}

impl AddressRequest {
    pub(super) fn of(
        service: &Service,
        draft: &Draft,
        rules: &Rules,
        findings: &mut Vec<Finding>,
    ) -> Self {
        let addresses = addresses(service, draft, findings);
        let pools = pools(draft, rules, findings);
        if let PoolChoice::Named(named) = &pools
            && let Some((key, address)) = (addresses.values()).find(|(_, address)| {
                !rules.pools_of(*address).any(|pool| named.contains(&pool.name))
            })
        {
            for selector in &draft.pool_selectors {
                let detail =
                    format!("{key} asks for {address}, which lies elsewhere and takes precedence");
                revise(findings, Finding::new(&selector.key, Effect::Ignored, detail));
            }
        }
        Self {
            addresses,
            pools,
            asked: draft.pool_selectors.iter().flat_map(|it| &it.names).join(","),
            has_own_pool_key: draft.pool_selectors.iter().any(|it| it.key.starts_with(PENSTOCK)),
            internal: draft.internal.get() == Some(true),
            keep: draft.keep.get(),
            sharing: draft.sharing.clone(),
            previous: draft.previous,
            hostname: draft.hostname.get(),
            ports: service.ports.iter().map(Port::from).collect(),
            families: service.families.clone(),
            needs_all_families: service.needs_all_families,
            nodes: draft.nodes.get().unwrap_or_default(),
        }
    }
}

fn addresses(service: &Service, draft: &Draft, findings: &mut Vec<Finding>) -> Addresses {
    let by_field = service.load_balancer_ip.map(|address| (FIELD.to_owned(), address));
    let mut chosen = BTreeMap::new();
    for (key, address) in draft.requests.iter().chain(&by_field) {
        let (_, first) = chosen.entry(Family::of(*address)).or_insert((key.clone(), *address));
        if first != address {
            let problem =
                format!("asks for {address} as well as {first}; keep one address of each family");
            revise(findings, Finding::new(key, Effect::Refused, problem));
        }
    }
    chosen
}

/// The first key that picks any pool decides.
fn pools(draft: &Draft, rules: &Rules, findings: &mut Vec<Finding>) -> PoolChoice {
    let internal = draft.internal.get() == Some(true);
    let mut decided: Option<(&str, PoolChoice)> = None;
    for PoolSelector { key, names, is_required } in &draft.pool_selectors {
        // A public Service in OpenStack names the private network behind its address too.
        let found: BTreeSet<_> = (rules.pools.iter())
            .filter(|pool| *is_required || pool.internal == internal)
            .filter(|pool| names.iter().any(|name| pool.has_name(name)))
            .map(|pool| pool.name.clone())
            .collect();
        let names = names.join(" or ");
        let (effect, detail) = match &decided {
            Some((first, _)) => (Effect::Ignored, format!("{first} picks the pool already")),
            None if !found.is_empty() => {
                let detail = format!("it picks AddressPool {}", found.iter().join(" and "));
                decided = Some((key, PoolChoice::Named(found)));
                (Effect::Honoured, detail)
            }
            None if *is_required => {
                let detail = format!(
                    "there is no AddressPool {names}; add one with that as its name or among its spec.aliases"
                );
                decided = Some((key, PoolChoice::Missing(detail.clone())));
                (Effect::Ignored, detail)
            }
            None => {
                let kind = if internal { "internal" } else { "public" };
                let detail = format!(
                    "no {kind} AddressPool stands for {names}; to have it pick one, add it to that pool's spec.aliases"
                );
                (Effect::Ignored, detail)
            }
        };
        revise(findings, Finding::new(key, effect, detail));
    }
    decided.map(|(_, pools)| pools).unwrap_or_default()
}
