//! The metrics. `docs/metrics.md` describes them; scripts rely on their names and labels.

use std::{
    collections::BTreeSet,
    fmt,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{
        MetricType::{self, Counter, Gauge},
        counter::ConstCounter,
        gauge::ConstGauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

use crate::{
    api::status::{Backend, FlowCounts, FrontendStatus, Listener, Mode, Service, Status, Traffic},
    model::Name,
    plan::Cause,
    policy::ServiceVerdict,
};

/// What the agent measures of itself, rather than reads when asked.
pub struct Meters {
    reconcile: Histogram,
    ready: AtomicBool,
    limit: usize,
}

impl Meters {
    pub fn new(limit: usize) -> Self {
        let reconcile = Histogram::new(exponential_buckets(0.000_25, 4.0, 9));
        Self { reconcile, ready: AtomicBool::new(false), limit }
    }

    pub fn reconciled(&self, took: Duration, ready: bool) {
        self.reconcile.observe(took.as_secs_f64());
        self.ready.store(ready, Ordering::Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    pub fn render(&self, status: Status) -> Result<String, fmt::Error> {
        let mut registry = Registry::with_prefix("penstock");
        let help = "Time from news to the kernel being up to date";
        let times = self.reconcile.clone();
        registry.register_with_unit("reconcile_duration", help, Unit::Seconds, times);
        registry.register_collector(Box::new(Figures { status, limit: self.limit }));
        let mut text = String::new();
        text::encode(&mut text, &registry).map(|()| text)
    }
}

type Labels = Vec<(&'static str, String)>;

/// The encoder writes a value as it is, and names in files may hold anything.
fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    // Some readers end a line at Unicode's separators too.
    let is_unsafe =
        |it: char| it.is_control() || matches!(it, '\\' | '"' | '\u{2028}' | '\u{2029}');
    labels.iter().cloned().chain([(name, value.to_string().replace(is_unsafe, "_"))]).collect()
}

fn label(name: &'static str, value: impl ToString) -> Labels {
    with(&Vec::new(), name, value)
}

struct Writer<'a>(DescriptorEncoder<'a>);

impl Writer<'_> {
    fn family(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        samples.into_iter().try_for_each(|(labels, value)| {
            match (kind, family.encode_family(&labels)?) {
                (Counter, sample) => ConstCounter::new(value).encode(sample),
                (_, sample) => ConstGauge::new(value).encode(sample),
            }
        })
    }

    /// Writes a gauge that has no labels.
    fn gauge(&mut self, name: &str, help: &str, unit: Option<&Unit>, value: u64) -> fmt::Result {
        ConstGauge::new(value).encode(self.0.encode_descriptor(name, help, unit, Gauge)?)
    }

    fn traffic(&mut self, name: &str, help: &str, samples: Vec<(Labels, Traffic)>) -> fmt::Result {
        let packets = samples.iter().map(|(labels, traffic)| (labels.clone(), traffic.packets));
        self.family(Counter, &format!("{name}_packets"), &format!("Packets {help}"), packets)?;
        let bytes = samples.into_iter().map(|(labels, traffic)| (labels, traffic.bytes));
        let help = format!("Bytes of IP packets {help}");
        self.family(Counter, &format!("{name}_bytes"), &help, bytes)
    }
}

/// A status, of which only so many frontends and backends are shown.
#[derive(Debug)]
struct Figures {
    status: Status,
    limit: usize,
}

impl Collector for Figures {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = Writer(encoder);
        self.encode_services(&mut out)?;
        self.status.http.iter().try_for_each(|listener| listener.encode(&mut out))?;
        self.status.encode_node(&mut out)
    }
}

fn naming(Name { namespace, name }: &Name) -> Labels {
    with(&label("namespace", namespace), "service", name)
}

fn labels_of(service: &Service, status: &FrontendStatus) -> Labels {
    with(&naming(&service.name), "frontend", status.frontend)
}

impl Figures {
    /// Those that are `quiet` are the first to be left out. Returns how many are.
    fn select<T>(&self, all: impl Iterator<Item = T>, quiet: impl Fn(&T) -> bool) -> (Vec<T>, u64) {
        let mut all = Vec::from_iter(all);
        all.sort_by_key(quiet);
        let omitted = all.drain(self.limit.min(all.len())..).count();
        (all, omitted as u64)
    }

    fn encode_services(&self, out: &mut Writer) -> fmt::Result {
        let status = &self.status;
        let (frontends, frontends_omitted) =
            self.select(status.frontends(), |(_, it)| it.requests.packets == 0);
        let requests = frontends.iter().map(|(service, it)| (labels_of(service, it), it.requests));
        out.traffic("frontend", "that entered the balancer at this node", requests.collect())?;
        let owned = frontends.iter().filter(|(_, it)| it.owner.as_ref() == Some(&status.node));
        let owned = BTreeSet::from_iter(owned.map(|(_, it)| it.frontend.address));
        let owned = owned.into_iter().map(|vip| (label("address", vip), 1));
        out.family(Gauge, "address_owned", "The VIPs that this node answers for", owned)?;

        // Every node knows every backend, but most see traffic for their own alone.
        let is_own = |it: &Backend| it.node == status.node || it.node.is_empty();
        let is_used = |it: &Backend| it.requests.packets > 0 || it.http_requests > Some(0);
        let all = status.frontends().flat_map(|(service, frontend)| {
            let relevant = frontend.backends.iter().filter(|it| is_own(it) || is_used(it));
            relevant.map(move |backend| (service, frontend, backend))
        });
        let (backends, backends_omitted) = self.select(all, |(.., it)| !is_used(it));
        let backends = Vec::from_iter(backends.into_iter().map(|(service, frontend, backend)| {
            (with(&labels_of(service, frontend), "backend", backend.socket()), backend)
        }));
        let translated = backends.iter().flat_map(|(labels, backend)| {
            [("request", backend.requests), ("reply", backend.replies)]
                .map(|(direction, traffic)| (with(labels, "direction", direction), traffic))
        });
        out.traffic("backend", "that this node translated for a backend", translated.collect())?;
        let requests =
            backends.iter().filter_map(|(labels, it)| Some((labels.clone(), it.http_requests?)));
        let help = "Requests that this node gave to a backend";
        out.family(Counter, "http_requests", help, requests)?;
        let own = || backends.iter().filter(|(_, backend)| is_own(backend));
        let in_rotation = own().map(|(labels, it)| (labels.clone(), it.in_rotation.into()));
        let help = "Whether a backend on this node gets new flows";
        out.family(Gauge, "backend_in_rotation", help, in_rotation)?;
        let probes = own().filter_map(|(labels, backend)| Some((labels, backend.probes?)));
        let probes = probes.flat_map(|(labels, counts)| {
            [("passed", counts.passed), ("failed", counts.failed)]
                .map(|(result, count)| (with(labels, "result", result), count))
        });
        out.family(Counter, "probes", "Probes of this node's backends", probes)?;

        let omitted = [("frontends", frontends_omitted), ("backends", backends_omitted)];
        let omitted = omitted.map(|(table, count)| (label("table", table), count));
        out.family(Gauge, "omitted", "Those beyond --metrics-limit, which have no metrics", omitted)
    }
}

impl Listener {
    fn encode(&self, out: &mut Writer) -> fmt::Result {
        let gauges = [
            ("http_connections", "Clients' connections to HTTP pools", self.connections),
            ("http_connection_limit", "How many of those this node takes", self.connection_limit),
            ("http_sessions", "The applications' cookies that it remembers", self.sessions),
        ];
        for (name, help, value) in gauges {
            out.gauge(name, help, None, value)?;
        }
        let events = self.events.iter().map(|(event, &count)| (label("event", event), count));
        out.family(Counter, "http_events", "Refusals, failures and retries of HTTP pools", events)
    }
}

impl Status {
    fn encode_node(&self, out: &mut Writer) -> fmt::Result {
        let tables = |FlowCounts { established, half_open, detours }| {
            [("established", established), ("half_open", half_open), ("detour", detours)]
                .map(|(table, count)| (label("table", table), count))
        };
        out.family(Gauge, "flows", "Flows that the last sweep left", tables(self.flows))?;
        out.family(Gauge, "flow_limit", "Flows that a table can hold", tables(self.flow_limits))?;
        let slots = || self.slots.iter().map(|(table, slots)| (label("table", table), slots));
        let used = slots().map(|(table, slots)| (table, u64::from(slots.used)));
        out.family(Gauge, "slots", "Places that Services take in a table", used)?;
        let limits = slots().map(|(table, slots)| (table, u64::from(slots.limit)));
        out.family(Gauge, "slot_limit", "Places that a table has", limits)?;
        let events = self.flow_events.iter().map(|(event, &count)| (label("event", event), count));
        out.family(Counter, "flow_events", "Steps in the lives of flows", events)?;
        let drops = self.drops.iter().map(|(reason, &count)| (label("reason", reason), count));
        out.family(Counter, "drops", "Packets that were dropped or refused", drops)?;

        let modes = self.interfaces.iter().map(|interface| {
            let mode = if interface.mode == Mode::Native { "native" } else { "tc" };
            (with(&label("interface", &interface.name), "mode", mode), 1)
        });
        out.family(Gauge, "attach_mode", "How an uplink's packets reach the programs", modes)?;
        let peers = self.peers.iter().flat_map(|peer| {
            let labels = label("node", &peer.name);
            [
                (with(&labels, "part", "datapath"), peer.alive.into()),
                (with(&labels, "part", "agent"), peer.agent_alive.into()),
            ]
        });
        out.family(Gauge, "peer_up", "Whether another node answers", peers)?;
        let degraded = Cause::ALL.map(|cause| {
            let (symptoms, name) = (self.services.iter().flat_map(|it| &it.symptom), cause.name());
            let count = symptoms.filter(|symptom| symptom.reason == name).count();
            (label("reason", name), count as u64)
        });
        let help = "Services that have an address and serve nobody";
        out.family(Gauge, "services_degraded", help, degraded)?;
        // None is left out for --metrics-limit, since its alert would be too.
        let each = self.services.iter().filter_map(|service| {
            Some((with(&naming(&service.name), "reason", &service.symptom.as_ref()?.reason), 1))
        });
        out.family(Gauge, "service_degraded", "Each of those Services, with its reason", each)?;
        let count = |verdict| {
            self.services.iter().filter(|service| service.verdict == verdict).count() as u64
        };
        let services = [ServiceVerdict::Served, ServiceVerdict::Refused]
            .map(|verdict| (label("verdict", verdict), count(verdict)));
        let help = "Services, by the verdict on their latest version";
        out.family(Gauge, "services", help, services)?;
        let help = "Time since the cluster's objects were last known to be current";
        out.gauge("objects_stale", help, Some(&Unit::Seconds), self.stale_seconds)?;
        let help = "Problems that `penstock status` lists";
        out.gauge("problems", help, None, self.problems.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_can_break_its_line_or_steer_a_terminal() {
        let name = "a\\\"\n\r\t\0\x1b\x7f\u{85}\u{9b}\u{2028}é";
        let status = Status { drops: [(name.into(), 1)].into(), ..Status::default() };
        let text = Meters::new(1).render(status).unwrap();
        assert!(text.contains("\npenstock_drops_total{reason=\"a___________é\"} 1\n"), "{text}");
    }
}
