//! What must be true of a frame's fate, whatever the frame and whatever came before it.

use std::net::IpAddr;

use etherparse::IpNumber;
use lab::{PORT, TARGET_PORT, programs::Fate};

use super::{
    HookPoint, World,
    reference::{Parsed, TUNNEL_PORT, addresses, octets},
};
use crate::packets::tunnel::{COOKIE, RELAY};

type Judgement = Result<(), &'static str>;

fn require(holds: bool, fault: &'static str) -> Judgement {
    holds.then_some(()).ok_or(fault)
}

/// `is_counted` tells that a drop was counted meanwhile, or that a frame went up to the agent.
pub fn judge(
    world: &World,
    point: HookPoint,
    frame: &[u8],
    fate: &Fate,
    is_counted: bool,
) -> Judgement {
    let case = Case { world, point, frame };
    let is_untouched = matches!(fate, Fate::Passed(out) if out == frame);
    require(is_untouched || case.may_be_ours(), "it is not ours, and did not pass untouched")?;
    if case.is_forged() {
        return require(
            *fate == Fate::Dropped && is_counted,
            "the tunnel took a stranger's packet",
        );
    }
    let out = match fate {
        Fate::Dropped => return require(is_counted, "its drop was not counted"),
        Fate::Passed(out) if out == frame => return Ok(()),
        // To no device, which is how tc parks a frame.
        Fate::Sent(out) if out == frame => return require(is_counted, "it vanished"),
        Fate::Passed(out) | Fate::Sent(out) => out,
    };
    let is_sound = |frame| Parsed::of(frame).is_some_and(|packet| packet.is_sound());
    require(is_sound(out) || !is_sound(frame), "it was sound, and is no longer")?;
    if frame[12..14] == [8, 6] {
        return require(out[21] == 2 && out[28..32] == frame[38..42], "it is no ARP reply");
    }
    match fate {
        _ if case.tunnelled().is_some_and(|(header, _)| header[1] == RELAY) => case.relayed(out),
        Fate::Passed(_) if matches!(point, HookPoint::Egress | HookPoint::ToPod) => {
            case.restored(out)
        }
        Fate::Passed(_) => case.delivered(out),
        _ => case.sent(out, is_counted),
    }
}

struct Case<'a> {
    world: &'a World,
    point: HookPoint,
    frame: &'a [u8],
}

