//! What a node does with a request from outside that it is to be the home of: deliver it, or find
//! the node that holds its flow.

use lb_common::{
    config::{Frontend, Path, Place},
    counters::{Event, Reason},
    flow::Origin,
    hash::FlowHash,
    net::Endpoint,
    tunnel::{Kind, Step},
};

use super::{path_to, steer_to};
use crate::{
    act::{self, Message, Outcome, Then},
    flows,
    kernel::{
        self, Frame,
        maps::{self, Budget, Records},
    },
    packet::Packet,
};

/// How a packet came to this node.
pub struct Arrival {
    pub hash: FlowHash,
    pub step: Step,
    /// Whether an entry node sent it, naming `backend`.
    pub steered: bool,
    pub backend: Endpoint,
}

impl Arrival {
    #[inline(always)]
    pub fn direct(hash: FlowHash) -> Self {
        Self { hash, step: Step::CURRENT_HOME, steered: false, backend: Endpoint::default() }
    }
}

#[inline(always)]
pub fn receive(
    frame: impl Frame,
    packet: &Packet,
    frontend: &Frontend,
    arrival: &Arrival,
) -> Outcome {
    let Arrival { hash, step, .. } = *arrival;
    if packet.is_syn() {
        maps::forget_detour(&packet.tuple);
    } else if let Some(record) = flows::claim_request(packet) {
        return act::translate(frame, packet, record, Then::Onward);
    } else if let Some(detour) = maps::detour(&packet.tuple)
        && let Some(path) = path_to(&detour.home, packet)
    {
        detour.seen = kernel::now();
        return act::send(frame, packet, &Message::new(Kind::DETOUR, step, path, hash));
    } else {
        let mut next = step;
        match whom_to_ask(packet, frontend, arrival, &mut next) {
            Some(path) if Budget::Searches.spend() => {
                maps::count_event(Event::Asked);
                return act::send(frame, packet, &Message::new(Kind::ASK, next, path, hash));
            }
            // TCP sends the segment again. A datagram would be lost, and is most likely a first.
            Some(_) if packet.is_tcp() => return Err(Reason::SearchLimit),
            None if packet.is_tcp() => return act::refuse(frame, packet, Reason::UnknownFlow),
            _ => {}
        }
    }
    open(frame, packet, frontend, arrival)
}

/// The next node that may hold the flow. Moves `step` past it.
#[inline(always)]
fn whom_to_ask(
    packet: &Packet,
    frontend: &Frontend,
    arrival: &Arrival,
    step: &mut Step,
) -> Option<&'static Path> {
    let alive = |path: &&Path| path.alive.is_set();
    if *step == Step::CURRENT_HOME {
        *step = Step::PREVIOUS_HOME;
        // Nodes change their tables at different moments, so ours may not name us at all.
        let current = maps::backend(frontend.table, arrival.hash)
            .filter(|backend| backend.place != Place::HERE)
            .and_then(|backend| maps::path(backend.path))
            .filter(alive);
        let misdirected = arrival.steered && current.is_some();
        // Any datagram may be a flow's first, so only a recent change justifies a question.
        if packet.is_udp() && !misdirected && kernel::now() >= frontend.unsettled_until {
            return None;
        }
        if current.is_some() {
            return current;
        }
    }
    if *step == Step::PREVIOUS_HOME {
        *step = Step::FORMER_METHOD;
        if let Some(previous) = maps::home(frontend.previous, arrival.hash).filter(alive) {
            return Some(previous);
        }
    }
    if *step != Step::FORMER_METHOD {
        return None;
    }
    *step = Step::DONE;
    former_home(packet, frontend).filter(alive)
}

#[inline(always)]
fn former_home(packet: &Packet, frontend: &Frontend) -> Option<&'static Path> {
    maps::home(frontend.former, FlowHash::new(frontend.former_method, &packet.tuple))
}

/// Gives a new flow to the backend that the entry node chose or, failing that, to our own choice.
#[inline(always)]
fn open(frame: impl Frame, packet: &Packet, frontend: &Frontend, arrival: &Arrival) -> Outcome {
    let last_stop = arrival.steered && arrival.step == Step::DONE;
    let accepted = arrival.steered
        && flows::member(&packet.tuple, &arrival.backend).is_some_and(|member| {
            member.place == Place::HERE && (member.serving.is_set() || last_stop)
        });
    let backend = if accepted {
        &arrival.backend
    } else {
        let table = if frontend.local.is_empty() { frontend.table } else { frontend.local };
        let Some(mut backend) = maps::backend(table, arrival.hash) else {
            return act::refuse(frame, packet, Reason::NoBackend);
        };
        if backend.place != Place::HERE && last_stop {
            backend = maps::last_resort(frontend).ok_or(Reason::TunnelBackend)?;
        } else if backend.place != Place::HERE {
            // The rest of the new connection must not be taken for the old one.
            if Records::Established.get(&packet.tuple).is_some_and(|old| old.has_ended()) {
                flows::forget(&packet.tuple);
            }
            let path = maps::path(backend.path).ok_or(Reason::NoNextHop)?;
            return act::send(
                frame,
                packet,
                &steer_to(&backend.endpoint, path, Step::DONE, arrival.hash),
            );
        }
        &backend.endpoint
    };
    let record = flows::open(packet, backend, Origin::OUTSIDE, frontend.idle);
    act::translate(frame, packet, record.ok_or(Reason::Unrecorded)?, Then::Onward)
}
