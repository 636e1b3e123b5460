//! What is known of a Service while its annotations are read, and the policy that it adds up to.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use ipnet::IpNet;
use lb_common::net::proxy::Version;

use super::{Handled, balancing, health, honoured, ignored};
use crate::{
    model::{Protocol, Service},
    policy::{
        BackendPool, Balancing, Cookie, Effect, Finding, Http, IpMode, NodeSelector, Policy,
        Timeouts, request::PoolSelector, revise, service::intersection,
    },
};

/// A value that several keys can set, with the key that did.
pub struct Setting<T>(Option<(String, T)>);

impl<T> Default for Setting<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Clone + PartialEq> Setting<T> {
    /// Fills it, unless a key that takes precedence has given it another value.
    pub(super) fn set(&mut self, key: &str, value: T, detail: impl Into<String>) -> Handled {
        match self.try_set(key, value) {
            Ok(()) => honoured(detail),
            Err(holder) => ignored(format!("{holder} sets this too, and takes precedence")),
        }
    }

    /// The error is the key that has given it another value.
    pub(super) fn try_set(&mut self, key: &str, value: T) -> Result<(), &str> {
        let (holder, held) = self.0.get_or_insert_with(|| (key.into(), value.clone()));
        if *held == value { Ok(()) } else { Err(holder) }
    }

    pub fn entry(&self) -> Option<(&str, &T)> {
        self.0.as_ref().map(|(key, value)| (key.as_str(), value))
    }

    pub(super) fn key(&self) -> Option<&str> {
        self.entry().map(|(key, _)| key)
    }

    pub fn get(&self) -> Option<T> {
        self.entry().map(|(_, value)| value.clone())
    }
}

#[derive(Default)]
pub struct Draft {
    /// Addresses asked for, and by which key.
    pub requests: Vec<(String, IpAddr)>,
    pub internal: Setting<bool>,
    /// In order of precedence.
    pub pool_selectors: Vec<PoolSelector>,
    pub sharing: BTreeSet<String>,
    pub keep: Setting<bool>,
    pub previous: Option<IpAddr>,
    pub hostname: Setting<String>,
    /// Names or aliases.
    pub groups: Setting<Vec<String>>,
    pub(super) source_ranges: Setting<BTreeSet<IpNet>>,
    /// If `spec.loadBalancerSourceRanges` is a deny list, all that lies outside it.
    pub(super) not_denied: Option<BTreeSet<IpNet>>,
    pub(super) ip_mode: Setting<IpMode>,
    pub(super) balancing: Setting<Balancing>,
    pub(super) affinity: Setting<Option<Duration>>,
    pub(super) backend_pool: BackendPool,
    pub nodes: Setting<NodeSelector>,
    pub(super) preserve_source: Setting<bool>,
    pub(super) preserve_destination: Setting<bool>,
    pub(super) proxy: Setting<Version>,
    pub(super) reads_http: Setting<bool>,
    pub(super) cookie: Setting<Option<Cookie>>,
    pub(super) idle: Setting<Duration>,
    pub(super) udp_idle: Setting<Duration>,
    pub(super) connect: Setting<Duration>,
    pub(super) connection_limit: Setting<Option<u32>>,
    pub(super) health: health::Settings,
}

impl Draft {
    /// The policy without the addresses and the security groups, which depend on other objects.
    /// Revises the findings of keys that turn out not to go together.
    pub fn policy(&self, service: &Service, findings: &mut Vec<Finding>) -> Policy {
        self.conflicts(service).into_iter().for_each(|finding| revise(findings, finding));
        let by_type = balancing::is_oci_type(service, "lb").then_some(Balancing::RoundRobin);
        let proxy = self.proxy.get().unwrap_or_default();
        let forced_mode = self.skipped_by_kube_proxy().map(|_| IpMode::Proxy);
        Policy {
            ports: service.ports.clone(),
            balancing: self.balancing.get().or(by_type).unwrap_or_default(),
            affinity: self.affinity.get().flatten(),
            backend_pool: self.backend_pool.clone(),
            source_ranges: self.source_ranges(service),
            local: service.local,
            nodes: self.nodes.get().unwrap_or_default(),
            preserve_source: self.preserve_source.get(),
            preserve_destination: self.preserve_destination.get().unwrap_or_default(),
            proxy,
            http: (self.reads_http.get() == Some(true))
                .then(|| Http { cookie: self.cookie.get().flatten() }.into()),
            timeouts: Timeouts {
                idle: self.idle.get(),
                udp_idle: self.udp_idle.get(),
                connect: self.connect.get(),
            },
            connection_limit: self.connection_limit.get().flatten(),
            ip_mode: forced_mode.or(self.ip_mode.get()).unwrap_or_default(),
            health_checks: self.health.health_checks(proxy),
            ..Policy::default()
        }
    }

