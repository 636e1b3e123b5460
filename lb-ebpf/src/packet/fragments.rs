//! Tracks fragments: a datagram's later fragments get the ports of its first, so that each can be
//! forwarded by itself. Nothing is reassembled.

use super::{Form, Packet};
use crate::sys::prelude::*;

subprogram!(pub track_fragment(packet: &mut Packet));

/// A datagram's key has its identification in place of the ports. In IPv6, that is unique across
/// protocols (RFC 8200, 4.5).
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
fn track_fragment(packet: &mut Packet) {
    if packet.form == Form::FirstFragment {
        store_first(packet);
    } else {
        packet.defect = complete_from_first(packet).err();
    }
}

#[inline(always)]
fn store_first(packet: &Packet) {
    let (key, seen) = (key(packet), sys::now());
    let Packet { seq, ack, flags, tuple: Tuple { src_port, dst_port, protocol, .. }, .. } = *packet;
    // This fragment may have been waiting for the last.
    let earlier = maps::datagram(&key).filter(|_| packet.replayed);
    let len = earlier.map_or(0, |earlier| earlier.len);
    let first = Datagram { seen, seq, ack, src_port, dst_port, len, protocol, flags };
    maps::insert_datagram(&key, &first);
}

#[inline(always)]
fn complete_from_first(packet: &mut Packet) -> Result {
    let now = sys::now();
    let first = maps::datagram(&key(packet)).filter(|first| first.is_fresh(now));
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
