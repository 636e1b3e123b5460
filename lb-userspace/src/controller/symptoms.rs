//! Asks one agent, every second, which Services serve nobody and why. Any agent knows that of all.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{sync::watch, time::sleep};
use tracing::debug;

use super::{View, key::Keychain};
use crate::{
    api::{MAX_SYMPTOMS, Request, peer::AgentEndpoint},
    model::{Name, Store},
    plan::Symptom,
};

const POLL: Duration = Duration::from_secs(1);
/// A symptom is shown once it has been found so many times in a row. A new Service has one for a moment.
const DEBOUNCE: u8 = 3;

/// `None` until an agent has answered for long enough. They are kept while none answers.
pub type Symptoms = Option<Arc<BTreeMap<Name, Symptom>>>;

pub async fn follow(mut view: View, mut keys: Keychain, publisher: watch::Sender<Symptoms>) {
    let (mut streaks, mut rounds) = (BTreeMap::<Name, u8>::new(), 0);
    let mut agent: Option<AgentEndpoint> = None;
    for turn in 0usize.. {
        sleep(POLL).await;
        let found = agent.take().or_else(|| {
            let Store { nodes, .. } = view.cluster.read().0.values().collect();
            keys.endpoint(nodes.values().nth(turn.checked_rem(nodes.len())?)?)
        });
        let Some(endpoint) = found else { continue };
        let mut symptoms = match list(&endpoint).await {
            Ok(symptoms) => symptoms,
            Err(error) => {
                debug!("cannot ask an agent about the Services: {error:#}");
                continue;
            }
        };
        let streak = |name| streaks.get(name).map_or(1, |streak| DEBOUNCE.min(streak + 1));
        streaks = symptoms.keys().map(|name| (name.clone(), streak(name))).collect();
        symptoms.retain(|name, _| streaks[name] == DEBOUNCE);
        (agent, rounds) = (Some(endpoint), DEBOUNCE.min(rounds + 1));
        let symptoms = (rounds == DEBOUNCE).then(|| symptoms.into());
        publisher.send_if_modified(|old| std::mem::replace(old, symptoms) != *old);
    }
}

async fn list(agent: &AgentEndpoint) -> Result<BTreeMap<Name, Symptom>> {
    let mut all = BTreeMap::<Name, Symptom>::new();
    loop {
        let (after, known) = (all.keys().next_back().cloned().unwrap_or_default(), all.len());
        let page: Vec<(Name, Symptom)> = agent.call(&Request::Symptoms { after }).await?;
        all.extend(page);
        if all.len() < known + MAX_SYMPTOMS {
            return Ok(all);
        }
    }
}
