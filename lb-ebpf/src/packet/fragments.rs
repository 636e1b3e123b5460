//! Lends a datagram's later fragments what its first one says, so that each can go the flow's way
//! by itself. Nothing is reassembled.

use lb_common::{
    maps::fragment::Datagram,
    net::Port,
    pinned::{counters::Reason, flow::Tuple},
};

use super::{Form, Packet};
use crate::kernel::{self, maps::Memo, subprogram::subprogram};

subprogram!(pub relate(packet: &mut Packet));

/// The identification takes the ports' place. IPv6's is unique across protocols (RFC 8200, 4.5).
#[inline(always)]
pub fn key(packet: &Packet) -> Tuple {
    let mut key = Tuple::between(&packet.tuple.src, &packet.tuple.dst);
    [key.src_port, key.dst_port] = bytemuck::cast::<_, [Port; 2]>(packet.id);
    if packet.family.is_v4() {
        key.protocol = packet.tuple.protocol;
    }
    key
}

#[inline(always)]
fn relate(packet: &mut Packet) {
    if packet.form == Form::FirstFragment {
        remember(packet);
    } else {
        packet.defect = recall(packet).err();
    }
}

#[inline(always)]
fn remember(packet: &Packet) {
    let (key, seen) = (key(packet), kernel::now());
    let Packet { seq, ack, flags, tuple: Tuple { src_port, dst_port, protocol, .. }, .. } = *packet;
    // This fragment may have been waiting for the last.
    let earlier = Datagram::recall(&key).filter(|_| packet.replayed);
    let len = earlier.map_or(0, |earlier| earlier.len);
    Datagram { seen, seq, ack, src_port, dst_port, len, protocol, flags }.remember(&key);
}

#[inline(always)]
fn recall(packet: &mut Packet) -> Result<(), Reason> {
    let now = kernel::now();
    let first = Datagram::recall(&key(packet)).filter(|first| first.is_fresh(now));
    let first = first.ok_or(Reason::Fragment)?;
    if packet.datagram_len != 0 {
        first.len = packet.datagram_len;
    }
    let tuple = &mut packet.tuple;
    (tuple.src_port, tuple.dst_port, tuple.protocol) =
        (first.src_port, first.dst_port, first.protocol);
    (packet.seq, packet.ack, packet.flags) = (first.seq, first.ack, first.flags);
    Ok(())
}
