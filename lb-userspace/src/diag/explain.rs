//! Puts the programs' answer about a request into names.

use std::net::SocketAddr;

use anyhow::Result;
use lb_common::{
    maps::{
        Algorithm,
        explain::{self, Query},
    },
    pinned::{counters::Reason, flow::Tuple},
    wire::hash::{FlowHash, Method},
};
use serde::{Deserialize, Serialize};

use crate::api::Kit;
use crate::{
    dataplane::bpf::{Explainer, FlowState},
    model::Frontend,
};

/// What one node does with a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hop {
    pub node: String,
    pub basis: Basis,
    /// Why it drops or refuses it.
    pub reason: Option<String>,
    /// What an entry node hashes, and with what result.
    pub method: String,
    pub hash: u32,
    pub bucket: u32,
    pub buckets: u32,
    /// How a node chooses, under a policy with memory.
    pub choice: Option<String>,
    pub backend: Option<SocketAddr>,
    pub flow: Option<FlowState>,
    /// If it goes into the tunnel.
    pub next: Option<Next>,
}

impl Hop {
    pub fn drops_for(&self, reason: Reason) -> bool {
        self.reason.as_deref() == Some(reason.label())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Next {
    pub node: String,
    pub device: String,
    pub mac: String,
}

/// As [`explain::Basis`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Refusal,
    Table,
    Flow,
    Choice,
    Detour,
    Affinity,
    Open,
}

impl Kit {
    pub fn explain(
        &self,
        explainer: &Explainer,
        client: SocketAddr,
        frontend: Frontend,
        steered: Option<SocketAddr>,
    ) -> Result<Hop> {
        let answer = explainer.ask(&Query {
            request: Tuple::request(
                frontend.protocol.into(),
                client.into(),
                frontend.socket().into(),
            ),
            named: steered.map(Into::into).unwrap_or_default(),
            is_steered: steered.is_some().into(),
            zero: [0; 3],
        })?;
        let basis = match answer.basis {
            explain::Basis::TABLE => Basis::Table,
            explain::Basis::FLOW => Basis::Flow,
            explain::Basis::CHOICE => Basis::Choice,
            explain::Basis::DETOUR => Basis::Detour,
            explain::Basis::AFFINITY => Basis::Affinity,
            explain::Basis::OPEN => Basis::Open,
            _ => Basis::Refusal,
        };
        let method = match answer.method {
            Method::TWO_TUPLE => "two-tuple",
            Method::THREE_TUPLE => "three-tuple",
            _ => "five-tuple",
        };
        let choice = match answer.pick {
            Algorithm::HASH => Some("hash"),
            Algorithm::TURN => Some("round-robin"),
            Algorithm::LEAST => Some("least-connections"),
            _ => None,
        };
        let next = self.node_at(answer.path.dst.into()).map(|node| Next {
            node: node.clone(),
            device: self.device(answer.path.device).map(|it| it.name.clone()).unwrap_or_default(),
            mac: format!("{:?}", answer.path.template.next_hop),
        });
        let reason = Reason::numbered(answer.reason).filter(|_| basis == Basis::Refusal);
        Ok(Hop {
            node: self.this.clone(),
            basis,
            reason: reason.map(|reason| reason.label().into()),
            method: method.into(),
            hash: answer.hash,
            bucket: FlowHash(answer.hash).bucket(answer.buckets),
            buckets: answer.buckets,
            choice: choice.map(Into::into),
            backend: Some(SocketAddr::from(answer.backend)).filter(|it| it.port() != 0),
            flow: (basis == Basis::Flow).then(|| FlowState::of(&answer.record)),
            next,
        })
    }
}
