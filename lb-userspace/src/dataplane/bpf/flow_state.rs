//! How far a flow has come, in the commands' words.

use lb_common::pinned::flow::{FlowEntry, Phase};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum FlowState {
    /// Its first packet has gone to the backend
    Opening,
    /// The backend has accepted it, and the client has yet to confirm
    Answered,
    /// It carries data
    Established,
    /// One end has closed it
    Closing,
    /// Both ends have closed it, or one has reset it
    Closed,
}

impl FlowState {
    pub fn of(record: &FlowEntry) -> Self {
        match record.phase {
            _ if record.has_ended() => Self::Closed,
            _ if record.client_fin.is_set() || record.backend_fin.is_set() => Self::Closing,
            Phase::ESTABLISHED => Self::Established,
            Phase::ANSWERED => Self::Answered,
            _ => Self::Opening,
        }
    }
}
