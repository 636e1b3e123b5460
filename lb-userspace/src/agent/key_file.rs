//! Reads the key file, and keeps the keys in use across a restart.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tracing::info;

use super::state_file::note_failure;
use crate::{
    cluster::{Key, Keys},
    model::{Problem, cause},
    private_file,
};

pub const FILE: &str = "keys.json";

pub struct KeyFile {
    path: PathBuf,
    state_file: PathBuf,
    /// The last that were to be stored, and why they have not been.
    pub stored: Option<Keys>,
    pub failure: Option<Problem>,
}

impl KeyFile {
    pub fn new(path: PathBuf, state_dir: &Path) -> Self {
        let state_file = state_dir.join(FILE);
        let stored =
            fs::read(&state_file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self { path, state_file, stored, failure: None }
    }

    pub fn read(&self) -> Result<Key, String> {
        Key::read(&self.path).map_err(cause)
    }

    /// After a failure, each call tries again.
    pub fn store(&mut self, keys: &Keys) {
        let is_new = Some(keys) != self.stored.as_ref();
        if !is_new && self.failure.is_none() {
            return;
        }
        match keys.both().map(Key::fingerprint) {
            _ if !is_new || self.stored.is_none() => {}
            [sending, other] if sending == other => info!("the cluster key is now {sending}"),
            [sending, other] => {
                info!("the cluster key is changing: sending with {sending}, and accepting {other}")
            }
        }
        let written =
            private_file::write(&self.state_file, |out| Ok(serde_json::to_writer(out, keys)?));
        self.stored = Some(keys.clone());
        note_failure(&mut self.failure, written);
    }
}
