//! The rates between one status and the next.

use std::{
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
    io::{IsTerminal, stdout},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::Serialize;

use crate::{
    api::{
        local,
        status::{Backend, FrontendStatus, Status},
    },
    cli::output::{BAD, Format, HEADING, heading, paint, print, print_json, print_raw},
    escape::Escaped,
    model::Frontend,
};

/// How many frontends a screen shows.
const BUSIEST: usize = 20;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// All are for one second.
#[derive(Serialize)]
struct Rates {
    node: String,
    /// The busiest first.
    frontends: Vec<FrontendRates>,
    flow_events: BTreeMap<String, f64>,
    drops: BTreeMap<String, f64>,
}

#[derive(Serialize)]
struct FrontendRates {
    service: String,
    #[serde(flatten)]
    frontend: Frontend,
    entered_packets: f64,
    entered_bytes: f64,
    delivered_packets: f64,
    reply_packets: f64,
    reply_bytes: f64,
}

pub fn run(state_dir: &Path, interval: Duration, format: Format) -> Result<()> {
    let (mut before, mut then) = (local::status(state_dir)?, Instant::now());
    loop {
        thread::sleep(interval);
        let (status, now) = (local::status(state_dir)?, Instant::now());
        let rates = Rates::between(&before, &status, now - then);
        let printed = match format {
            Format::Json => print_json(&(serde_json::to_string(&rates)? + "\n")),
            Format::Text => print_raw(if stdout().is_terminal() { CLEAR_SCREEN } else { "\n" })
                .and_then(|()| print(&rates.to_string())),
        };
        if printed.is_err() {
            return Ok(());
        }
        (before, then) = (status, now);
    }
}

fn sum(frontend: &FrontendStatus, count: fn(&Backend) -> u64) -> u64 {
    frontend.backends.iter().map(count).sum()
}

impl Rates {
    fn between(before: &Status, after: &Status, elapsed: Duration) -> Self {
        // A counter starts again with its agent, and a backend's leaves with it.
        let rate = |old: u64, new: u64| new.saturating_sub(old) as f64 / elapsed.as_secs_f64();
        let each = |old: &BTreeMap<String, u64>, new: &BTreeMap<String, u64>| {
            let rate_of =
                |(name, &new): (&String, _)| Some((name.clone(), rate(*old.get(name)?, new)));
            new.iter().filter_map(rate_of).collect()
        };
        let known = BTreeMap::from_iter(before.frontends().map(|(_, it)| (it.frontend, it)));
        let mut frontends = Vec::new();
        for (service, status) in after.frontends() {
            let old = known.get(&status.frontend).copied();
            let rate_of =
                |count: fn(&FrontendStatus) -> u64| rate(old.map_or(0, count), count(status));
            frontends.push(FrontendRates {
                service: service.name.to_string(),
                frontend: status.frontend,
                entered_packets: rate_of(|it| it.requests.packets),
                entered_bytes: rate_of(|it| it.requests.bytes),
                delivered_packets: rate_of(|it| sum(it, |backend| backend.requests.packets)),
                reply_packets: rate_of(|it| sum(it, |backend| backend.replies.packets)),
                reply_bytes: rate_of(|it| sum(it, |backend| backend.replies.bytes)),
            });
        }
        let work =
            |it: &FrontendRates| it.entered_packets + it.delivered_packets + it.reply_packets;
        frontends.sort_by(|a, b| work(b).total_cmp(&work(a)));
        Self {
            node: after.node.clone(),
            frontends,
            flow_events: each(&before.flow_events, &after.flow_events),
            drops: each(&before.drops, &after.drops),
        }
    }
}

impl Display for Rates {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "{}\n", paint(HEADING, format_args!("Node {}, each second", self.node)))?;
        let names = "SERVICE\tFRONTEND\tENTERED\tMBIT\tDELIVERED\tREPLIES\tMBIT";
        writeln!(out, "{}", heading(names))?;
        for it in self.frontends.iter().take(BUSIEST) {
            let [entered, replied] = [it.entered_bytes, it.reply_bytes].map(|bytes| bytes / 125e3);
            write!(out, "{}\t{}\t", Escaped(&it.service), it.frontend)?;
            write!(out, "{:.0}\t{entered:.2}\t{:.0}\t", it.entered_packets, it.delivered_packets)?;
            writeln!(out, "{:.0}\t{replied:.2}", it.reply_packets)?;
        }
        if self.frontends.len() > BUSIEST {
            writeln!(out, "and {} that are less busy", self.frontends.len() - BUSIEST)?;
        }
        writeln!(out)?;
        let kinds = [("flows".into(), &self.flow_events), (paint(BAD, "drops"), &self.drops)];
        for (kind, rates) in kinds {
            for (name, rate) in rates.iter().filter(|(_, rate)| **rate > 0.0) {
                writeln!(out, "{kind}\t{name}\t{rate:.1}")?;
            }
        }
        Ok(())
    }
}
