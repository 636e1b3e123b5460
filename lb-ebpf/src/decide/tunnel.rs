//! What a node does with a packet that arrives at its tunnel port.

use lb_common::{
    maps::{NodeId, Settings},
    net::{Addr, Endpoint, Family},
    pinned::{
        counters::{Event, Reason},
        flow::{Choice, Detour},
    },
    wire::{
        hash::FlowHash,
        tunnel::{self, Header, Kind},
    },
};

use super::{
    admit,
    home::{self, Arrival},
    path_to, relay,
};
use crate::{
    act::{self, Message, Outcome, Then, Verdict, sides},
    flows,
    kernel::{
        Frame,
        maps::{self, Memo},
    },
    packet::{Form, Packet, UDP_LEN},
};

#[inline(always)]
pub fn is_for_us(packet: &Packet, settings: &Settings) -> bool {
    packet.is_udp()
        && packet.form == Form::Whole
        && packet.tuple.dst_port == settings.tunnel_port
        && maps::node(&packet.tuple.dst) == Some(&NodeId::THIS)
}

/// On return, `packet` describes the client's packet inside the tunnel, if there is one.
#[inline(always)]
pub fn receive(frame: impl Frame, packet: &mut Packet, settings: &Settings) -> Outcome {
    let sender = maps::node(&packet.tuple.src).filter(|&&node| node != NodeId::THIS);
    let sender = *sender.ok_or(Reason::TunnelSender)?;
    let header: Header = frame.read(packet.transport() + UDP_LEN)?;
    if header.version != tunnel::VERSION {
        return Err(Reason::TunnelVersion);
    }
    let [current, other] = settings.cookies;
    if header.cookie != current && header.cookie != other {
        return Err(Reason::TunnelCookie);
    }
    match header.kind {
        Kind::ECHO => return act::echo(frame, packet),
        // For the agent, which holds the port.
        Kind::ECHO_REPLY => return Ok(Verdict::Pass),
        _ => {}
    }

    let inner = if header.family.is_v4() { Family::V4 } else { Family::V6 };
    if !packet.read_inner(frame, inner, header.has_ingress_hop.is_set()) {
        return Err(Reason::Malformed);
    }
    if packet.form == Form::Unread {
        packet.read_rest(frame);
    }
    if let Some(defect) = packet.defect {
        return act::give_up(frame, packet, defect);
    }
    if header.kind == Kind::RELAY {
        // Only tc can have the kernel find the client's next hop.
        return frame.tc().map_or(Ok(Verdict::Defer), |frame| relay::accept::call(frame, packet));
    }
    let frontend = maps::frontend(&packet.tuple);
    let frontend = match frontend
        .ok_or(Reason::TunnelFrontend)
        .and_then(|frontend| admit(packet, frontend).map(|()| frontend))
    {
        Ok(frontend) => frontend,
        // Silence would keep the asker from going on to the next node.
        Err(_) if header.kind == Kind::ASK => {
            let path = maps::path(sender.path(packet.family)).ok_or(Reason::NoNextHop)?;
            // "Too big" would go out from an address that may be none of ours.
            if !act::fits(frame, packet, path) {
                return Err(Reason::TooBig);
            }
            return act::send(
                frame,
                packet,
                &Message::new(Kind::UNKNOWN, header.step, path, FlowHash(0)),
            );
        }
        Err(reason) => return Err(reason),
    };
    if settings.is_multihomed.is_set() {
        sides::note_way::call(frame, packet, settings);
    }
    let hash = FlowHash::new(frontend.method, &packet.tuple);

    match header.kind {
        Kind::ASK | Kind::DETOUR => return answer(frame, packet, &header, sender, hash),
        Kind::FOUND => {
            if let Some(path) = path_to(&header.addr, packet) {
                flows::detour(packet, &header.addr, &Endpoint::default());
                maps::count_event(Event::Detoured);
                return act::send(
                    frame,
                    packet,
                    &Message::new(Kind::DETOUR, header.step, path, hash),
                );
            }
        }
        Kind::UNKNOWN => {
            Detour::forget(&packet.tuple);
            // A datagram's choice was made by one that came back sooner.
            if frontend.memory.is_on() && !packet.may_open() {
                Choice::forget(&packet.tuple);
            }
        }
        Kind::STEER => {}
        _ => return Err(Reason::TunnelVersion),
    }
    let (steered, backend) = (header.kind == Kind::STEER, Endpoint::new(header.addr, header.port));
    home::receive(frame, packet, frontend, &Arrival { hash, step: header.step, steered, backend })
}

/// Answers a node that looks for a flow. The packet goes nowhere but back, so it cannot loop.
#[inline(always)]
fn answer(
    frame: impl Frame,
    packet: &Packet,
    header: &Header,
    asker: NodeId,
    hash: FlowHash,
) -> Outcome {
    let asked = header.kind == Kind::ASK;
    let path = maps::path(asker.path(packet.family)).ok_or(Reason::NoNextHop)?;
    let mut answer = Message::new(Kind::FOUND, header.step, path, hash);
    if let Some(record) = flows::claim_request(packet) {
        if !asked {
            return act::translate(frame, packet, record, Then::Onward);
        }
    } else if asked && let Some(detour) = Detour::recall(&packet.tuple) {
        // Passing on where the flow went lets it outlive any number of changes, while it talks.
        answer.addr = &detour.home;
    } else if asked
        && let Some(choice) = Choice::recall(&packet.tuple)
        && choice.home != Addr::default()
    {
        answer.addr = &choice.home;
    } else {
        answer.kind = Kind::UNKNOWN;
    }
    act::send(frame, packet, &answer)
}
