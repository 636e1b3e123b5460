//! Carries the membership's messages over UDP, encrypted and authenticated with the cluster key.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use chitchat::{
    ChitchatMessage, Deserializable, Serializable,
    transport::{Socket, Transport},
};
use tokio::{
    net::UdpSocket,
    sync::{mpsc, watch},
};
use tracing::debug;

use super::{Key, Keys, aead::Cipher, bind};

/// The membership library fills a datagram to the brim, so a sealed message may need two.
const MAX_PART: usize = 60_000;
const WHOLE: u8 = 1;
const FIRST_HALF: u8 = 2;
const SECOND_HALF: u8 = 3;
/// Names nodes that do not answer, as JSON.
const ALARM: u8 = 4;
/// So many of the longest names fit in a datagram.
const ALARM_BATCH: usize = 128;
const MAX_SUSPECTS: usize = 4096;

pub struct Sealed {
    socket: Arc<UdpSocket>,
    keys: watch::Sender<Keys>,
    suspects: (mpsc::Sender<String>, mpsc::Receiver<String>),
    unopened: (mpsc::Sender<IpAddr>, mpsc::Receiver<IpAddr>),
}

impl Sealed {
    pub fn bind(address: SocketAddr, keys: Keys) -> Result<Self> {
        let socket = bind(address)
            .and_then(UdpSocket::from_std)
            .with_context(|| format!("cannot use the membership port, {address}"))?;
        let (keys, suspects) = (watch::Sender::new(keys), mpsc::channel(MAX_SUSPECTS));
        Ok(Self { socket: socket.into(), keys, suspects, unopened: mpsc::channel(MAX_SUSPECTS) })
    }

    pub fn set_keys(&self, keys: Keys) {
        self.keys.send_replace(keys);
    }

    pub fn raise_alarm(&self, suspects: &[&str], peers: impl Iterator<Item = SocketAddr>) {
        let key = self.keys.borrow().sending.clone();
        let alarms = Vec::from_iter(suspects.chunks(ALARM_BATCH).flat_map(|it| alarm(it, &key)));
        for peer in peers {
            alarms.iter().for_each(|datagram| drop(self.socket.try_send_to(datagram, peer)));
        }
    }

    /// The nodes that others' alarms have named.
    pub fn alarms(&mut self) -> impl Iterator<Item = String> {
        std::iter::from_fn(|| self.suspects.1.try_recv().ok()).take(MAX_SUSPECTS)
    }

    /// Where gossip has come from that none of the keys opens.
    pub fn unopened(&mut self) -> impl Iterator<Item = IpAddr> {
        std::iter::from_fn(|| self.unopened.1.try_recv().ok()).take(MAX_SUSPECTS)
    }
}

#[async_trait]
impl Transport for Sealed {
    async fn open(&self, _: SocketAddr) -> Result<Box<dyn Socket>> {
        Ok(Box::new(SealedSocket {
            socket: self.socket.clone(),
            keys: self.keys.subscribe(),
            suspects: self.suspects.0.clone(),
            unopened: self.unopened.0.clone(),
            envelope: Envelope::default(),
            last: None,
            buffer: vec![0; 1 << 16],
        }))
    }
}

pub(super) fn alarm(suspects: &[&str], key: &Key) -> Result<Vec<u8>> {
    let sealed = Cipher::new(key.membership).close(&serde_json::to_vec(suspects)?)?;
    Ok([&[ALARM], &sealed[..]].concat())
}

pub(super) fn datagrams(message: &[u8], key: &Key) -> Result<Vec<Vec<u8>>> {
    let sealed = Cipher::new(key.membership).close(message)?;
    Ok(match sealed.split_at_checked(MAX_PART) {
        Some((first, second)) => {
            vec![[&[FIRST_HALF], first].concat(), [&[SECOND_HALF], second].concat()]
        }
        None => vec![[&[WHOLE], &sealed[..]].concat()],
    })
}

#[derive(Debug, PartialEq)]
pub(super) enum Message {
    Gossip(Vec<u8>),
    Alarm(Vec<String>),
}

