//! Carries out the commands that come by the API.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::{Agent, core::Event, handle::Command};
use crate::{
    api::{
        DrainAction, MAX_SYMPTOMS,
        status::{DrainProgress, Status},
    },
    dataplane::bpf,
    diag::Diagnostics,
};

/// How long peers may take to stop sending new flows here. A count from before then proves nothing.
const DRAIN_NOTICE: Duration = Duration::from_secs(1);

impl Agent {
    pub(super) async fn answer(&mut self, command: Command) -> Result<()> {
        let core = &self.core;
        match command {
            Command::Status(reply) => drop(reply.send(self.status())),
            Command::Readiness(pods, reply) => {
                drop(reply.send(pods.iter().map(|pod| core.readiness(pod)).collect()))
            }
            Command::Symptoms(after, reply) => _ = reply.send(core.symptoms(&after, MAX_SYMPTOMS)),
            Command::Diagnostics(reply) => {
                let both = || (self.diagnostics(), core.membership.endpoint());
                let _ = reply.send(core.is_ready().then(both));
            }
            // Its caller has given up, and so has reported a failure.
            Command::Drain(_, reply) if reply.is_closed() => {}
            Command::Drain(action, reply) => {
                if action != DrainAction::Progress {
                    let is_draining = action == DrainAction::Drain;
                    self.draining_since =
                        is_draining.then(|| self.draining_since.unwrap_or_else(bpf::now));
                    self.handle(Event::Drain(is_draining))?;
                    // Whoever is told so may reboot the node at once.
                    self.save().await;
                    self.reconcile().await?;
                }
                let _ = reply.send(self.drain_progress());
            }
        }
        Ok(())
    }

    fn status(&self) -> Status {
        let mut status = self.core.status(SystemTime::now());
        self.dataplane.report(&self.core.desired().node, &mut status);
        self.listener.report(&mut status);
        status.flows = self.sources.gc.borrow().counts;
        let unsaved = self.checkpoints.failure.iter().chain(&self.key_file.failure);
        status.problems.extend(unsaved.map(ToString::to_string));
        status
    }

    fn drain_progress(&self) -> DrainProgress {
        let (progress, (flows, counted)) =
            (self.core.drain_progress(), self.sources.gc.borrow().served);
        let addresses = progress.addresses + self.dataplane.exported().len();
        let obstacle = self.checkpoints.failure.as_ref().map(ToString::to_string);
        let drained = self.draining_since.is_some_and(|since| counted > since + DRAIN_NOTICE)
            && (addresses, progress.backends, flows, &obstacle) == (0, 0, 0, &None);
        DrainProgress { drained, addresses, flows, obstacle, ..progress }
    }

    fn diagnostics(&self) -> Diagnostics {
        let node = &self.core.desired().node;
        let nodes = node.cluster.nodes.iter().map(|(name, view)| (name.clone(), view.node.clone()));
        Diagnostics {
            this: node.cluster.this.clone(),
            nodes: nodes.collect(),
            host: node.host.clone(),
            links: node.links.clone(),
            pins: self.dataplane.bpf().pins.clone(),
        }
    }
}
