//! `penstock explain`: follows a request from node to node, asking each one's programs.

use std::{
    fmt::{self, Display, Formatter},
    net::{IpAddr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use lb_common::pinned::counters::Reason;
use serde::Serialize;

use super::{
    output::{BAD, GOOD, Output, heading, json_name, paint},
    selection,
};
use crate::{
    agent::StateDir,
    api::{Basis, Hop, Request, local, status::Status},
    escape::Escaped,
    model::{Frontend, Protocol},
};

/// For a client that is given without one: the first ephemeral port.
const SOME_PORT: u16 = 49152;
/// An entry node, a scheduler node, a node with a detour, and a backend node.
const MAX_HOPS: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// A client outside the cluster; an IPv6 address with a port goes in brackets
    #[arg(value_name = "CLIENT[:PORT]", value_parser = client)]
    client: SocketAddr,
    /// A frontend; add /UDP or /SCTP if its port has TCP too
    #[arg(value_name = "VIP:PORT", value_parser = frontend)]
    frontend: (SocketAddr, Option<Protocol>),
    /// The node at which the packet arrives [default: the one that has the VIP, or else this one]
    #[arg(long, value_name = "NODE")]
    entry: Option<String>,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    output: Output,
}

fn client(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = || text.parse().map(|address: IpAddr| SocketAddr::new(address, 0));
    text.parse().or_else(|_| bare()).map_err(|_| "write an address, such as 198.51.100.10:40000")
}

fn frontend(text: &str) -> Result<(SocketAddr, Option<Protocol>), &'static str> {
    let (socket, protocol) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
    let socket =
        socket.parse().map_err(|_| "write an address and a port, such as 192.0.2.200:80")?;
    Ok((socket, protocol.map(selection::protocol).transpose()?))
}

#[derive(Serialize)]
struct Explanation {
    client: SocketAddr,
    frontend: Frontend,
    service: String,
    /// By the source ranges and the security groups.
    admitted: bool,
    /// None if it is refused, or not known before the flow begins.
    backend: Option<SocketAddr>,
    path: Vec<Hop>,
    notes: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let explanation = explain(options, &local::status(&options.state.state_dir)?)?;
    options.output.output.print(&explanation, &explanation.to_string())?;
    match explanation.path.last() {
        Some(Hop { node, reason: Some(reason), .. }) => bail!("node {node} drops it: {reason}"),
        _ => Ok(()),
    }
}

fn explain(options: &Options, status: &Status) -> Result<Explanation> {
    let (mut client, (vip, protocol)) = (options.client, options.frontend);
    ensure!(client.is_ipv4() == vip.is_ipv4(), "the client and the VIP are of different families");
    let matching = status.frontends().filter(|(_, it)| {
        it.frontend.socket() == vip && protocol.is_none_or(|given| given == it.frontend.protocol)
    });
    let (service, found) =
        matching.min_by_key(|(_, it)| it.frontend.protocol).with_context(|| {
            format!("no Service has the frontend {vip} on this node; `penstock status` lists them")
        })?;
    ensure!(
        !found.announced || found.owner.is_some() || options.entry.is_some(),
        "no node answers for {}, so no packet arrives; `penstock status` says why",
        vip.ip()
    );
    let has_no_port = client.port() == 0;
    if has_no_port {
        client.set_port(SOME_PORT);
    }
    let mut explanation = Explanation {
        client,
        frontend: found.frontend,
        service: service.name.to_string(),
        admitted: true,
        backend: None,
        path: Vec::new(),
        notes: Vec::new(),
    };
    let dir = &options.state.state_dir;
    let entry = options.entry.as_ref().or(found.owner.as_ref()).or(found.lender.as_ref());
    let first = match explanation.call(dir, entry.map(String::as_str), None) {
        // All nodes have the same tables.
        Err(error) if options.entry.is_none() && entry.is_some_and(|it| *it != status.node) => {
            explanation.notes.push(format!("{error:#}; this node stands in for it"));
            explanation.call(dir, None, None)
        }
        other => other,
    }?;
    if has_no_port && first.method == "five-tuple" {
        let note =
            format!("the client's port is hashed too; this is the way from port {SOME_PORT}");
        explanation.notes.push(note);
    }
    explanation.follow(dir, first);
    if found.http.is_some() {
        let note = "this is an HTTP pool, so that is a listener, which chooses for each request";
        explanation.notes.push(note.into());
    }
    Ok(explanation)
}

impl Explanation {
    fn call(&self, dir: &Path, node: Option<&str>, steered: Option<SocketAddr>) -> Result<Hop> {
        let request = Request::Explain { client: self.client, frontend: self.frontend, steered };
        local::call(dir, node, request)
            .with_context(|| format!("cannot ask {}", node.unwrap_or("this node")))
    }

    fn follow(&mut self, dir: &Path, first: Hop) {
        let mut hop = Some(first);
        while let Some(this) = hop.take().filter(|_| self.path.len() < MAX_HOPS) {
            self.admitted &= !this.drops_for(Reason::SourceRange);
            self.backend = this.backend;
            if let Some(next) = &this.next {
                let named = this.backend.unwrap_or(SocketAddr::new(self.frontend.address, 0));
                let answer = self.call(dir, Some(&next.node), Some(named));
                hop = answer.map_err(|error| self.notes.push(format!("{error:#}"))).ok();
            }
            self.path.push(this);
        }
    }
}

impl Display for Explanation {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { client, frontend, service, .. } = self;
        writeln!(out, "Client\t{client}\nFrontend\t{frontend} of Service {}", Escaped(service))?;
        let filter = match self.admitted {
            true => paint(GOOD, "admitted"),
            false => paint(BAD, "outside the source ranges or the security groups"),
        };
        writeln!(out, "Filter\t{filter}")?;
        if let Some(Hop { method, hash, bucket, buckets, .. }) = self.path.first() {
            writeln!(out, "Hash\t{hash:#010x} of the {method}: bucket {bucket} of {buckets}")?;
        }
        writeln!(out, "Backend\t{}", self.backend.map_or("-".into(), |it| it.to_string()))?;
        writeln!(out, "\n{}", heading("NODE\tGOES BY\tAND"))?;
        for hop in &self.path {
            writeln!(out, "{}\t{}\t{}", Escaped(&hop.node), Escaped(basis(hop)), action(hop))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {}", Escaped(note)))
    }
}

fn basis(hop: &Hop) -> String {
    match hop.basis {
        Basis::Refusal => "-".into(),
        Basis::Table => "the hash".into(),
        Basis::Flow => format!("the flow's record ({})", json_name(hop.flow)),
        Basis::Choice => "its choice for this flow".into(),
        Basis::Detour => "where it has found the flow".into(),
        Basis::Affinity => "the client's affinity".into(),
        Basis::Open => hop.choice.clone().unwrap_or_default(),
    }
}

fn action(hop: &Hop) -> String {
    match (&hop.reason, &hop.next, hop.backend) {
        (Some(reason), ..) => paint(BAD, format_args!("drops it: {reason}")),
        (_, Some(next), _) => {
            let [node, device] = [&next.node, &next.device].map(Escaped);
            format!("tunnels it to {node}, by {device} and {}", next.mac)
        }
        (.., Some(backend)) => format!("delivers it to {backend}"),
        _ => "chooses a backend when the flow begins".into(),
    }
}