impl Case<'_> {
    fn mentions(&self, address: IpAddr) -> bool {
        let octets = octets(address);
        self.frame.windows(octets.len()).any(|window| window == octets)
    }

    /// Where a frame is too damaged to tell, it may.
    fn may_be_ours(&self) -> bool {
        let Self { world, point, frame } = *self;
        let names_a_vip =
            || world.services.iter().flat_map(|it| it.vips).any(|it| self.mentions(it));
        let Some([src, dst]) = addresses(frame) else {
            return point.faces_the_network() && frame[12..14] == [8, 6] && names_a_vip();
        };
        let packet = Parsed::of(frame);
        let ports = packet.as_ref().and_then(Parsed::ports);
        let speaks_to_the_barred = matches!(point, HookPoint::Egress | HookPoint::ToPod)
            && !world.client.contains(&dst)
            && match ports {
                Some([port, _]) => port == PORT && world.filtered.contains(&src),
                None => world.filtered.iter().any(|&vip| self.mentions(vip)),
            };
        if speaks_to_the_barred || (world.is_a_vip(dst) && point != HookPoint::ToPod) {
            true
        } else if point.faces_the_network() {
            let is_icmp = packet.is_none_or(|packet| packet.protocol == IpNumber::IPV6_ICMP);
            (world.node.contains(&dst) && ports.is_none_or(|[_, port]| port == TUNNEL_PORT))
                || (is_icmp && names_a_vip())
        } else if point == HookPoint::Egress && world.relayed.contains(&src) {
            ports.is_none_or(|[port, _]| port == PORT)
        } else {
            let mut backends = world.pods.into_iter().flatten();
            point != HookPoint::FromPod
                && match ports {
                    Some([port, _]) => port == TARGET_PORT && backends.any(|pod| pod == src),
                    None => backends.any(|pod| self.mentions(pod)),
                }
        }
    }

    /// The header and the packet, if the frame comes to this node's tunnel port.
    fn tunnelled(&self) -> Option<(&[u8], &[u8])> {
        let is_for_us = |packet: &Parsed| self.world.node.contains(&packet.dst);
        Parsed::of(self.frame)
            .filter(|it| self.point.faces_the_network() && is_for_us(it))?
            .tunnelled()
    }

    fn is_forged(&self) -> bool {
        let Some(([src, _], (header, _))) = addresses(self.frame).zip(self.tunnelled()) else {
            return false;
        };
        // Behind headers that the programs do not read, it is the host's to refuse.
        let is_plain = self.frame[14] == 0x45 || (src.is_ipv6() && self.frame[20] == 17);
        let is_udp = self.frame[if src.is_ipv4() { 23 } else { 20 }] == 17;
        is_plain && is_udp && (!self.world.peer.contains(&src) || header[8..16] != COOKIE)
    }

    fn relayed(&self, out: &[u8]) -> Judgement {
        let ports = Parsed::of(out).and_then(|packet| packet.ports());
        let is_from_the_vip =
            addresses(out).is_some_and(|[src, _]| self.world.relayed.contains(&src));
        require(
            is_from_the_vip && ports.is_none_or(|[port, _]| port == PORT),
            "it was relayed, though from no frontend that asks for that",
        )
    }

    fn restored(&self, out: &[u8]) -> Judgement {
        let [src, _] = addresses(out).ok_or("it is no IP packet any more")?;
        let ports = Parsed::of(out).and_then(|packet| packet.ports());
        let is_restored = self.world.is_a_vip(src) && ports.is_none_or(|[port, _]| port == PORT);
        require(is_restored, "a reply left from no frontend")
    }

    fn delivered(&self, out: &[u8]) -> Judgement {
        let [_, dst] = addresses(out).ok_or("it is no IP packet any more")?;
        let ports = Parsed::of(out).and_then(|packet| packet.ports());
        let is_a_backend = (self.world.services.iter())
            .filter(|service| service.vips.iter().any(|&vip| self.mentions(vip)))
            .flat_map(|service| &service.endpoints)
            .any(|backend| backend.addresses.contains(&dst));
        require(
            is_a_backend && ports.is_none_or(|[_, port]| port == TARGET_PORT),
            "it was delivered to no backend of its Service",
        )
    }

    fn sent(&self, out: &[u8], is_counted: bool) -> Judgement {
        let Self { world, point, frame } = *self;
        let [src, dst] = addresses(out).ok_or("it is no IP packet any more")?;
        // An answer, or a request from inside that is turned round.
        if world.is_a_vip(src) || (!point.faces_the_network() && self.delivered(out).is_ok()) {
            return Ok(());
        }
        if !(world.node.contains(&src) && world.peer.contains(&dst)) {
            // A reply that does not fit is refused in its client's name, or punted as translated.
            return require(
                is_counted && world.relayed.contains(&dst),
                "it was sent to a stranger",
            );
        }
        let Some((header, inner)) = Parsed::of(out).and_then(|packet| packet.tunnelled()) else {
            let is_echo = self.tunnelled().is_none_or(|(header, _)| header[1] == 6);
            return require(is_echo, "it went to the peer outside the tunnel");
        };
        require(header[8..16] == COOKIE, "it has another cookie")?;
        let original = Parsed::of(frame).filter(|packet| world.is_a_vip(packet.dst));
        let is_kept = original.is_none_or(|packet| packet.whole() == inner);
        require(is_kept || !point.faces_the_network(), "it was changed on its way to the tunnel")
    }
}
