//! Sends heartbeats through the tunnel, and reads the replies. A peer's datapath replies in the
//! kernel, however busy its CPUs are.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use lb_common::{
    net::{Endpoint, Family},
    wire::tunnel::{Header, Kind, LookupStep},
};

use super::{Identity, Key, Keys, bind};

/// How many replies a tick reads from a socket, so that a flood cannot hold it up.
const MAX_REPLIES: usize = 8192;

/// Its sockets also keep anyone else from taking the tunnel's port. They are read directly: after a
/// stall, the runtime may not know yet that replies are waiting.
pub struct Heartbeats {
    sockets: Vec<(IpAddr, UdpSocket)>,
    port: u16,
}

fn header(kind: Kind, key: &Key) -> Header {
    Header::new(kind, LookupStep::DONE, Family::V4, key.cookie(), &Endpoint::default())
}

impl Heartbeats {
    pub fn open(identity: &Identity) -> Result<Self> {
        let port = identity.ports.tunnel;
        let open = |&address| {
            let port = SocketAddr::new(address, port);
            let socket =
                bind(port).with_context(|| format!("cannot use the tunnel port, {port}"))?;
            Ok((address, socket))
        };
        Ok(Self { sockets: identity.addresses.iter().map(open).collect::<Result<_>>()?, port })
    }

    /// To `all` of a peer's addresses, or to the first that will do.
    pub fn send(&self, peer: &[IpAddr], all: bool, keys: &Keys) {
        let heartbeat = header(Kind::ECHO, &keys.sending);
        let routes = self.sockets.iter().filter_map(|(own, socket)| {
            Some((socket, *peer.iter().find(|address| address.is_ipv4() == own.is_ipv4())?))
        });
        for (socket, address) in routes.take(if all { usize::MAX } else { 1 }) {
            // A heartbeat that cannot be sent is one that goes unanswered.
            let _ = socket.send_to(bytemuck::bytes_of(&heartbeat), (address, self.port));
        }
    }

    /// Where replies have come from.
    pub fn replies(&self, keys: &Keys) -> Vec<IpAddr> {
        let expected = keys.both().map(|key| header(Kind::ECHO_REPLY, key));
        let (mut buffer, mut senders) = ([0; size_of::<Header>()], Vec::new());
        for (_, socket) in &self.sockets {
            for _ in 0..MAX_REPLIES {
                let Ok((len, from)) = socket.recv_from(&mut buffer) else { break };
                if expected.iter().any(|reply| buffer[..len] == *bytemuck::bytes_of(reply)) {
                    senders.push(from.ip());
                }
            }
        }
        senders
    }
}
