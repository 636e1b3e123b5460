//! Carries the membership's messages over UDP, encrypted and authenticated with the cluster key.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use async_trait::async_trait;
use chitchat::{
    ChitchatMessage, Deserializable, Serializable,
    transport::{Socket, Transport},
};
use tokio::net::UdpSocket;
use tracing::debug;

use super::{Key, bind, seal::Seal};

/// The membership library fills a datagram to the brim, so a sealed message may need two.
const MAX_PART: usize = 60_000;
const WHOLE: u8 = 1;
const FIRST_HALF: u8 = 2;
const SECOND_HALF: u8 = 3;

pub struct Sealed(pub Key);

#[async_trait]
impl Transport for Sealed {
    async fn open(&self, address: SocketAddr) -> Result<Box<dyn Socket>> {
        let socket =
            bind(address).with_context(|| format!("cannot use the membership port, {address}"))?;
        Ok(Box::new(SealedSocket {
            socket,
            envelope: Envelope::new(&self.0),
            buffer: vec![0; 1 << 16],
        }))
    }
}

struct Envelope {
    seal: Seal,
    /// One slot will do: the halves are sent back to back, and gossip repeats what is lost.
    first_half: Vec<u8>,
}

impl Envelope {
    fn new(key: &Key) -> Self {
        Self { seal: Seal::new(key.membership), first_half: Vec::new() }
    }

    fn datagrams(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let sealed = self.seal.close(message)?;
        Ok(match sealed.split_at_checked(MAX_PART) {
            Some((first, second)) => {
                vec![[&[FIRST_HALF], first].concat(), [&[SECOND_HALF], second].concat()]
            }
            None => vec![[&[WHOLE], &sealed[..]].concat()],
        })
    }

    fn open(&mut self, datagram: &[u8]) -> Option<Vec<u8>> {
        let sealed = match datagram.split_first()? {
            (&WHOLE, sealed) => sealed.to_vec(),
            (&SECOND_HALF, rest) => [&std::mem::take(&mut self.first_half), rest].concat(),
            (&FIRST_HALF, start) => {
                self.first_half = start.to_vec();
                return None;
            }
            _ => return None,
        };
        self.seal.open(&sealed)
    }
}

struct SealedSocket {
    socket: UdpSocket,
    envelope: Envelope,
    buffer: Vec<u8>,
}

#[async_trait]
impl Socket for SealedSocket {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> Result<()> {
        for datagram in self.envelope.datagrams(&message.serialize_to_vec())? {
            // An unreachable peer is what membership is there to find, not a broken transport.
            let _ = self.socket.try_send_to(&datagram, to);
        }
        Ok(())
    }

    async fn recv(&mut self) -> Result<(SocketAddr, ChitchatMessage)> {
        loop {
            let Ok((len, from)) = self.socket.recv_from(&mut self.buffer).await else { continue };
            match self
                .envelope
                .open(&self.buffer[..len])
                .map(|bytes| ChitchatMessage::deserialize(&mut &bytes[..]))
            {
                Some(Ok(message)) => return Ok((from, message)),
                _ => debug!("no membership message in a datagram from {from}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_any_size_opens_with_the_key_and_only_unchanged() {
        let [mut ours, mut theirs] = [1, 2].map(|byte| Envelope::new(&Key::derive(&[byte; 32])));
        for len in [0, 100, 65_507] {
            let message = vec![9; len];
            let mut datagrams = ours.datagrams(&message).unwrap();
            assert!(datagrams.iter().all(|datagram| datagram.len() <= 65_507));
            let open = |envelope: &mut Envelope, datagrams: &[Vec<u8>]| {
                datagrams.iter().find_map(|datagram| envelope.open(datagram))
            };
            assert_eq!(open(&mut ours, &datagrams), Some(message));
            assert_eq!(open(&mut theirs, &datagrams), None);
            datagrams[0][30] ^= 1;
            assert_eq!(open(&mut ours, &datagrams), None);
        }
    }
}
