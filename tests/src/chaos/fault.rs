//! What can go wrong. Each fault lasts a while, and is then undone. Nodes go by their indexes.

use std::{fmt, time::Instant};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// To so many pods. Those that go are terminating for as long as it lasts.
    Scale(usize),
    /// So many pods are replaced, likewise.
    Roll(usize),
    /// Another Service comes and goes, with this method.
    Visitor(&'static str),
    Kill(usize),
    Freeze(usize),
    Stop(usize),
    Upgrade {
        node: usize,
        max_flows: u32,
    },
    Drain(usize),
    PowerLoss(usize),
    Flap(usize),
    Partition {
        node: usize,
        others: Vec<usize>,
        traffic: Traffic,
        direction: Direction,
    },
    /// The router does without this next hop.
    Hop(usize),
    ApiOutage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Tunnel,
    Gossip,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    To,
    From,
    Both,
}

/// What a fault acts on. Those of one target follow each other, and all others may overlap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Pods,
    Services,
    Machine(usize),
    Cable(usize),
    Route(usize),
    Api,
}

/// A fault as it happened. It has ended once all that it stopped is ready again.
#[derive(Clone, Debug)]
pub struct Episode {
    pub fault: Fault,
    pub began: Instant,
    pub ended: Instant,
}

impl Fault {
    pub fn target(&self) -> Target {
        match *self {
            Self::Scale(_) | Self::Roll(_) => Target::Pods,
            Self::Visitor(_) => Target::Services,
            Self::Kill(node)
            | Self::Freeze(node)
            | Self::Stop(node)
            | Self::Upgrade { node, .. }
            | Self::Drain(node)
            | Self::PowerLoss(node) => Target::Machine(node),
            Self::Flap(node) | Self::Partition { node, .. } => Target::Cable(node),
            Self::Hop(node) => Target::Route(node),
            Self::ApiOutage => Target::Api,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Scale(_) => "scaling",
            Self::Roll(_) => "rollout",
            Self::Visitor(_) => "another Service",
            Self::Kill(_) => "SIGKILL",
            Self::Freeze(_) => "SIGSTOP",
            Self::Stop(_) => "SIGTERM",
            Self::Upgrade { .. } => "upgrade",
            Self::Drain(_) => "drain",
            Self::PowerLoss(_) => "power loss",
            Self::Flap(_) => "link flap",
            Self::Partition { .. } => "partition",
            Self::Hop(_) => "next hop removed",
            Self::ApiOutage => "API server down",
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = |node: &usize| format!("n{}", node + 1);
        write!(f, "{}", self.kind())?;
        if let Target::Machine(node) | Target::Cable(node) | Target::Route(node) = self.target() {
            write!(f, ", {}", name(&node))?;
        }
        match self {
            Self::Scale(pods) => write!(f, " to {pods} pods"),
            Self::Roll(pods) => write!(f, " of {pods} pods"),
            Self::Visitor(method) => write!(f, ", by {method}"),
            Self::Upgrade { max_flows, .. } => write!(f, " to {max_flows} flows"),
            Self::Partition { others, traffic, direction, .. } => {
                let direction = match direction {
                    Direction::To => "to",
                    Direction::From => "from",
                    Direction::Both => "to and from",
                };
                let traffic = match traffic {
                    Traffic::Tunnel => "tunnel",
                    Traffic::Gossip => "gossip",
                    Traffic::Both => "tunnel and gossip",
                };
                write!(
                    f,
                    " {direction} {}: {traffic}",
                    Vec::from_iter(others.iter().map(name)).join(" ")
                )
            }
            _ => Ok(()),
        }
    }
}
