//! Says what would become of a request, by the same steps and maps as the hooks, and changes nothing.

use core::hint::black_box;

use lb_common::{
    maps::{
        Algorithm, Backend, Frontend,
        explain::{self, Answer, Basis, Query},
    },
    net::{Family, Port},
    pinned::{
        counters::Reason,
        flow::{Choice, Detour, Tuple},
    },
    wire::hash::FlowHash,
};

use crate::{
    backends, choices, decide, flows,
    kernel::{
        Frame, Tc,
        maps::{self, Memo},
    },
    packet::Packet,
};

/// Replaces the question in a frame by its answer.
#[inline(always)]
pub fn answer(frame: Tc) -> Result<(), Reason> {
    let question: Query = frame.read(explain::OFFSET as u32)?;
    let (answer, packet) = maps::answer().ok_or(Reason::Rewrite)?;
    *answer = Answer::default();
    // Seen through, each field would get a place of its own on the stack.
    match follow(black_box(&question), packet, answer) {
        Ok(basis) => answer.basis = basis,
        Err(reason) => answer.reason = reason as u8,
    }
    frame.write_bytes(explain::OFFSET as u32, bytemuck::bytes_of(answer))
}

#[inline(always)]
fn follow(question: &Query, packet: &mut Packet, answer: &mut Answer) -> Result<Basis, Reason> {
    packet.tuple = question.request;
    packet.family = if packet.tuple.dst.is_v4() { Family::V4 } else { Family::V6 };
    let packet = &*packet;
    let request = &packet.tuple;

    let frontend = maps::frontend(request).ok_or(Reason::ClosedPort)?;
    let hash = FlowHash::new(frontend.method, request);
    (answer.method, answer.pick) = (frontend.method, frontend.memory.pick);
    (answer.hash, answer.buckets) = (hash.0, frontend.table.buckets);
    if question.is_steered.is_set() {
        decide::admit(packet, frontend)?;
    } else {
        decide::admit_from_outside(packet, frontend)?;
        if let Some(backend) = decide::steer(packet, frontend, hash) {
            return lead_to(backend, answer).map(|()| Basis::TABLE);
        }
    }
    let is_named = question.named.port != Port::default();
    let chooses = frontend.memory.is_on() && !is_named;
    if let Some(basis) = recall(packet, chooses, answer) {
        return Ok(basis);
    }
    if chooses {
        return foresee(request, frontend, answer);
    }
    let named = flows::member(request, &question.named).filter(|it| !it.place.is_on_a_peer());
    let backend = match named {
        Some(member) => maps::backend_by(member.id),
        None => backends::by_hash(decide::home::own_table(frontend), hash),
    };
    lead_to(backend.ok_or(Reason::NoBackend)?, answer).map(|()| Basis::TABLE)
}

/// What this node knows of a flow that has begun.
#[inline(always)]
fn recall(packet: &Packet, chooses: bool, answer: &mut Answer) -> Option<Basis> {
    if chooses
        && let Some(choice) = Choice::recall(&packet.tuple).filter(|it| it.counted.is_set())
        && let Some(path) = decide::path_to(&choice.home, packet)
    {
        (answer.backend, answer.path) = (choice.backend, *path);
        return Some(Basis::CHOICE);
    }
    if let Some(record) = flows::find(&packet.tuple) {
        (answer.backend, answer.record) = (record.to.destination(), *record);
        return Some(Basis::FLOW);
    }
    answer.path = *decide::path_to(&Detour::recall(&packet.tuple)?.home, packet)?;
    Some(Basis::DETOUR)
}

#[inline(always)]
fn foresee(request: &Tuple, frontend: &Frontend, answer: &mut Answer) -> Result<Basis, Reason> {
    if choices::is_full(frontend) {
        return Err(Reason::ConnectionLimit);
    }
    let (backend, basis) = match choices::affine::call(request, frontend, false) {
        Ok(id) => (maps::backend_by(id), Basis::AFFINITY),
        Err(_) if frontend.memory.pick != Algorithm::HASH => {
            let has_backends = !frontend.outside.listed.is_empty();
            return if has_backends { Ok(Basis::OPEN) } else { Err(Reason::NoBackend) };
        }
        Err(_) => (
            backends::by_hash(&frontend.outside.hashed, choices::hash(request, frontend)),
            Basis::TABLE,
        ),
    };
    lead_to(backend.ok_or(Reason::NoBackend)?, answer).map(|()| basis)
}

#[inline(always)]
fn lead_to(backend: &Backend, answer: &mut Answer) -> Result<(), Reason> {
    answer.backend = backend.endpoint;
    if backend.place.is_on_a_peer() {
        let path = maps::path(backend.path).filter(|path| path.device != Default::default());
        answer.path = *path.ok_or(Reason::NoNextHop)?;
    }
    Ok(())
}