    fn source_ranges(&self, service: &Service) -> Option<BTreeSet<IpNet>> {
        let listed = BTreeSet::from_iter(service.source_ranges.iter().copied());
        let field = self.not_denied.clone().or((!listed.is_empty()).then_some(listed));
        field.into_iter().chain(self.source_ranges.get()).reduce(|a, b| intersection(&a, &b))
    }

    /// Under `ipMode: VIP`, kube-proxy takes host processes' traffic before Penstock sees it. It
    /// also takes a deny list for an allow list. Under `Proxy` it has no rule for the address.
    fn skipped_by_kube_proxy(&self) -> Option<&'static str> {
        let features = [
            ("the PROXY header", self.proxy.get().is_some_and(|proxy| proxy != Version::NONE)),
            ("reading HTTP", self.reads_http.get() == Some(true)),
            ("source ranges that are in an annotation", self.source_ranges.key().is_some()),
            ("the policy that makes the source ranges a deny list", self.not_denied.is_some()),
            ("the security groups", self.groups.key().is_some()),
            ("preserving the destination", self.preserve_destination.get() == Some(true)),
        ];
        features.into_iter().find(|&(_, used)| used).map(|(feature, _)| feature)
    }

    fn conflicts(&self, service: &Service) -> Vec<Finding> {
        let mut conflicts = self.health.unused(&service.ports);
        if let Some((key, true)) = self.preserve_destination.entry()
            && let Some((other, false)) = self.preserve_source.entry()
        {
            let detail = format!(
                "the packet is to arrive untouched, but {other} hides its source; remove one of the two"
            );
            conflicts.push(Finding::new(key, Effect::Refused, detail));
        }
        conflicts.extend(self.conflicts_with_http(service));
        conflicts.extend(self.skipped_by_kube_proxy().and_then(|what| self.overrule_ip_mode(what)));
        conflicts
    }

    /// The HTTP proxy makes connections of its own.
    fn conflicts_with_http(&self, service: &Service) -> Vec<Finding> {
        let Some((http, true)) = self.reads_http.entry() else { return Vec::new() };
        let proxy = self.proxy.entry().filter(|(_, version)| **version != Version::NONE);
        let untouched = self.preserve_destination.entry().filter(|(_, is_on)| **is_on);
        let keys = proxy.map(|(key, _)| key).into_iter().chain(untouched.map(|(key, _)| key));
        let refused = keys.map(|key| {
            let detail = format!("{http} has requests read, and sent on over other connections; remove one of the two");
            Finding::new(key, Effect::Refused, detail)
        });
        let hidden = self.preserve_source.entry().filter(|(_, is_on)| **is_on).map(|(key, _)| {
            let detail = "over HTTP the backend sees a node, and the client in X-Forwarded-For";
            if service.ports.iter().all(|port| port.protocol == Protocol::Tcp) {
                Finding::new(key, Effect::Ignored, detail)
            } else {
                Finding::new(key, Effect::Honoured, format!("on all ports but TCP's: {detail}"))
            }
        });
        refused.chain(hidden).collect()
    }

    /// The finding for a key that asks for `ipMode: VIP` in vain.
    pub fn overrule_ip_mode(&self, skipped: &str) -> Option<Finding> {
        let (key, _) = self.ip_mode.entry().filter(|&(_, &mode)| mode == IpMode::Vip)?;
        let detail = format!("the mode is Proxy, since under VIP kube-proxy would skip {skipped}");
        Some(Finding::new(key, Effect::Ignored, detail))
    }
}