#[derive(Default)]
pub(super) struct Envelope {
    /// One slot will do: the halves are sent back to back, and gossip repeats what is lost.
    first_half: Vec<u8>,
}

impl Envelope {
    /// With the one of the `keys` that opens it.
    pub fn open<'a>(&mut self, datagram: &[u8], keys: &'a Keys) -> Option<(Message, &'a Key)> {
        let (&kind, rest) = datagram.split_first()?;
        let sealed = match kind {
            WHOLE | ALARM => rest.to_vec(),
            SECOND_HALF => [&std::mem::take(&mut self.first_half), rest].concat(),
            FIRST_HALF => {
                self.first_half = rest.to_vec();
                return None;
            }
            _ => return None,
        };
        let open = |key: &'a Key| Some((Cipher::new(key.membership).open(&sealed)?, key));
        let (bytes, key) = keys.both().into_iter().find_map(open)?;
        Some(match kind {
            ALARM => (Message::Alarm(serde_json::from_slice(&bytes).ok()?), key),
            _ => (Message::Gossip(bytes), key),
        })
    }
}

struct SealedSocket {
    socket: Arc<UdpSocket>,
    keys: watch::Receiver<Keys>,
    suspects: mpsc::Sender<String>,
    unopened: mpsc::Sender<IpAddr>,
    envelope: Envelope,
    /// Whom the next message answers. A node that has missed a rotation may have only that key.
    last: Option<(SocketAddr, Key)>,
    buffer: Vec<u8>,
}

#[async_trait]
impl Socket for SealedSocket {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> Result<()> {
        let theirs = self.last.take().filter(|(asker, _)| *asker == to);
        let key = theirs.map_or_else(|| self.keys.borrow().sending.clone(), |(_, key)| key);
        for datagram in datagrams(&message.serialize_to_vec(), &key)? {
            // An unreachable peer is what membership is there to find, not a broken transport.
            let _ = self.socket.try_send_to(&datagram, to);
        }
        Ok(())
    }

    async fn recv(&mut self) -> Result<(SocketAddr, ChitchatMessage)> {
        loop {
            let Ok((len, from)) = self.socket.recv_from(&mut self.buffer).await else { continue };
            let keys = self.keys.borrow().clone();
            match self.envelope.open(&self.buffer[..len], &keys) {
                Some((Message::Alarm(names), _)) => {
                    names.into_iter().for_each(|name| drop(self.suspects.try_send(name)))
                }
                Some((Message::Gossip(bytes), key))
                    if let Ok(message) = ChitchatMessage::deserialize(&mut &bytes[..]) =>
                {
                    self.last = Some((from, key.clone()));
                    return Ok((from, message));
                }
                None if self.buffer[..len].first() == Some(&WHOLE) => {
                    _ = self.unopened.try_send(from.ip())
                }
                _ => debug!("no membership message in a datagram from {from}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_any_size_opens_with_either_key_and_only_unchanged() {
        let [old, new, theirs] = [1, 2, 3].map(|byte| Key::derive(&[byte; 32]));
        let ours = Keys { sending: old, other: new.clone() };
        let open = |keys: &Keys, datagrams: &[Vec<u8>]| {
            let mut envelope = Envelope::default();
            datagrams.iter().find_map(|datagram| Some(envelope.open(datagram, keys)?.0))
        };
        for len in [0, 100, 65_507] {
            let message = vec![9; len];
            let mut datagrams = datagrams(&message, &new).unwrap();
            assert!(datagrams.iter().all(|datagram| datagram.len() <= 65_507));
            assert_eq!(open(&ours, &datagrams), Some(Message::Gossip(message)));
            assert_eq!(open(&theirs.clone().into(), &datagrams), None);
            datagrams[0][30] ^= 1;
            assert_eq!(open(&ours, &datagrams), None);
        }
        let alarm = [alarm(&["n2"], &new).unwrap()];
        assert_eq!(open(&ours, &alarm), Some(Message::Alarm(vec!["n2".into()])));
        assert_eq!(open(&theirs.into(), &alarm), None);
    }
}
