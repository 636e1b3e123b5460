//! Decides all that the datapath needs to know about one Service's frontends.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use lb_common::{
    maps::{Algorithm, Locality},
    net::{Family, proxy},
    wire::hash::Method,
};

use super::{
    Backend, Cluster, Failure, HealthCheck, HttpPlan, NodeView, PlanInput, Reach, TableEntry,
    Target, backends, health_checks::HealthLookup, http, owner, symptom::NO_NODE,
};
use crate::{
    model::{Endpoint, Frontend, Name, NodeName, Protocol},
    policy::{Balancing, Filter, Policy, Rules},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePlan {
    pub frontends: Vec<FrontendPlan>,
    /// The nodes that take none of its traffic from outside.
    pub excluded_nodes: BTreeSet<NodeName>,
    /// The backends that this node delivers to, and how to check them.
    pub health_checks: BTreeMap<Target, HealthCheck>,
    pub warnings: BTreeSet<String>,
    /// Its admin state is down.
    pub is_disabled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrontendPlan {
    pub frontend: Frontend,
    pub reach: Reach,
    /// What an entry node hashes.
    pub method: Method,
    pub stateful: Option<StatefulMethod>,
    /// `None` allows everyone.
    pub filter: Option<Filter>,
    /// Its address is this node's own.
    pub is_at_this_node: bool,
    /// This node takes none of the frontend's traffic from outside.
    pub excluded: bool,
    pub prefers_local: bool,
    pub keeps_destination: bool,
    pub proxy: proxy::Version,
    pub idle: Option<Duration>,
    pub connect: Option<Duration>,
    /// Ordered by address.
    pub backends: Vec<Backend>,
    pub http: Option<Arc<HttpPlan>>,
}

/// A policy that an entry node cannot follow by hashing alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatefulMethod {
    pub algorithm: Algorithm,
    pub method: Method,
    pub affinity: Option<Duration>,
    pub limit: Option<u32>,
    /// The nodes that choose, each at its own address and port zero. They do not depend on the
    /// backends, so that a client keeps its scheduler while those come and go.
    pub schedulers: Vec<TableEntry>,
}

impl StatefulMethod {
    /// Whether it goes by the number of live flows.
    pub fn counts(&self) -> bool {
        self.algorithm == Algorithm::LEAST || self.limit.is_some()
    }

    fn of(policy: &Policy, vip: IpAddr, plan: &ServicePlan, cluster: &Cluster) -> Option<Self> {
        let (affinity, limit) = (policy.affinity, policy.connection_limit);
        let (algorithm, method) = match policy.balancing {
            Balancing::Hash(_) if affinity.is_none() && limit.is_none() => return None,
            Balancing::Hash(method) => (Algorithm::HASH, method),
            Balancing::RoundRobin => (Algorithm::ROUND_ROBIN, Method::default()),
            Balancing::LeastConnections => (Algorithm::LEAST, Method::default()),
        };
        let scheduler = |(name, view): (&NodeName, &NodeView)| {
            let address = view.node.internal.iter().min().unwrap_or(&vip);
            TableEntry { backend: SocketAddr::new(*address, 0), node: name.clone(), weight: 1 }
        };
        let able = plan.entry_nodes(cluster);
        let all_drain = able.clone().all(|(_, view)| view.is_draining);
        let able = able.filter(|(_, view)| all_drain || !view.is_draining);
        let schedulers = if limit.is_some() {
            // One node's count is exact; several could each take the last place.
            Vec::from_iter(able.max_by_key(|(name, _)| owner::rank(vip, name)).map(scheduler))
        } else {
            able.map(scheduler).collect()
        };
        Some(Self { algorithm, method, affinity, limit, schedulers })
    }
}

impl FrontendPlan {
    /// The backends that get new flows from outside.
    pub fn rotation(&self) -> impl Iterator<Item = &Backend> + Clone {
        self.backends.iter().filter(|backend| backend.takes_outside_flows)
    }

    /// The backends as the datapath has them: for an HTTP pool, the listeners.
    pub fn targets(&self) -> &[Backend] {
        self.http.as_ref().map_or(&self.backends, |http| &http.listeners)
    }

    /// What an entry node's table is made of.
    pub fn table_entries(&self) -> Vec<TableEntry> {
        let entry = |backend: &Backend| TableEntry {
            backend: backend.address,
            node: backend.node.clone(),
            weight: backend.weight,
        };
        let open = self.targets().iter().filter(|target| target.takes_outside_flows);
        self.stateful.as_ref().map_or_else(|| open.map(entry).collect(), |it| it.schedulers.clone())
    }
}

/// `failures` gives what a node has reported about its backends of this Service.
pub fn plan<'a>(
    name: &Name,
    PlanInput { policy, filters, slices }: &PlanInput,
    rules: &Rules,
    cluster: &Cluster,
    failures: impl Fn(&str) -> &'a [Failure],
) -> ServicePlan {
    let mut plan =
        ServicePlan { is_disabled: policy.backend_pool.disabled, ..ServicePlan::default() };

    let policy = &*plan.spare_the_nodes(policy, rules);
    plan.exclude_nodes(policy, cluster);
    let reach = |&address: &IpAddr| (address, Reach::of(address, rules, cluster));
    let reaches = BTreeMap::from_iter(policy.addresses.iter().map(reach));
    let mut health = HealthLookup::new(policy, slices, &failures);
    let toward_listeners = policy.http.as_ref().map(|_| http::toward_listeners(policy));
    for (frontend, port) in policy.frontends() {
        let reach = reaches[&frontend.address];
        let endpoints =
            backends::endpoints(slices, Family::of(frontend.address), port, &mut plan.warnings);
        let mut backends = plan.backends(policy, frontend, &endpoints, cluster, &mut health);
        plan.rotate(policy, frontend, &mut backends);
        let is_tcp = frontend.protocol == Protocol::Tcp;
        let http = policy.http.as_ref().filter(|_| is_tcp).map(|settings| {
            let listeners = plan.listeners(frontend.address, cluster);
            HttpPlan::new(name, (policy, settings), listeners, &backends, &endpoints).into()
        });
        let policy = toward_listeners.as_ref().filter(|_| is_tcp).unwrap_or(policy);
        let stateful = StatefulMethod::of(policy, frontend.address, &plan, cluster);
        let is_udp = frontend.protocol == Protocol::Udp;
        plan.frontends.push(FrontendPlan {
            frontend,
            reach,
            method: match policy.balancing {
                Balancing::Hash(method) if stateful.is_none() => method,
                _ => Method::TWO_TUPLE,
            },
            filter: filters.get(frontend).cloned(),
            is_at_this_node: reach == Reach::Node
                && cluster.nodes[&cluster.this].has_address(frontend.address),
            excluded: plan.excluded_nodes.contains(&cluster.this),
            // At layer 2 one node receives everything, and keeping it there would idle the others.
            prefers_local: policy.local && stateful.is_none() && reach != Reach::Layer2,
            keeps_destination: policy.preserve_destination,
            proxy: if is_tcp { policy.proxy } else { proxy::Version::NONE },
            idle: if is_udp { policy.timeouts.udp_idle } else { policy.timeouts.idle },
            connect: policy.timeouts.connect.filter(|_| !is_udp),
            stateful,
            backends,
            http,
        });
    }
    plan.add_stand_ins(name);
    plan.keep_sources_at_own_addresses();
    plan.frontends.shrink_to_fit();
    plan
}

