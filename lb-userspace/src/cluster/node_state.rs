//! The state that an agent gossips, and its encoding as keys and values.
//!
//! Releases share these: a key or a field may be added, since unknown ones are ignored.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Serialize, de::DeserializeOwned};

use super::Rotation;
use crate::{
    election::OwnedVips,
    health::Reports,
    model::Name,
    plan::{Failure, Listener, Loads, Network, RoutePreference},
};

const FORWARDING: &str = "forwarding";
const NETWORK: &str = "network";
/// Followed by a Service's namespace and name.
const FAILURES: &str = "failures:";
/// Those that do not fit there. Followed by a Service's namespace and name, `#` and a number.
const MORE_FAILURES: &str = "more-failures:";
/// A value that does not fit in a datagram would hold up all later ones for good. So many failures
/// take under half of one.
const FAILURES_PER_ENTRY: usize = 128;
/// Followed by a frontend, as JSON.
const LOAD: &str = "load:";
/// Followed by a Service's namespace and name.
const UNSERVED: &str = "lacks:";
/// Left out while it is the default.
const ROUTE_PREFERENCE: &str = "bid";
/// Always sent, and never read: release 0.1.0 takes a peer without them for an older one.
const CAPABILITIES: [&str; 2] = ["policies", "elects"];
/// Followed by a VIP.
const OWNED_VIP: &str = "holds:";
const DRAINING: &str = "draining";
const KEYS: &str = "keys";
const LISTENER: &str = "listener";
/// Followed by a VIP.
const ADDRESS_CONFLICT: &str = "stranger:";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    /// The node's programs are attached.
    pub forwarding: bool,
    pub network: Network,
    pub reports: Reports,
    pub loads: Loads,
    /// Services of a cluster that it does not serve, though others may: it has come too late for
    /// their last good version.
    pub unserved: BTreeSet<Name>,
    pub route_preference: RoutePreference,
    pub owned_vips: OwnedVips,
    pub is_draining: bool,
    pub keys: Option<Rotation>,
    pub listener: Option<Listener>,
    /// The MAC address of another host that claims one of its VIPs.
    pub address_conflicts: BTreeMap<IpAddr, String>,
}

impl NodeState {
    pub fn differs_only_in_backends(&self, other: &Self) -> bool {
        *self == Self { reports: self.reports.clone(), loads: self.loads.clone(), ..other.clone() }
    }

    /// [`Self::is_complete`] relies on the last two being last.
    pub fn entries(&self) -> Vec<(String, String)> {
        let mut entries = Vec::new();
        let mut put = |key: &str, value: String| entries.push((key.to_owned(), value));
        for (service, failures) in &self.reports {
            for (number, some) in failures.chunks(FAILURES_PER_ENTRY).enumerate() {
                match number {
                    0 => put(&format!("{FAILURES}{service}"), json(&some)),
                    _ => put(&format!("{MORE_FAILURES}{service}#{number:05}"), json(&some)),
                }
            }
        }
        self.loads.iter().for_each(|(of, load)| put(&format!("{LOAD}{}", json(of)), json(load)));
        self.unserved.iter().for_each(|service| put(&format!("{UNSERVED}{service}"), "1".into()));
        self.owned_vips.iter().for_each(|(vip, it)| put(&format!("{OWNED_VIP}{vip}"), json(it)));
        for (vip, mac) in &self.address_conflicts {
            put(&format!("{ADDRESS_CONFLICT}{vip}"), mac.clone());
        }
        if self.route_preference != RoutePreference::default() {
            put(ROUTE_PREFERENCE, json(&self.route_preference));
        }
        let flags = CAPABILITIES.into_iter().chain(self.is_draining.then_some(DRAINING));
        flags.for_each(|key| put(key, "1".into()));
        self.keys.iter().for_each(|keys| put(KEYS, json(keys)));
        self.listener.iter().for_each(|listener| put(LISTENER, json(listener)));
        put(NETWORK, json(&self.network));
        put(FORWARDING, self.forwarding.to_string());
        entries
    }

    pub fn write(&self, state: &mut chitchat::NodeState) {
        let entries = self.entries();
        let current: BTreeSet<_> = entries.iter().map(|(key, _)| key.as_str()).collect();
        let stale = state.key_values().map(|(key, _)| key).filter(|key| !current.contains(key));
        Vec::from_iter(stale.map(String::from)).iter().for_each(|key| state.delete(key));
        entries.into_iter().for_each(|(key, value)| state.set(key, value));
    }

    /// Whether all of a peer's first state has arrived. Keys arrive in the order they were set.
    pub fn is_complete(state: &chitchat::NodeState) -> bool {
        state.contains_key(FORWARDING) && state.contains_key(NETWORK)
    }

