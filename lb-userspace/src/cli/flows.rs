//! `penstock flows`: reads the pinned tables a batch at a time, and prints as it goes.

use std::{collections::BTreeMap, fmt::Write, io::ErrorKind, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use lb_common::{
    net::time::Timestamp,
    pinned::flow::{FlowEntry, Origin, Tuple},
};
use serde::Serialize;

use super::{
    output::{Format, Output, heading, json_name, print, print_json},
    selection::Selection,
};
use crate::{
    agent::StateDir,
    api::{FlowState, local},
    dataplane::bpf,
    diag,
    escape::Escaped,
    model::{Frontend, Protocol},
};

/// So many lines share their columns, and wait to be printed.
const PAGE: u64 = 1000;

#[derive(clap::Args)]
pub struct Options {
    /// Only those of this Service
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    #[command(flatten)]
    selection: Selection,
    /// Only those in this state [default: all but closed]
    #[arg(long)]
    state: Option<FlowState>,
    /// How many to print; 0 for all. The rest are only counted
    #[arg(long, value_name = "COUNT", default_value_t = PAGE)]
    limit: u64,
    #[command(flatten)]
    dir: StateDir,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Flow<'a> {
    service: Option<&'a str>,
    protocol: Protocol,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    /// What the backend is told, before any masquerade.
    seen_as: SocketAddr,
    origin: &'static str,
    state: FlowState,
    idle_seconds: u64,
}

impl<'a> Flow<'a> {
    fn of(
        key: &Tuple,
        entry: &FlowEntry,
        services: &'a BTreeMap<Frontend, String>,
        now: Timestamp,
    ) -> Option<Self> {
        let (protocol, frontend) =
            (Protocol::numbered(key.protocol)?, SocketAddr::from(key.destination()));
        let service = Frontend { address: frontend.ip(), port: frontend.port(), protocol };
        Some(Self {
            service: services.get(&service).map(String::as_str),
            protocol,
            client: key.source().into(),
            frontend,
            backend: entry.to.destination().into(),
            seen_as: entry.to.source().into(),
            origin: match entry.origin {
                Origin::OUTSIDE => "uplink",
                Origin::HOST => "host",
                _ => "pod",
            },
            state: FlowState::of(entry),
            idle_seconds: Duration::from_nanos(now.0.saturating_sub(entry.seen.0)).as_secs(),
        })
    }

    fn row(&self) -> String {
        let Self { protocol, client, frontend, backend, origin, idle_seconds: idle, .. } = self;
        let (service, state) = (Escaped(self.service.unwrap_or("-")), json_name(self.state));
        format!(
            "{service}\t{protocol}\t{client}\t{frontend}\t{backend}\t{origin}\t{state}\t{idle}s\n"
        )
    }
}

pub fn run(options: &Options) -> Result<()> {
    let (status, filter) = (local::status(&options.dir.state_dir)?, options.selection.filter()?);
    let services = status.frontends().map(|(service, it)| (it.frontend, service.name.to_string()));
    let services = BTreeMap::from_iter(services);
    let qualify = |it: &str| if it.contains('/') { it.into() } else { format!("default/{it}") };
    let wanted = options.service.as_deref().map(qualify);
    if let Some(name) = &wanted {
        ensure!(services.values().any(|it| it == name), "this node serves no Service {name}");
    }

    let is_json = options.output.output == Format::Json;
    let mut printed = Ok(());
    let mut flush = |page: &mut String| {
        if printed.is_ok() {
            printed = if is_json { print_json(page) } else { print(page) };
        }
        page.clear();
    };
    let names = "SERVICE\tPROTO\tCLIENT\tFRONTEND\tBACKEND\tFROM\tSTATE\tIDLE";
    let mut page = if is_json { "{\"flows\": [".into() } else { heading(names) + "\n" };
    let (mut matched, now) = (0, bpf::now());
    let limit = if options.limit == 0 { u64::MAX } else { options.limit };
    bpf::for_each_flow(&diag::pins(&status)?, |key, entry| {
        let state = FlowState::of(entry);
        let is_wanted = filter.takes(key, &entry.to)
            && options.state.map_or(state != FlowState::Closed, |wanted| wanted == state);
        let flow = is_wanted.then(|| Flow::of(key, entry, &services, now)).flatten();
        let is_of_service = |flow: &Flow| wanted.is_none() || flow.service == wanted.as_deref();
        let Some(flow) = flow.filter(is_of_service) else { return };
        matched += 1;
        if matched <= limit {
            let comma = if matched == 1 { "" } else { "," };
            page += &match is_json {
                true => format!("{comma}\n  {}", serde_json::to_string(&flow).unwrap_or_default()),
                false => flow.row(),
            };
            if matched % PAGE == 0 {
                flush(&mut page);
            }
        }
    })?;
    if is_json {
        writeln!(page, "\n], \"matched\": {matched}}}")?;
    } else if matched > limit {
        writeln!(page, "{limit} of {matched} flows; narrow them down, or give --limit 0")?;
    }
    flush(&mut page);
    match printed {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot print"),
    }
}