impl ServicePlan {
    pub fn endpoints(&self) -> BTreeSet<IpAddr> {
        let backends = self.frontends.iter().flat_map(|plan| &plan.backends);
        backends.map(|backend| backend.address.ip()).collect()
    }

    /// The live nodes that take its traffic from outside.
    fn entry_nodes<'a>(
        &self,
        cluster: &'a Cluster,
    ) -> impl Iterator<Item = (&'a NodeName, &'a NodeView)> + Clone {
        cluster.nodes.iter().filter(|(name, it)| it.alive && !self.excluded_nodes.contains(*name))
    }

    pub(super) fn has_no_node(&self, cluster: &Cluster) -> bool {
        self.entry_nodes(cluster).next().is_none()
    }

    fn exclude_nodes(&mut self, policy: &Policy, cluster: &Cluster) {
        if cluster.standalone {
            let why = "there are no Node objects to select from, so this node takes its traffic";
            self.warnings.extend((!policy.nodes.selects_all()).then(|| why.into()));
            return;
        }
        for (name, NodeView { node, .. }) in &cluster.nodes {
            if node.is_excluded() || !policy.nodes.matches(&node.labels) {
                self.excluded_nodes.insert(name.clone());
            }
        }
        if self.has_no_node(cluster) {
            self.warnings.insert(NO_NODE.into());
        }
    }

    fn backends(
        &mut self,
        policy: &Policy,
        frontend: Frontend,
        endpoints: &BTreeMap<SocketAddr, &Endpoint>,
        cluster: &Cluster,
        health: &mut HealthLookup,
    ) -> Vec<Backend> {
        let spec = policy.health_checks.of(frontend.protocol);
        let mut backends = Vec::with_capacity(endpoints.len());
        for (&address, endpoint) in endpoints {
            let node = backends::locate(endpoint, cluster);
            // Its Node may have been deleted because it is dead.
            if node.is_none() && endpoint.node.is_some() {
                self.warnings.insert(format!("endpoint {} is on no known node; set its nodeName to a Node's name, or remove that if it is a plain server", address.ip()));
                continue;
            }
            if policy.preserve_destination
                && !node.is_some_and(|node| cluster.nodes[node].has_address(address.ip()))
            {
                self.warnings.insert(format!("endpoint {} is not used: only a backend on a node's own address can be handed the VIP as destination", address.ip()));
                continue;
            }
            let target = Target { protocol: frontend.protocol, backend: address };
            // Every node judges a plain server for itself.
            let checked = health.failure(node.unwrap_or(&cluster.this), target);
            let backend = Backend::new(address, endpoint, node, checked, policy, cluster);
            if matches!(backend.locality, Locality::HERE | Locality::PLAIN_SERVER) {
                let this = &cluster.nodes[&cluster.this];
                self.warnings.extend(backends::caveat(&backend, policy, this));
                if let Some(spec) = spec.clone() {
                    self.health_checks.insert(target, HealthCheck { spec, ready: endpoint.ready });
                }
            }
            backends.push(backend);
        }
        backends.shrink_to_fit();
        backends
    }

    fn rotate(&mut self, policy: &Policy, frontend: Frontend, backends: &mut [Backend]) {
        if policy.backend_pool.disabled {
            self.warnings.insert("its admin state is down, so it refuses connections".into());
            return;
        }
        backends::choose_rotation(backends, |_| true, |it| it.takes_hairpin_flows = true);
        let may = |it: &Backend| !(policy.local && self.excluded_nodes.contains(&*it.node));
        let warning = backends::choose_rotation(backends, may, |it| it.takes_outside_flows = true);
        self.warnings.extend(warning.map(|warning| format!("{frontend} {warning}")));
        backends.iter_mut().for_each(|backend| backend.serving |= backend.is_in_rotation());
    }
}

