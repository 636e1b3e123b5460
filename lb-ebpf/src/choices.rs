//! The policies with memory: round robin, least connections, affinity and the limit.
//!
//! One node chooses for each client and keeps the choice. It sees the client's side of every such
//! flow, and so counts them as they begin and end; the agent corrects that by what the homes hold.
//! The counts are not atomic: processors that choose at the same instant may both take one turn.

use lb_common::{
    Flag,
    maps::{Algorithm, Backend, BackendId, BackendSet, Frontend, table::Table},
    net::{Addr, Port, time::Millis},
    pinned::{
        counters::Reason,
        flow::{Affinity, Choice, Tuple},
    },
    wire::hash::{FlowHash, Method},
};

use crate::{
    backends, flows,
    kernel::{
        self,
        maps::{self, Memo},
        subprogram::subprogram,
    },
    packet::{Form, Packet, TcpHeader},
};

subprogram!(pub affine(request: &Tuple, frontend: &Frontend, is_inside: bool) -> Result<BackendId, Reason>);
subprogram!(pick(request: &Tuple, frontend: &Frontend, is_inside: bool) -> Result<BackendId, Reason>);
subprogram!(least_loaded(listed: &Table, turn: u32) -> Result<BackendId, Reason>);
subprogram!(chosen(packet: &Packet) -> Result<BackendId, Reason>);
subprogram!(commit(packet: &Packet, frontend: &Frontend, backend: &Backend));
subprogram!(is_current(packet: &Packet, frontend: &Frontend, choice: &mut Choice));

/// Least connections compares at most this many backends.
const CANDIDATES: u32 = 64;

/// The choice that stands for a packet's flow. Notes the flow's end.
#[inline(always)]
pub fn recall(packet: &Packet, frontend: &Frontend) -> Option<&'static Choice> {
    let choice = Choice::recall(&packet.tuple)?;
    is_current::call(packet, frontend, choice).then_some(choice)
}

#[inline(always)]
fn is_current(packet: &Packet, frontend: &Frontend, choice: &mut Choice) -> bool {
    let now = kernel::now();
    if packet.form == Form::Error {
        return true;
    }
    if packet.may_open() {
        let is_same = if packet.is_udp() {
            now < choice.seen + frontend.idle
        } else {
            packet.seq == choice.syn
        };
        if !is_same || !flows::has_served_since(&packet.tuple, &choice.backend, choice.seen) {
            return false;
        }
    } else if packet.has(TcpHeader::FIN | TcpHeader::RST) && choice.counted.is_set() {
        choice.counted = Flag::NO;
        let member = flows::member(&packet.tuple, &choice.backend);
        count(frontend, member.map_or(BackendId::NONE, |member| member.id), -1);
    }
    choice.seen = now;
    true
}

#[inline(always)]
fn count(frontend: &Frontend, backend: BackendId, by: i32) {
    for id in [backend, frontend.memory.total] {
        if let Some(tally) = maps::tally(id) {
            tally.net = tally.net.wrapping_add_signed(by);
        }
    }
}

/// The backend of a new flow. Asked again for the same flow, it gives the same.
#[inline(always)]
pub fn make(
    packet: &Packet,
    frontend: &Frontend,
    is_inside: bool,
) -> Result<&'static Backend, Reason> {
    let earlier = if recall(packet, frontend).is_some() {
        chosen::call(packet)
    } else {
        Err(Reason::NoBackend)
    };
    let id = earlier.or_else(|_| select(&packet.tuple, frontend, is_inside))?;
    let backend = maps::backend_by(id).ok_or(Reason::NoBackend)?;
    if earlier.is_err() {
        commit::call(packet, frontend, backend);
    }
    Ok(backend)
}

#[inline(always)]
fn chosen(packet: &Packet) -> Result<BackendId, Reason> {
    let key = packet.tuple;
    let member = Choice::recall(&key).and_then(|choice| flows::member(&key, &choice.backend));
    member.map(|member| member.id).filter(|&id| !is_lost(id)).ok_or(Reason::NoBackend)
}

#[inline(always)]
fn is_lost(id: BackendId) -> bool {
    maps::backend_by(id).is_some_and(backends::is_lost)
}

#[inline(always)]
pub fn is_full(frontend: &Frontend) -> bool {
    maps::load(frontend.memory.total).is_some_and(|load| load >= frontend.memory.limit)
}

