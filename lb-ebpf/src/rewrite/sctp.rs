//! Keeps an SCTP packet's checksum right across a change of ports. That CRC covers no address.

use lb_common::net::sctp::advance;

use crate::{
    packet::{Form, Packet, datagram_key},
    sys::prelude::*,
};

subprogram!(pub update_crc(frame, packet: &Packet, to: &Tuple) -> bool);
subprogram!(advance(change: u32, bit: u32) -> u32);

const CHECKSUM: u32 = 8;

/// Fails for a first fragment while its datagram's length is unknown.
#[inline(always)]
fn update_crc<F: Frame>(frame: F, packet: &Packet, to: &Tuple) -> bool {
    let ports =
        |tuple: &Tuple| u32::from_le_bytes(bytemuck::cast([tuple.src_port, tuple.dst_port]));
    let mut change = ports(&packet.tuple) ^ ports(to);
    let at = packet.start() + u32::from(packet.ip_len) + CHECKSUM;
    let Ok(old) = frame.read::<u32>(at) else { return true };
    // At tc, zero is a checksum that the device has yet to compute.
    if change == 0 || !packet.has_transport_header() || (old == 0 && !F::XDP) {
        return true;
    }
    let len = if packet.form == Form::FirstFragment {
        maps::datagram(&datagram_key(packet)).map_or(0, |datagram| datagram.len.into())
    } else {
        packet.len.wrapping_sub(packet.ip_len.into())
    };
    for bit in 0..u16::BITS {
        if core::hint::black_box(len) >> bit & 1 != 0 {
            change = advance::call(change, bit);
        }
    }
    len != 0 && frame.write(at, old ^ change.to_le()).is_ok()
}
