//! The status, as a person reads it.

use std::{
    collections::BTreeMap,
    fmt::{self, Formatter},
    time::Duration,
};

use itertools::Itertools;

use crate::{
    api::status::{Backend, FrontendStatus, Listener, Mode, Occupancy, Service, Status},
    cli::output::{BAD, GOOD, HEADING, WARNING, heading, json_name, paint},
    plan::State,
    policy::{Effect, ServiceVerdict},
};

pub fn write(out: &mut Formatter, status: &Status) -> fmt::Result {
    node(out, status)?;
    peers(out, status)?;
    tables(out, status)?;
    status.services.iter().try_for_each(|it| service(out, it))?;
    if !status.problems.is_empty() {
        writeln!(out, "\n{}", paint(BAD, "Problems:"))?;
    }
    status.problems.iter().try_for_each(|problem| writeln!(out, "  {problem}"))
}

fn node(out: &mut Formatter, status: &Status) -> fmt::Result {
    let state = match (status.ready, status.draining) {
        (false, _) => paint(WARNING, "starting"),
        (true, false) => paint(GOOD, "ready"),
        (true, true) => paint(WARNING, "draining"),
    };
    let name = paint(HEADING, format_args!("Node {}", status.node));
    writeln!(out, "{name}: {state} (penstock {})", status.version)?;
    for interface in &status.interfaces {
        match &interface.mode {
            Mode::Native => writeln!(out, "  uplink {}: native XDP", interface.name)?,
            Mode::Tc { reason } => writeln!(out, "  uplink {}: tc ({reason})", interface.name)?,
        }
    }
    writeln!(out, "  pod devices: {}", status.pod_devices)?;
    if status.stale_seconds > 0 {
        let age = humantime::format_duration(Duration::from_secs(status.stale_seconds));
        writeln!(out, "  objects: last known to be current {} ago", paint(WARNING, age))?;
    }
    if !status.attracts.is_empty() {
        writeln!(out, "  routes for BGP: {}", status.attracts.iter().format(", "))?;
    }
    match &status.key {
        Some(key) if key.accepts_two => writeln!(out, "  cluster key: changing to {}", key.newest)?,
        Some(key) => writeln!(out, "  cluster key: {}", key.newest)?,
        None => {}
    }
    if status.moving_flows {
        writeln!(out, "  the flows are moving to tables of another size or layout")?;
    }
    if let Some(Listener { connections, connection_limit: limit, sessions, events }) = &status.http
    {
        writeln!(out, "  HTTP: {connections} of {limit} connections, {sessions} sessions")?;
        writeln!(out, "  HTTP events: {}", counts(events))?;
    }
    writeln!(out, "  drops: {}", counts(&status.drops))
}

fn counts(all: &BTreeMap<String, u64>) -> String {
    let some = all.iter().filter(|(_, count)| **count > 0);
    let some = some.map(|(name, count)| format!("{count} {name}")).join(", ");
    if some.is_empty() { "none".into() } else { some }
}

fn peers(out: &mut Formatter, status: &Status) -> fmt::Result {
    if !status.peers.is_empty() {
        writeln!(out, "\n  {}", heading("PEER\tSTATE"))?;
    }
    status.peers.iter().try_for_each(|peer| {
        let state = match (peer.alive, peer.agent_alive) {
            (true, true) if peer.draining => paint(WARNING, "draining"),
            (true, true) => paint(GOOD, "up"),
            (true, false) => paint(WARNING, "forwarding, but its agent is silent"),
            (false, true) => paint(BAD, "its agent answers, but it does not forward"),
            (false, false) => paint(BAD, "down"),
        };
        writeln!(out, "  {}\t{state}", peer.name)
    })
}

