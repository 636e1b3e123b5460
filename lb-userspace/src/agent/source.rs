//! Where the agent's objects come from, and the wait until it has them all.

use std::{collections::BTreeSet, fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use tokio::sync::{mpsc, watch};
use tracing::warn;

use super::{Command, Options, core::Checkpoint};
use crate::{
    api::status::Status,
    model::Snapshot,
    source::{
        files::{self, FileCache},
        kubernetes,
    },
};

const DEFAULT_MANIFESTS: &str = "/etc/penstock/manifests";

pub type Source = watch::Receiver<Arc<Snapshot>>;

/// Takes the objects out of `saved`.
pub async fn open(options: &Options, saved: &mut Checkpoint) -> Result<Source> {
    let client = match &options.kubeconfig {
        Some(file) => kubernetes::connect(Some(file)).await?,
        None if options.in_cluster => kubernetes::connect_in_cluster()?,
        None => {
            let roots = roots(options, saved)?;
            return Ok(files::watch(roots, FileCache::new(std::mem::take(&mut saved.files))));
        }
    };
    ensure!(
        options.manifests.is_empty(),
        "objects come from files or from a cluster, whose controller would not know the files' addresses; leave out --manifests"
    );
    Ok(kubernetes::watch(&client, std::mem::take(&mut saved.cluster), saved.stale_since))
}

/// A path that is missing is a mistake, unless an earlier agent has read from it.
fn roots(options: &Options, saved: &Checkpoint) -> Result<Vec<PathBuf>> {
    let root = |path: &PathBuf| {
        let root = std::path::absolute(path)?;
        if !saved.files.keys().any(|file| file.starts_with(&root)) {
            fs::metadata(path)
                .with_context(|| format!("cannot read --manifests {}", path.display()))?;
        }
        Ok(root)
    };
    let default = [DEFAULT_MANIFESTS.into()];
    let paths = if options.manifests.is_empty() { &default[..] } else { &options.manifests };
    paths.iter().map(root).collect()
}

/// Waits for the whole picture, telling whoever asks what is missing. In a cluster that includes
/// the agent's own `node`, which gets its address only as the kubelet starts.
pub async fn wait_for_sync(
    source: &mut Source,
    node: &str,
    options: &Options,
    commands: &mut mpsc::Receiver<Command>,
) {
    let mut logged = BTreeSet::new();
    loop {
        let snapshot = source.borrow_and_update().clone();
        let mut problems = snapshot.problems.clone();
        if !snapshot.is_partial {
            if !options.reads_a_cluster() || snapshot.store.nodes.contains_key(node) {
                return;
            }
            problems
                .push(format!("no Node is named {node} and has an InternalIP; check --node-name"));
        }
        let news = problems.iter().filter(|&problem| logged.insert(problem.clone()));
        news.for_each(|problem| warn!("{problem}"));
        tokio::select! {
            Ok(()) = source.changed() => {}
            Some(command) = commands.recv() => {
                if let Command::Status(reply) = command {
                    let _ = reply.send(Status { node: node.into(), version: env!("CARGO_PKG_VERSION").into(), problems, ..Status::default() });
                }
            }
        }
    }
}