    pub fn read(state: &chitchat::NodeState) -> Option<Self> {
        let under = |prefix: &'static str| {
            state.key_values().filter_map(move |(key, it)| Some((key.strip_prefix(prefix)?, it)))
        };
        let more = under(MORE_FAILURES).filter_map(|(key, it)| Some((key.rsplit_once('#')?.0, it)));
        let failures = |(name, value)| Some((service(name)?, parse::<Vec<_>>(value)?));
        let parts = under(FAILURES).chain(more).filter_map(failures);
        let mut reports: BTreeMap<Name, Vec<Failure>> = BTreeMap::new();
        for (service, some) in parts.filter(|(_, some)| !some.is_empty()) {
            reports.entry(service).or_default().extend(some);
        }
        let load = |(frontend, value)| Some((parse(frontend)?, parse(value)?));
        let ownership = |(vip, value): (&str, _)| Some((vip.parse().ok()?, parse(value)?));
        let conflict = |(vip, mac): (&str, &str)| Some((vip.parse().ok()?, mac.to_owned()));
        Some(Self {
            address_conflicts: under(ADDRESS_CONFLICT).filter_map(conflict).collect(),
            owned_vips: under(OWNED_VIP).filter_map(ownership).collect(),
            is_draining: state.contains_key(DRAINING),
            keys: state.get(KEYS).and_then(parse),
            listener: state.get(LISTENER).and_then(parse),
            loads: under(LOAD).filter_map(load).collect(),
            unserved: under(UNSERVED).filter_map(|(name, _)| service(name)).collect(),
            route_preference: state.get(ROUTE_PREFERENCE).and_then(parse).unwrap_or_default(),
            forwarding: state.get(FORWARDING)? == "true",
            network: parse(state.get(NETWORK)?)?,
            reports: reports.into_iter().map(|(service, all)| (service, all.into())).collect(),
        })
    }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

fn parse<T: DeserializeOwned>(json: &str) -> Option<T> {
    serde_json::from_str(json).ok()
}

fn service(name: &str) -> Option<Name> {
    name.split_once('/').map(|(namespace, name)| Name::new(namespace, name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Protocol, plan::Target};

    #[test]
    fn thousands_of_failures_of_one_service_go_in_entries_that_fit_a_datagram() {
        let failure = |port| Failure {
            target: Target { protocol: Protocol::Tcp, backend: ([0xffff; 8], port).into() },
            down: false,
            error: "the answer lacks the expected data".into(),
        };
        let failures = (10_000..15_000).map(failure).collect();
        let ours = NodeState {
            reports: [(Name::new("default", "media"), failures)].into(),
            ..NodeState::default()
        };
        assert!(ours.entries().iter().all(|(_, value)| value.len() < 32_000));
        assert_eq!(ours.entries()[1].0, "more-failures:default/media#00001");
        let mut state = chitchat::NodeState::for_test();
        ours.write(&mut state);
        assert_eq!(NodeState::read(&state), Some(ours));
    }

    /// A later release must still read this.
    #[test]
    fn golden() {
        let entries = [
            (
                "failures:default/web",
                r#"[{"protocol":"TCP","backend":"10.244.1.2:8080","down":true,"error":"connection refused"}]"#,
            ),
            (
                r#"load:{"address":"192.0.2.200","port":80,"protocol":"TCP"}"#,
                r#"{"10.244.1.2:8080":7}"#,
            ),
            ("lacks:default/broken", "1"),
            ("holds:192.0.2.200", r#"{"term":7,"is_quorate":true,"is_offered":false}"#),
            ("stranger:192.0.2.200", "02:00:00:00:00:50"),
            ("bid", r#"{"held":1,"needed":2}"#),
            ("policies", "1"),
            ("elects", "1"),
            ("draining", "1"),
            ("keys", r#"{"newest":"0badcafe","sending":"600df00d","accepts_two":true}"#),
            ("listener", r#"{"port":7684,"run":7,"is_leaving":false}"#),
            (
                "network",
                r#"{"addresses":["192.0.2.11"],"forwards":[true,false],"subnets":["192.0.2.0/24"]}"#,
            ),
            ("forwarding", "true"),
        ];
        let mut state = chitchat::NodeState::for_test();
        entries.iter().for_each(|(key, value)| state.set(key, value));
        state.set("from-a-later-release", "1");
        let mut ours = NodeState::read(&state).unwrap();
        assert_eq!(ours.entries(), entries.map(|(key, value)| (key.to_owned(), value.to_owned())));

        ours.reports.clear();
        ours.loads.clear();
        ours.write(&mut state);
        assert_eq!(NodeState::read(&state), Some(ours));
    }
}
