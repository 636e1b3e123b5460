//! What a node does with a request from outside that it is to be the home of: deliver it, or find
//! the node that holds its flow.

use lb_common::{
    maps::{Backend, Frontend, MAX_NODES, NodeId, Path, table::Table},
    net::{Endpoint, Port, mark::Nat, proxy::Version},
    pinned::{
        counters::{Event, Reason},
        flow::{Detour, Origin},
    },
    wire::{
        hash::FlowHash,
        tunnel::{Kind, Step},
    },
};

use super::{path_to, steer_to};
use crate::{
    act::{self, Message, Outcome, Then, Verdict},
    backends, choices, flows,
    kernel::{
        self, Frame,
        maps::{self, Budget, Memo, Records},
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

    /// Whether it falls to this node to choose the backend, and to remember that.
    #[inline(always)]
    fn leaves_the_choice(&self, frontend: &Frontend) -> bool {
        frontend.memory.is_on() && !(self.steered && self.backend.port != Port::default())
    }
}

#[inline(always)]
pub fn receive<F: Frame>(
    frame: F,
    packet: &Packet,
    frontend: &Frontend,
    arrival: &Arrival,
) -> Outcome {
    let Arrival { hash, step, .. } = *arrival;
    if packet.is_syn() {
        Detour::forget(&packet.tuple);
    } else if arrival.leaves_the_choice(frontend)
        && let Some(choice) = choices::recall(packet, frontend)
        && let Some(path) = path_to(&choice.home, packet)
    {
        let mut message = steer_to(&choice.backend, path, Step::DONE, hash, frontend);
        if !packet.may_open() {
            (message.kind, message.step) = (Kind::DETOUR, step);
        }
        return act::send(frame, packet, &message);
    } else if let Some(record) = flows::claim_request(packet) {
        return act::translate(frame, packet, record, Then::Onward);
    } else if let Some(detour) = Detour::recall(&packet.tuple)
        && let Some(path) = path_to(&detour.home, packet)
    {
        detour.seen = kernel::now();
        return act::send(frame, packet, &Message::new(Kind::DETOUR, step, path, hash));
    } else {
        let mut next = step;
        match whom_to_ask(packet, frontend, arrival, &mut next) {
            Some(path) if budget_for(next).spend() => {
                maps::count_event(Event::Asked);
                return act::send(frame, packet, &Message::new(Kind::ASK, next, path, hash));
            }
            // TCP sends the segment again. A datagram would be lost, and is most likely a first.
            _ if packet.may_open() => {}
            Some(_) => return Err(Reason::SearchLimit),
            None => return orphan(frame, packet),
        }
    }
    open(frame, packet, frontend, arrival)
}

/// Resets a connection that no live node holds, unless one that could not be asked may. Its client
/// then sends the segment again.
#[inline(always)]
pub fn orphan(frame: impl Frame, packet: &Packet) -> Outcome {
    let (settings, now) = (maps::settings().ok_or(Reason::Rewrite)?, kernel::now());
    if now < settings.grace_until || (settings.has_dead_peer.is_set() && now > settings.lease) {
        return Err(Reason::NodeMissing);
    }
    act::refuse(frame, packet, Reason::UnknownFlow)
}

/// A flood of unknown segments must not use up the questions that find most flows.
#[inline(always)]
fn budget_for(next: Step) -> Budget {
    let is_canvassing = (1..MAX_NODES).contains(&next.last_asked().0);
    if is_canvassing { Budget::Canvassing } else { Budget::Searches }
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
        let current = backends::by_hash(&frontend.table, arrival.hash)
            .filter(|backend| backend.place.is_on_a_peer())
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
    if *step == Step::FORMER_METHOD {
        *step = Step::after(NodeId::THIS);
        if let Some(former) = former_home(packet, frontend).filter(alive) {
            return Some(former);
        }
    }
    // A hash tells where a UDP flow can have been. A lost choice does not.
    if packet.is_udp() && !frontend.memory.is_on() && !frontend.is_scattered.is_set() {
        return None;
    }
    let peer = maps::peer_after(step.last_asked())?;
    *step = Step::after(peer);
    maps::path(peer.path(packet.family))
}

#[inline(always)]
fn former_home(packet: &Packet, frontend: &Frontend) -> Option<&'static Path> {
    maps::home(frontend.former, FlowHash::new(frontend.former_method, &packet.tuple))
}

/// Gives a new flow to its backend, here or on another node.
#[inline(always)]
fn open<F: Frame>(frame: F, packet: &Packet, frontend: &Frontend, arrival: &Arrival) -> Outcome {
    let backend = match choose(packet, frontend, arrival) {
        Ok(backend) => backend,
        Err(Reason::NoBackend) => return act::refuse(frame, packet, Reason::NoBackend),
        Err(reason) => return Err(reason),
    };
    if backend.place.is_on_a_peer() {
        // The rest of the new connection must not be taken for the old one.
        if Records::Established.get(&packet.tuple).is_some_and(|old| old.has_ended()) {
            flows::forget(&packet.tuple);
        }
        let path = maps::path(backend.path).ok_or(Reason::NoNextHop)?;
        let message = steer_to(&backend.endpoint, path, Step::DONE, arrival.hash, frontend);
        return act::send(frame, packet, &message);
    }
    // Recorded here and seen again there, one datagram would count as two.
    let may_need_tc = backend.nat != Nat::NONE
        || frontend.proxy != Version::NONE
        || frontend.keeps_destination.is_set()
        || maps::is_multihomed()
        || flows::is_at_a_vip(backend);
    if F::XDP && may_need_tc {
        return Ok(Verdict::Defer);
    }
    let record = flows::open(packet, frontend, backend, Origin::OUTSIDE);
    act::translate(frame, packet, record.ok_or(Reason::Unrecorded)?, Then::Onward)
}

/// What a node goes by when no backend of its own has been named.
#[inline(always)]
pub fn own_table(frontend: &Frontend) -> &Table {
    if frontend.local.is_empty() { &frontend.outside.hashed } else { &frontend.local }
}

/// The backend that the sender named or, failing that, our own choice.
#[inline(always)]
fn choose(
    packet: &Packet,
    frontend: &Frontend,
    arrival: &Arrival,
) -> Result<&'static Backend, Reason> {
    if arrival.leaves_the_choice(frontend) {
        return choices::make(packet, frontend, false);
    }
    let last_stop = arrival.steered && arrival.step == Step::DONE;
    if arrival.steered
        && let Ok(id) = flows::own_backend::call(&packet.tuple, &arrival.backend, !last_stop)
    {
        return maps::backend_by(id).ok_or(Reason::NoBackend);
    }
    let backend = backends::by_hash(own_table(frontend), arrival.hash).ok_or(Reason::NoBackend)?;
    if backend.place.is_on_a_peer() && last_stop {
        return maps::backend_by(frontend.last_resort).ok_or(Reason::TunnelBackend);
    }
    Ok(backend)
}
