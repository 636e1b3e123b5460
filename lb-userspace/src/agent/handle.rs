//! The API's handler. It sends commands to the agent's loop, and does the slow part itself.

use anyhow::{Context, Result};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

use crate::{
    api::{
        DrainAction, GatedPod, Handler, Readiness, Request, Response,
        peer::AgentEndpoint,
        status::{DrainProgress, Status},
    },
    dataplane::bpf::Explainer,
    diag::Diagnostics,
    model::Name,
    plan::Symptom,
};

const NOT_RUNNING: &str = "the agent is starting or stopping";

/// Each has the channel for its reply, which closes if the caller gives up.
pub enum Command {
    Status(oneshot::Sender<Status>),
    Readiness(Vec<GatedPod>, oneshot::Sender<Vec<Readiness>>),
    Drain(DrainAction, oneshot::Sender<DrainProgress>),
    Symptoms(Name, oneshot::Sender<Option<Vec<(Name, Symptom)>>>),
    /// With this node's own endpoint.
    Diagnostics(oneshot::Sender<Option<(Diagnostics, Option<AgentEndpoint>)>>),
}

#[derive(Clone)]
pub struct AgentHandle(mpsc::Sender<Command>);

pub fn channel() -> (AgentHandle, mpsc::Receiver<Command>) {
    let (sender, receiver) = mpsc::channel(16);
    (AgentHandle(sender), receiver)
}

impl Handler for AgentHandle {
    async fn handle(&self, node: Option<&str>, request: Request) -> Result<Response> {
        if let Some(name) = node
            && let Some(peer) = self.peer(name).await?
        {
            return Ok(Response::Forwarded(peer.call(&request).await?));
        }
        Ok(match request {
            Request::Status => Response::Status(self.status().await?.into()),
            Request::Drain(action) => {
                Response::Drain(self.send(|reply| Command::Drain(action, reply)).await?)
            }
            Request::Readiness(pods) => {
                Response::Readiness(self.send(|reply| Command::Readiness(pods, reply)).await?)
            }
            Request::Symptoms { after } => {
                let symptoms = self.send(|reply| Command::Symptoms(after, reply)).await.ok();
                Response::Symptoms(symptoms.flatten().context("the agent is starting, or cut off")?)
            }
            Request::NodeInfo => Response::NodeInfo(self.diagnose(|it| Ok(it.node_info())).await?),
            Request::Explain { client, frontend, steered } => {
                let explain = move |it: &Diagnostics| {
                    it.explain(&Explainer::open(&it.pins)?, client, frontend, steered)
                };
                Response::Explain(self.diagnose(explain).await?)
            }
            Request::Arping(vips) => {
                Response::Arping(self.diagnose(move |it| it.arping(&vips)).await?)
            }
            Request::Probe(probes) => {
                Response::Probe(self.diagnose(move |it| it.probe(&probes)).await?)
            }
        })
    }
}

impl AgentHandle {
    pub async fn status(&self) -> Result<Status> {
        self.send(Command::Status).await
    }

    /// `None` if that is this node.
    async fn peer(&self, name: &str) -> Result<Option<AgentEndpoint>> {
        let (diagnostics, own) = self.diagnostics().await?;
        if *name == *diagnostics.this {
            return Ok(None);
        }
        let node =
            diagnostics.nodes.get(name).with_context(|| format!("no Node is named {name}"))?;
        let own = own.context("this node has no cluster key")?;
        Ok(Some(AgentEndpoint { addresses: node.internal.clone(), ..own }))
    }

    /// `work` may block for a second.
    async fn diagnose<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Diagnostics) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (diagnostics, _) = self.diagnostics().await?;
        spawn_blocking(move || work(&diagnostics)).await?
    }

    async fn diagnostics(&self) -> Result<(Diagnostics, Option<AgentEndpoint>)> {
        self.send(Command::Diagnostics).await.ok().flatten().context("the agent is still starting")
    }

    async fn send<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (reply, response) = oneshot::channel();
        self.0.send(command(reply)).await.ok().context(NOT_RUNNING)?;
        response.await.ok().context(NOT_RUNNING)
    }
}