#[cfg(test)]
mod tests {
    use std::borrow::Cow;

    use super::{
        super::State::{self, *},
        *,
    };
    use crate::{
        model::{EndpointSlice, Service, ServicePort},
        policy::evaluate,
    };

    fn port(port: u16) -> Vec<ServicePort> {
        let ports = [
            ("a", Protocol::Tcp, port),
            ("b", Protocol::Udp, port),
            ("c", Protocol::Udp, port + 1),
        ];
        ports.map(|(name, protocol, port)| ServicePort { name: name.into(), protocol, port }).into()
    }

    /// One endpoint on each of n1 to n3, as (ready, serving, terminating), some of them `down`.
    fn planned(conditions: [(bool, bool, bool); 3], down: &[u8], cluster: &Cluster) -> ServicePlan {
        let service = Service {
            ports: port(80),
            load_balancer_ip: "192.0.2.200".parse().ok(),
            ..Service::default()
        };
        let endpoint = |(n, (ready, serving, terminating))| Endpoint {
            address: [10, 244, n, 2].into(),
            node: None,
            name: None,
            ready,
            serving,
            terminating,
        };
        let slice = EndpointSlice {
            service: Name::default(),
            family: Family::V4,
            ports: port(8080),
            endpoints: (1..).zip(conditions).map(endpoint).collect(),
        };
        let failure = |&n: &u8| {
            let target =
                Target { protocol: Protocol::Tcp, backend: ([10, 244, n, 2], 8080).into() };
            Failure { target, down: true, error: "timed out".into() }
        };
        let failures: Vec<_> = down.iter().map(failure).collect();
        let spec = PlanInput {
            policy: Cow::Owned(evaluate(&service, None, &Rules::default()).policy.unwrap()),
            filters: Cow::default(),
            slices: vec![slice.into()].into(),
        };
        plan(&Name::default(), &spec, &Rules::default(), cluster, |_| &failures)
    }

