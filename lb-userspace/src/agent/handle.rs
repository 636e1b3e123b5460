//! How the servers put their questions to the agent's loop, and do the slow part themselves.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

use super::{drain::Progress, reconcile::Agent, status::Status};
use crate::api::local::Request;
use crate::{
    api::{
        Errand, Kit, Report,
        peer::{AgentEndpoint, GatedPod, Handler, Verdict},
    },
    model::Name,
    plan::Symptom,
};

const STARTING: &str = "the agent is still starting";

/// What the servers want to know, and where the answer goes.
pub enum Command {
    Status(oneshot::Sender<Status>),
    Readiness(Vec<GatedPod>, oneshot::Sender<Vec<Verdict>>),
    Drain(Request, oneshot::Sender<Progress>),
    Symptoms(Name, oneshot::Sender<Option<Vec<(Name, Symptom)>>>),
    /// With this node's own post.
    Kit(oneshot::Sender<Option<(Kit, Option<AgentEndpoint>)>>),
}

#[derive(Clone)]
pub struct AgentHandle(pub mpsc::Sender<Command>);

impl AgentHandle {
    pub async fn status(&self) -> Option<Status> {
        self.ask(Command::Status).await
    }

    pub async fn drain(&self, request: Request) -> Option<Progress> {
        self.ask(|answer| Command::Drain(request, answer)).await
    }

    /// Has `node` run an errand, or with none this one.
    pub async fn delegate(&self, node: Option<&str>, errand: Errand) -> Report {
        self.try_to_delegate(node, errand).await.map_err(|error| format!("{error:#}"))
    }

    async fn try_to_delegate(&self, node: Option<&str>, errand: Errand) -> Result<Value> {
        if let (None, Errand::Symptoms { after }) = (node, &errand) {
            let symptoms = self.ask(|answer| Command::Symptoms(after.clone(), answer)).await;
            return Ok(json!(symptoms.flatten().context("the agent is starting, or cut off")?));
        }
        let (kit, post) = self.ask(Command::Kit).await.flatten().context(STARTING)?;
        let Some(name) = node.filter(|&node| node != kit.this) else {
            return spawn_blocking(move || kit.run(&errand)).await?;
        };
        let node = kit.nodes.get(name).with_context(|| format!("no Node is named {name}"))?;
        let post = post.context("this node has no cluster key")?;
        AgentEndpoint { addresses: node.internal.clone(), ..post }.send_on(&errand).await
    }

    async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.0.send(question(answer)).await.ok()?;
        answered.await.ok()
    }
}

impl Handler for AgentHandle {
    async fn judge(&self, pods: Vec<GatedPod>) -> Option<Vec<Verdict>> {
        self.ask(|answer| Command::Readiness(pods, answer)).await
    }

    async fn run(&self, errand: Errand) -> Report {
        self.delegate(None, errand).await
    }
}

impl Agent {
    pub(super) fn kit(&self) -> Option<(Kit, Option<AgentEndpoint>)> {
        let inputs = self.state.inputs.as_ref().filter(|_| self.state.ready)?;
        let nodes = self.state.cluster.nodes.iter();
        let kit = Kit {
            this: self.membership.name.clone(),
            nodes: nodes.map(|(name, view)| (name.clone(), view.node.clone())).collect(),
            host: inputs.host.clone(),
            links: self.state.links.clone(),
            pins: self.datapath.pins.clone(),
        };
        Some((kit, self.membership.post()))
    }
}
