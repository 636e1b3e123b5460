//! Hairpin: what a node does with a request that starts on it.
//!
//! It keeps state for every such flow: a record if it translates the flow itself, a detour if it
//! tunnels it. So these flows follow no change of table, and need no search.

use lb_common::{
    Flag,
    maps::{Backend, Frontend, NodeId},
    pinned::{
        counters::Reason,
        flow::{Detour, FlowEntry, Origin},
    },
    wire::{
        hash::FlowHash,
        tunnel::{Kind, Step},
    },
};

use super::{admit, home, path_to, steer_to};
use crate::{
    act::{self, Message, Outcome, Then, Verdict},
    backends, choices, flows,
    kernel::{
        self, Frame,
        maps::{self, Memo},
    },
    packet::Packet,
};

/// Where a request was caught.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// Coming in from a pod's device.
    Pod,
    /// Going out of an uplink, after routing and netfilter.
    Host,
}

#[inline(always)]
pub fn request(frame: impl Frame, packet: &Packet, frontend: &Frontend, client: Client) -> Outcome {
    admit(packet, frontend)?;
    let hash = FlowHash::new(frontend.method, &packet.tuple);
    if client == Client::Host
        && frontend.is_node_address.is_set()
        && flows::is_carried::call(&packet.tuple)
    {
        return steer_to_its_node(frame, packet, frontend, hash);
    }
    let is_final = frontend.trusts_inside.is_set() && packet.may_open();
    let step = if is_final { Step::DONE } else { Step::CURRENT_HOME };
    if !packet.is_syn() {
        if frontend.memory.is_on() {
            choices::recall(packet, frontend);
        }
        if let Some(record) = flows::claim_request(packet) {
            if client == Client::Pod || record.origin == Origin::HOST {
                return deliver(frame, packet, record, client);
            }
            // The flow left this node before that knew the VIP, and came back as if from outside.
            // The kernel drops what arrives from its own address, so the flow must start afresh.
            flows::forget(&packet.tuple);
        }
        if let Some(detour) = Detour::recall(&packet.tuple)
            && (!packet.may_open() || flows::stays_away::call(&packet.tuple, detour))
            && let Some(path) = path_to(&detour.home, packet)
        {
            detour.seen = kernel::now();
            return act::send(
                frame,
                packet,
                &steer_to(&detour.backend, path, step, hash, frontend),
            );
        }
    }
    if !packet.may_open() {
        return pass_on(frame, packet, client, hash);
    }

    let backend = match choose(packet, frontend, hash) {
        Ok(backend) => backend,
        Err(Reason::NoBackend) => return act::refuse(frame, packet, Reason::NoBackend),
        Err(reason) => return Err(reason),
    };
    // The CNI carries a pod's packets to any backend, but not those that still name the VIP.
    let is_carried = client == Client::Pod && !frontend.keeps_destination.is_set();
    if backend.place.is_on_a_peer() && !is_carried {
        let path = maps::path(backend.path).ok_or(Reason::NoNextHop)?;
        flows::detour(packet, &path.dst, &backend.endpoint);
        return act::send(frame, packet, &steer_to(&backend.endpoint, path, step, hash, frontend));
    }
    let origin = match client {
        Client::Host => Origin::HOST,
        Client::Pod if backend.endpoint.addr == packet.tuple.src => Origin::ITSELF,
        Client::Pod => Origin::POD,
    };
    Detour::forget(&packet.tuple);
    let record = flows::open(packet, frontend, backend, origin);
    deliver(frame, packet, record.ok_or(Reason::Unrecorded)?, client)
}

#[inline(always)]
fn choose(
    packet: &Packet,
    frontend: &Frontend,
    hash: FlowHash,
) -> Result<&'static Backend, Reason> {
    // A host that has the VIP as its own address drops other nodes' replies from it.
    if frontend.keeps_destination.is_set()
        && let Some(own) = maps::backend_by(frontend.last_resort)
    {
        Ok(own)
    } else if frontend.memory.is_on() {
        choices::make(packet, frontend, true)
    } else {
        backends::by_hash(&frontend.inside.hashed, hash).ok_or(Reason::NoBackend)
    }
}

/// A pod's request whose backend's socket is a frontend too. Outside the tunnel, the backend's node
/// would take it for a client's and choose again.
#[inline(always)]
fn steer_to_its_node(
    frame: impl Frame,
    packet: &Packet,
    frontend: &Frontend,
    hash: FlowHash,
) -> Outcome {
    let path = path_to(&packet.tuple.dst, packet).ok_or(Reason::NoNextHop)?;
    let (addr, port, may_grow) = (&packet.tuple.dst, packet.tuple.dst_port, Flag(frontend.proxy.0));
    let message = Message { path, addr, hash, port, step: Step::DONE, kind: Kind::STEER, may_grow };
    act::send(frame, packet, &message)
}

/// A packet in the midst of a flow that this node does not know.
#[inline(always)]
fn pass_on(frame: impl Frame, packet: &Packet, client: Client, hash: FlowHash) -> Outcome {
    if client == Client::Pod {
        // A connection opened before the pod's device had its hooks is known to the uplink's, and
        // perhaps only as masqueraded.
        return Ok(Verdict::Defer);
    }
    // Any peer can search for it, and has a way to refuse it.
    match maps::peer_after(NodeId::THIS).and_then(|peer| maps::path(peer.path(packet.family))) {
        Some(path) => {
            act::send(frame, packet, &Message::new(Kind::STEER, Step::CURRENT_HOME, path, hash))
        }
        None => home::orphan(frame, packet),
    }
}

#[inline(always)]
fn deliver(frame: impl Frame, packet: &Packet, record: &mut FlowEntry, client: Client) -> Outcome {
    let then = match (client, record.origin) {
        (Client::Host, _) | (_, Origin::ITSELF) => Then::Back,
        (Client::Pod, Origin::HOST) => return Ok(Verdict::Defer),
        (Client::Pod, _) => Then::Onward,
    };
    act::translate(frame, packet, record, then)
}
