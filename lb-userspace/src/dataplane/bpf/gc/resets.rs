//! Sends TCP resets to the ends of a connection that the flow GC has expired.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use etherparse::PacketBuilder;
use lb_common::pinned::flow::Tuple;
use nix::libc::IPPROTO_RAW;
use socket2::{Domain, Socket, Type};

const HOP_LIMIT: u8 = 64;

/// Raw sockets, which may send from any address. A host without IPv6 has none for that.
pub struct Resets {
    v4: Socket,
    v6: Option<Socket>,
}

impl Resets {
    pub fn new() -> io::Result<Self> {
        let open = |domain| Socket::new(domain, Type::RAW.nonblocking(), Some(IPPROTO_RAW.into()));
        Ok(Self { v4: open(Domain::IPV4)?, v6: open(Domain::IPV6).ok() })
    }

    /// Answers the packets with the tuple `to`. Should the reset be lost, the next of them gets
    /// another.
    pub fn send(&self, to: &Tuple, seq: u32, ack: Option<u32>) {
        let receiver = IpAddr::from(to.src);
        let (ip, socket) = if receiver.is_ipv4() {
            (PacketBuilder::ipv4(to.dst.v4(), to.src.v4(), HOP_LIMIT), Some(&self.v4))
        } else {
            (PacketBuilder::ipv6(to.dst.v6(), to.src.v6(), HOP_LIMIT), self.v6.as_ref())
        };
        let mut tcp = ip.tcp(to.dst_port.number(), to.src_port.number(), seq, 0).rst();
        if let Some(ack) = ack {
            tcp = tcp.ack(ack);
        }
        let mut packet = Vec::new();
        if let (Ok(()), Some(socket)) = (tcp.write(&mut packet, &[]), socket) {
            let _ = socket.send_to(&packet, &SocketAddr::new(receiver, 0).into());
        }
    }
}
