//! Which agents are heard, and what they last said.
//!
//! The gossip library has an opinion on that, which goes by the clock: after a stall of ours, it
//! takes everyone else for dead. This counts our own ticks since each heartbeat last moved.

use std::{collections::BTreeMap, sync::Arc};

use chitchat::{Chitchat, ChitchatId, Heartbeat, Version};

use super::NodeState;

/// An agent is silent after this many ticks without news: two seconds.
pub const SILENCE: u32 = 40;

#[derive(Default)]
pub struct Agents {
    /// With the ticks since each moved. One that restarts is there twice for a while.
    beats: BTreeMap<ChitchatId, (Heartbeat, u32)>,
    known: BTreeMap<String, Known>,
}

#[derive(Default)]
pub struct Known {
    pub is_heard: bool,
    /// It stands while the agent is away.
    pub state: Arc<NodeState>,
    /// The generation and version that `state` was read from.
    read: Option<(u64, Version)>,
}

impl Agents {
    pub fn get(&self, node: &str) -> Option<&Known> {
        self.known.get(node)
    }

    /// Returns those of the `listed` nodes whose agent has come, gone or said something new.
    pub fn listen(&mut self, gossip: &Chitchat, listed: impl Fn(&str) -> bool) -> Vec<String> {
        let states = gossip.node_states();
        self.beats.retain(|id, _| states.contains_key(id));
        self.known.retain(|node, _| listed(node));

        // Ordered by name and generation, so each node's newest live agent is the one that stays.
        let mut live = BTreeMap::new();
        for (id, state) in states.iter().filter(|(id, _)| listed(&id.node_id)) {
            match self.beats.get_mut(id) {
                // Others pass on the last heartbeat of a dead agent, too.
                None => drop(self.beats.insert(id.clone(), (state.heartbeat(), SILENCE))),
                Some((beat, quiet)) => {
                    let has_moved = std::mem::replace(beat, state.heartbeat()) != *beat;
                    *quiet = if has_moved { 0 } else { SILENCE.min(*quiet + 1) };
                    if *quiet < SILENCE && NodeState::has_arrived(state) {
                        live.insert(&*id.node_id, (id.generation_id, state));
                    }
                }
            }
        }

        let mut news = Vec::new();
        for (node, known) in &mut self.known {
            if !live.contains_key(node.as_str()) && std::mem::take(&mut known.is_heard) {
                news.push(node.clone());
            }
        }
        for (node, (generation, state)) in live {
            let version = Some((generation, state.max_version()));
            if self.known.get(node).is_none_or(|known| !known.is_heard || known.read != version)
                && let Some(state) = NodeState::read(state)
            {
                let known = Known { is_heard: true, state: Arc::new(state), read: version };
                self.known.insert(node.into(), known);
                news.push(node.into());
            }
        }
        news
    }
}