    fn states(plan: &ServicePlan) -> Vec<(State, bool)> {
        plan.frontends[0]
            .backends
            .iter()
            .map(|backend| (backend.state, backend.is_in_rotation()))
            .collect()
    }

    #[test]
    fn a_summary_shows_a_change_of_endpoints_only_where_it_matters() {
        let cluster = Cluster::example(3);
        let (name, rules) = (Name::default(), Rules::default());
        let summaries = |conditions, down: &[u8], is_local| {
            Vec::from_iter(
                planned(conditions, down, &cluster).summaries(&name, is_local, &rules, &cluster),
            )
        };
        let (all, fewer) = ([READY; 3], [READY, LEAVING, STARTING]);
        assert_eq!(summaries(all, &[], false), summaries(fewer, &[], false));
        assert_ne!(summaries(all, &[], true), summaries(fewer, &[], true));
        assert_ne!(summaries(all, &[], false), summaries(all, &[2], false));
    }

    const READY: (bool, bool, bool) = (true, true, false);
    const LEAVING: (bool, bool, bool) = (false, true, true);
    const STARTING: (bool, bool, bool) = (false, false, false);

    #[test]
    fn only_the_fittest_backends_get_new_flows() {
        let cluster = Cluster::example(3);
        let plan = planned([READY, READY, LEAVING], &[2], &cluster);
        assert_eq!(states(&plan), [(Healthy, true), (Unhealthy, false), (Draining, false)]);
        assert!(plan.warnings.is_empty());
        assert_eq!(plan.health_checks.len(), 1, "a node checks only its own");

        let plan = planned([STARTING, LEAVING, STARTING], &[], &cluster);
        assert_eq!(states(&plan), [(NotReady, false), (Draining, true), (NotReady, false)]);
    }

    #[test]
    fn a_port_with_no_health_check_follows_that_of_the_same_backend_and_number() {
        let plan = planned([READY; 3], &[2], &Cluster::example(3));
        let second = plan.frontends.iter().map(|plan| &plan.backends[1]);
        let seen = second.map(|backend| (backend.state, backend.is_in_rotation()));
        let (failing, unprobed) = ((Unhealthy, false), (Unprobed, true));
        assert_eq!(Vec::from_iter(seen), [failing, failing, unprobed]);
    }

    #[test]
    fn a_service_is_degraded_once_no_backend_can_be_reached() {
        let mut cluster = Cluster::example(3);
        let mut reason_without_forwarding = |node: &str| {
            cluster.nodes.get_mut(node).unwrap().network.forwards = [false, true];
            let plan = planned([READY, READY, STARTING], &[], &cluster);
            plan.symptom(&Rules::default(), &cluster, None, |_| None, |_| None).map(|it| it.reason)
        };
        assert_eq!(reason_without_forwarding("n1"), None);
        assert_eq!(reason_without_forwarding("n2").unwrap(), "NotForwarding");
    }

    #[test]
    fn if_all_fail_the_ready_ones_stay_with_a_warning() {
        let plan = planned([READY, READY, STARTING], &[1, 2], &Cluster::example(3));
        assert_eq!(states(&plan), [(Unhealthy, true), (Unhealthy, true), (NotReady, false)]);
        assert!(plan.warnings.first().unwrap().contains("all its backends failing"));
    }

    #[test]
    fn a_dead_node_loses_its_backends_but_a_dead_agent_does_not() {
        let mut cluster = Cluster::example(3);
        cluster.nodes.get_mut("n2").unwrap().agent_alive = false;
        cluster.nodes.get_mut("n3").unwrap().alive = false;
        assert_eq!(
            states(&planned([READY; 3], &[], &cluster)),
            [(Healthy, true), (Healthy, true), (NodeDown, false)]
        );
    }

    #[test]
    fn a_node_that_does_not_forward_says_so() {
        let mut cluster = Cluster::example(3);
        cluster.nodes.get_mut("n1").unwrap().network.forwards = [false, true];
        assert!(
            planned([READY; 3], &[], &cluster).warnings.first().unwrap().contains("ip_forward")
        );
    }

    #[test]
    fn an_endpoint_on_no_known_node_is_a_plain_server_that_every_node_checks() {
        let plan = planned([READY; 3], &[], &Cluster::example(2));
        let server = &plan.frontends[0].backends[2];
        assert_eq!(
            (server.locality, server.nat),
            (Locality::PLAIN_SERVER, lb_common::net::mark::Nat::MASQUERADE)
        );
        assert_eq!(plan.health_checks.len(), 2);
    }
}