fn tables(out: &mut Formatter, Status { flows, flow_limits, slots, .. }: &Status) -> fmt::Result {
    let flows = [
        ("established flows", flows.established, flow_limits.established),
        ("half-open flows", flows.half_open, flow_limits.half_open),
        ("detours", flows.detours, flow_limits.detours),
    ];
    let slots =
        slots.iter().map(|(name, &Occupancy { used, limit })| (&**name, used.into(), limit.into()));
    writeln!(out, "\n  {}", heading("TABLE\tUSED\tLIMIT\tFULL"))?;
    flows.into_iter().chain(slots).try_for_each(|(name, used, limit)| {
        let share = (100 * used).checked_div(limit).unwrap_or(0);
        let share = paint(if share < 75 { GOOD } else { BAD }, format_args!("{share}%"));
        writeln!(out, "  {name}\t{used}\t{limit}\t{share}")
    })
}

fn service(out: &mut Formatter, service: &Service) -> fmt::Result {
    let name = paint(HEADING, format_args!("Service {}", service.name));
    let verdict =
        paint(if service.verdict == ServiceVerdict::Served { GOOD } else { BAD }, service.verdict);
    let kept = if service.serving_last_good { "; its last good version keeps serving" } else { "" };
    writeln!(out, "\n{name}: {verdict}{kept}")?;
    service.description.iter().try_for_each(|description| writeln!(out, "  {description}"))?;
    if !service.tags.is_empty() {
        writeln!(out, "  tags: {}", service.tags.iter().format(", "))?;
    }
    if let Some(symptom) = &service.symptom {
        writeln!(out, "  {}: {}", paint(BAD, &symptom.reason), symptom.message)?;
    }
    for finding in service.findings.iter().filter(|finding| finding.effect != Effect::Honoured) {
        writeln!(out, "  {finding}")?;
    }
    let warn = |warning| writeln!(out, "  {}: {warning}", paint(WARNING, "warning"));
    service.warnings.iter().try_for_each(warn)?;
    service.frontends.iter().try_for_each(|it| frontend(out, it))
}

fn frontend(out: &mut Formatter, status: &FrontendStatus) -> fmt::Result {
    let owner = match &status.owner {
        Some(owner) => format!("owned by {owner}"),
        None if status.announced => paint(BAD, "owned by nobody"),
        None => "routed".into(),
    };
    let packets = status.requests.packets;
    writeln!(out, "  {}, {owner}, {packets} packets entered here", status.frontend)?;
    if let Some(http) = &status.http {
        let open = http.listeners.iter().filter(|it| it.in_rotation && !it.inside_only);
        let nodes = Vec::from_iter(open.map(|listener| &*listener.node));
        let nodes = if nodes.is_empty() { paint(BAD, "no node") } else { nodes.join(", ") };
        let persistence = http.persistence.as_deref().unwrap_or("no");
        writeln!(out, "    HTTP pool with {persistence} persistence, read by {nodes}")?;
    }
    if !status.backends.is_empty() {
        writeln!(out, "    {}", heading("BACKEND\tNODE\tSTATE\tREQUESTS\tREPLIES\tNOTES"))?;
    }
    status.backends.iter().try_for_each(|it| backend(out, it))
}

fn backend(out: &mut Formatter, backend: &Backend) -> fmt::Result {
    let Backend { node, state, weight, requests, replies, http_requests, .. } = backend;
    let style = match state {
        State::Healthy => GOOD,
        State::Unprobed | State::Draining | State::NotReady => WARNING,
        State::Unhealthy | State::NodeDown => BAD,
    };
    let notes = [
        (*weight > 1).then(|| format!("weight {weight}")),
        backend.backup.then(|| "backup".into()),
        backend.connections.map(|live| format!("{live} connections")),
        (!backend.in_rotation).then(|| "out of rotation".into()),
        backend.error.as_ref().map(|error| format!("last failed probe: {error}")),
    ];
    let node = if node.is_empty() { "(no node)" } else { node };
    let state = paint(style, json_name(state));
    let requests = http_requests.unwrap_or(requests.packets);
    let replies = if http_requests.is_some() { "-".into() } else { replies.packets.to_string() };
    let notes = notes.iter().flatten().join(", ");
    writeln!(out, "    {}\t{node}\t{state}\t{requests}\t{replies}\t{notes}", backend.socket())
}