/// The backend that a request's client is to return to.
#[inline(always)]
fn affine(request: &Tuple, frontend: &Frontend, is_inside: bool) -> Result<BackendId, Reason> {
    if let Some(affinity) = affinity(request, frontend)
        && kernel::now() < affinity.seen + frontend.memory.affinity
        && let Some(member) = flows::member(request, &affinity.backend)
        && if is_inside { member.open_inside } else { member.open_outside }.is_set()
        && !is_lost(member.id)
    {
        return Ok(member.id);
    }
    Err(Reason::NoBackend)
}

#[inline(always)]
fn affinity(request: &Tuple, frontend: &Frontend) -> Option<&'static mut Affinity> {
    if frontend.memory.affinity == Millis(0) {
        return None;
    }
    Affinity::recall(&Tuple { src_port: Port::default(), ..*request })
}

/// For a client that has no backend to return to.
#[inline(always)]
pub fn hash(request: &Tuple, frontend: &Frontend) -> FlowHash {
    // Should the node that remembers be lost, the next one then most likely chooses alike.
    let is_unknown = frontend.memory.affinity != Millis(0) && affinity(request, frontend).is_none();
    FlowHash::new(if is_unknown { Method::TWO_TUPLE } else { frontend.memory.method }, request)
}

/// One call follows the other, since the stack would not hold both.
#[inline(always)]
fn select(request: &Tuple, frontend: &Frontend, is_inside: bool) -> Result<BackendId, Reason> {
    if is_full(frontend) {
        return Err(Reason::ConnectionLimit);
    }
    affine::call(request, frontend, is_inside).or_else(|_| pick::call(request, frontend, is_inside))
}

#[inline(always)]
fn pick(request: &Tuple, frontend: &Frontend, is_inside: bool) -> Result<BackendId, Reason> {
    let memory = &frontend.memory;
    let BackendSet { hashed, listed } =
        if is_inside { &frontend.inside } else { &frontend.outside };
    let tally = maps::tally(memory.total).ok_or(Reason::NoBackend)?;
    tally.turn = tally.turn.wrapping_add(1);
    if memory.pick == Algorithm::LEAST {
        let id = least_loaded::call(listed, tally.turn)?;
        if !is_lost(id) {
            return Ok(id);
        }
        // Until the agent has taken it out, the live ones take turns.
    }
    let chosen = match memory.pick {
        Algorithm::TURN | Algorithm::LEAST => {
            backends::by_turn(listed, tally.turn).map(|backend| backend.id)
        }
        _ => backends::by_hash(hashed, hash(request, frontend)).map(|backend| backend.id),
    };
    chosen.ok_or(Reason::NoBackend)
}

#[inline(always)]
fn least_loaded(listed: &Table, turn: u32) -> Result<BackendId, Reason> {
    compare_loads(*listed, turn).ok_or(Reason::NoBackend)
}

/// Equals take turns.
#[inline(always)]
fn compare_loads(listed: Table, turn: u32) -> Option<BackendId> {
    let first = if listed.buckets > CANDIDATES { kernel::random() } else { turn };
    let (mut best, mut least) = (BackendId::NONE, u64::MAX);
    for place in 0..CANDIDATES {
        if place >= listed.buckets {
            break;
        }
        let backend =
            maps::backend(listed, first.wrapping_add(place).checked_rem(listed.buckets)?)?;
        let share =
            ((u64::from(maps::load(backend.id)?) + 1) << 16).checked_div(backend.weight.into())?;
        if share < least {
            (best, least) = (backend.id, share);
        }
    }
    (best != BackendId::NONE).then_some(best)
}

#[inline(always)]
fn commit(packet: &Packet, frontend: &Frontend, backend: &Backend) {
    let (seen, mut key) = (kernel::now(), packet.tuple);
    let home = maps::path(backend.path).map_or(Addr::default(), |path| path.dst);
    let (syn, counted) = (packet.seq, Flag::YES);
    Choice { home, backend: backend.endpoint, syn, seen, counted, reserved: [0; 7] }.remember(&key);
    count(frontend, backend.id, 1);
    if frontend.memory.affinity != Millis(0) {
        key.src_port = Port::default();
        Affinity { backend: backend.endpoint, reserved: 0, seen }.remember(&key);
    }
}
