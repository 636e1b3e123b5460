//! Hairpin: what a node does with a request that starts on it.
//!
//! It keeps state for every such flow: a record if it translates the flow itself, a detour if it
//! tunnels it. So these flows follow no change of table, and need no search.

use lb_common::{
    config::{Backend, Frontend, Place},
    counters::Reason,
    flow::{Origin, Record},
    hash::FlowHash,
    tunnel::Step,
};

use super::{admit, path_to, steer_to};
use crate::{
    act::{self, Outcome, Then, Verdict},
    flows,
    kernel::{self, Frame, maps},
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
    if !packet.is_syn() {
        if let Some(record) = flows::claim_request(packet) {
            if client == Client::Pod || record.origin == Origin::HOST {
                return deliver(frame, packet, record, client);
            }
            // The flow left this node before that knew the VIP, and came back as if from outside.
            // The kernel drops what arrives from its own address, so the flow must start afresh.
            flows::forget(&packet.tuple);
        }
        if let Some(detour) = maps::detour(&packet.tuple)
            && (packet.is_tcp()
                || flows::has_served_since(&packet.tuple, &detour.backend, detour.seen))
            && let Some(path) = path_to(&detour.home, packet)
        {
            detour.seen = kernel::now();
            return act::send(
                frame,
                packet,
                &steer_to(&detour.backend, path, Step::CURRENT_HOME, hash),
            );
        }
    }
    let mid_stream = packet.is_tcp() && !packet.is_syn();
    if mid_stream && client == Client::Pod {
        // A connection opened before the pod's device had its hooks is known to the uplink's, and
        // perhaps only as masqueraded.
        return Ok(Verdict::Defer);
    }

    let Some(Backend { endpoint, path, place, .. }) = maps::backend(frontend.table, hash) else {
        return act::refuse(frame, packet, Reason::NoBackend);
    };
    // The CNI carries a pod's packets to other pods unchanged, but masquerades those for a node.
    if *place == Place::PEER_HOST || (*place == Place::PEER_POD && client == Client::Host) {
        let path = maps::path(*path).ok_or(Reason::NoNextHop)?;
        if !mid_stream {
            flows::detour(packet, &path.dst, endpoint, frontend.idle);
        }
        return act::send(frame, packet, &steer_to(endpoint, path, Step::CURRENT_HOME, hash));
    }
    if mid_stream {
        return act::refuse(frame, packet, Reason::UnknownFlow);
    }
    let origin = match client {
        Client::Host => Origin::HOST,
        Client::Pod if endpoint.addr == packet.tuple.src => Origin::ITSELF,
        Client::Pod => Origin::POD,
    };
    maps::forget_detour(&packet.tuple);
    let record = flows::open(packet, endpoint, origin, frontend.idle);
    deliver(frame, packet, record.ok_or(Reason::Unrecorded)?, client)
}

#[inline(always)]
fn deliver(frame: impl Frame, packet: &Packet, record: &mut Record, client: Client) -> Outcome {
    let then = match (client, record.origin) {
        (Client::Host, _) | (_, Origin::ITSELF) => Then::Back,
        (Client::Pod, Origin::HOST) => return Ok(Verdict::Defer),
        (Client::Pod, _) => Then::Onward,
    };
    act::translate(frame, packet, record, then)
}
