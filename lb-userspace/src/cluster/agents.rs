//! Which agents are alive, and the last state of each.
//!
//! The gossip library's own failure detector goes by the clock: after a stall of this process, it
//! takes all others for dead. This one counts our own ticks since each gossip heartbeat advanced.

use std::{collections::BTreeMap, sync::Arc};

use chitchat::{Chitchat, ChitchatId, Heartbeat, Version};

use super::NodeState;
use crate::model::NodeName;

/// An agent is silent after this many ticks without gossip: two seconds.
pub const SILENCE: u32 = 40;

#[derive(Default)]
pub struct Agents {
    /// With the ticks since each advanced. An agent that restarts is there twice for a while.
    heartbeats: BTreeMap<ChitchatId, (Heartbeat, u32)>,
    known: BTreeMap<NodeName, KnownAgent>,
}

#[derive(Default)]
pub struct KnownAgent {
    pub is_heard: bool,
    /// It stays in force while the agent is away.
    pub state: Arc<NodeState>,
    /// The generation and version that `state` was read from.
    read: Option<(u64, Version)>,
}

impl Agents {
    pub fn get(&self, node: &str) -> Option<&KnownAgent> {
        self.known.get(node)
    }

    /// Returns those of the `listed` nodes whose agent has come, gone or changed its state.
    pub fn poll(&mut self, gossip: &Chitchat, listed: impl Fn(&str) -> bool) -> Vec<NodeName> {
        let states = gossip.node_states();
        self.heartbeats.retain(|id, _| states.contains_key(id));
        self.known.retain(|node, _| listed(node));

        // Ordered by name and generation, so each node's newest live agent is the one that stays.
        let mut live = BTreeMap::new();
        for (id, state) in states.iter().filter(|(id, _)| listed(&id.node_id)) {
            match self.heartbeats.get_mut(id) {
                // Others pass on the last heartbeat of a dead agent, too.
                None => drop(self.heartbeats.insert(id.clone(), (state.heartbeat(), SILENCE))),
                Some((heartbeat, silent_ticks)) => {
                    let has_moved = std::mem::replace(heartbeat, state.heartbeat()) != *heartbeat;
                    *silent_ticks = if has_moved { 0 } else { SILENCE.min(*silent_ticks + 1) };
                    if *silent_ticks < SILENCE && NodeState::is_complete(state) {
                        live.insert(&*id.node_id, (id.generation_id, state));
                    }
                }
            }
        }

        let mut changed = Vec::new();
        for (node, known) in &mut self.known {
            if !live.contains_key(node.as_str()) && std::mem::take(&mut known.is_heard) {
                changed.push(node.clone());
            }
        }
        for (node, (generation, state)) in live {
            let version = Some((generation, state.max_version()));
            if self.known.get(node).is_none_or(|known| !known.is_heard || known.read != version)
                && let Some(state) = NodeState::read(state)
            {
                let known = KnownAgent { is_heard: true, state: Arc::new(state), read: version };
                self.known.insert(node.into(), known);
                changed.push(node.into());
            }
        }
        changed
    }
}
