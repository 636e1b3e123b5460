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
use crate::model::NodeName;

/// The gossip library fills a datagram to the brim, so an encrypted message may need two.
const MAX_PART: usize = 60_000;
const WHOLE: u8 = 1;
const FIRST_HALF: u8 = 2;
const SECOND_HALF: u8 = 3;
/// Names nodes that do not answer, as JSON.
const SUSPICION: u8 = 4;
/// So many of the longest names fit in a datagram.
const SUSPICION_BATCH: usize = 128;
const MAX_SUSPECTS: usize = 4096;

pub struct EncryptedUdp {
    socket: Arc<UdpSocket>,
    keys: watch::Sender<Keys>,
    suspects: (mpsc::Sender<NodeName>, mpsc::Receiver<NodeName>),
    undecryptable: (mpsc::Sender<IpAddr>, mpsc::Receiver<IpAddr>),
}

impl EncryptedUdp {
    pub fn bind(address: SocketAddr, keys: Keys) -> Result<Self> {
        let socket = bind(address)
            .and_then(UdpSocket::from_std)
            .with_context(|| format!("cannot use the membership port, {address}"))?;
        let (suspects, undecryptable) = (mpsc::channel(MAX_SUSPECTS), mpsc::channel(MAX_SUSPECTS));
        Ok(Self { socket: socket.into(), keys: watch::Sender::new(keys), suspects, undecryptable })
    }

    pub fn set_keys(&self, keys: Keys) {
        self.keys.send_replace(keys);
    }

    pub fn broadcast_suspicion(&self, suspects: &[&str], peers: impl Iterator<Item = SocketAddr>) {
        let key = self.keys.borrow().sending.clone();
        let datagrams =
            Vec::from_iter(suspects.chunks(SUSPICION_BATCH).flat_map(|it| suspicion(it, &key)));
        for peer in peers {
            datagrams.iter().for_each(|datagram| drop(self.socket.try_send_to(datagram, peer)));
        }
    }

    /// The nodes that other nodes suspect.
    pub fn suspects(&mut self) -> impl Iterator<Item = NodeName> {
        std::iter::from_fn(|| self.suspects.1.try_recv().ok()).take(MAX_SUSPECTS)
    }

    /// Where gossip has come from that none of the keys decrypts.
    pub fn undecryptable(&mut self) -> impl Iterator<Item = IpAddr> {
        std::iter::from_fn(|| self.undecryptable.1.try_recv().ok()).take(MAX_SUSPECTS)
    }
}

#[async_trait]
impl Transport for EncryptedUdp {
    async fn open(&self, _: SocketAddr) -> Result<Box<dyn Socket>> {
        Ok(Box::new(EncryptedSocket {
            socket: self.socket.clone(),
            keys: self.keys.subscribe(),
            suspects: self.suspects.0.clone(),
            undecryptable: self.undecryptable.0.clone(),
            decoder: Decoder::default(),
            last: None,
            buffer: vec![0; 1 << 16],
        }))
    }
}

pub(super) fn suspicion(suspects: &[&str], key: &Key) -> Result<Vec<u8>> {
    let ciphertext = Cipher::new(key.membership).encrypt(&serde_json::to_vec(suspects)?)?;
    Ok([&[SUSPICION], &ciphertext[..]].concat())
}

pub(super) fn datagrams(message: &[u8], key: &Key) -> Result<Vec<Vec<u8>>> {
    let ciphertext = Cipher::new(key.membership).encrypt(message)?;
    Ok(match ciphertext.split_at_checked(MAX_PART) {
        Some((first, second)) => {
            vec![[&[FIRST_HALF], first].concat(), [&[SECOND_HALF], second].concat()]
        }
        None => vec![[&[WHOLE], &ciphertext[..]].concat()],
    })
}

#[derive(Debug, PartialEq)]
pub(super) enum Message {
    Gossip(Vec<u8>),
    Suspicion(Vec<NodeName>),
}

#[derive(Default)]
pub(super) struct Decoder {
    /// One slot will do: the halves are sent back to back, and gossip repeats what is lost.
    first_half: Vec<u8>,
}

impl Decoder {
    /// With the one of the `keys` that decrypts it.
    pub fn decode<'a>(&mut self, datagram: &[u8], keys: &'a Keys) -> Option<(Message, &'a Key)> {
        let (&kind, rest) = datagram.split_first()?;
        let ciphertext = match kind {
            WHOLE | SUSPICION => rest.to_vec(),
            SECOND_HALF => [&std::mem::take(&mut self.first_half), rest].concat(),
            FIRST_HALF => {
                self.first_half = rest.to_vec();
                return None;
            }
            _ => return None,
        };
        let decrypt = |key: &'a Key| Some((Cipher::new(key.membership).decrypt(&ciphertext)?, key));
        let (bytes, key) = keys.both().into_iter().find_map(decrypt)?;
        Some(match kind {
            SUSPICION => (Message::Suspicion(serde_json::from_slice(&bytes).ok()?), key),
            _ => (Message::Gossip(bytes), key),
        })
    }
}

struct EncryptedSocket {
    socket: Arc<UdpSocket>,
    keys: watch::Receiver<Keys>,
    suspects: mpsc::Sender<NodeName>,
    undecryptable: mpsc::Sender<IpAddr>,
    decoder: Decoder,
    /// The last sender and its key, for the reply. A node that has missed a rotation may have no other.
    last: Option<(SocketAddr, Key)>,
    buffer: Vec<u8>,
}

#[async_trait]
impl Socket for EncryptedSocket {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> Result<()> {
        let theirs = self.last.take().filter(|(sender, _)| *sender == to);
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
            match self.decoder.decode(&self.buffer[..len], &keys) {
                Some((Message::Suspicion(names), _)) => {
                    names.into_iter().for_each(|name| drop(self.suspects.try_send(name)))
                }
                Some((Message::Gossip(bytes), key))
                    if let Ok(message) = ChitchatMessage::deserialize(&mut &bytes[..]) =>
                {
                    self.last = Some((from, key.clone()));
                    return Ok((from, message));
                }
                None if self.buffer[..len].first() == Some(&WHOLE) => {
                    _ = self.undecryptable.try_send(from.ip())
                }
                _ => debug!("no membership message in a datagram from {from}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, engine::general_purpose::STANDARD};

    use super::*;

    #[test]
    fn a_message_of_any_size_decodes_with_either_key_and_only_unchanged() {
        let [old, new, theirs] = [1, 2, 3].map(|byte| Key::derive(&[byte; 32]));
        let ours = Keys { sending: old, other: new.clone() };
        let decode = |keys: &Keys, datagrams: &[Vec<u8>]| {
            let mut decoder = Decoder::default();
            datagrams.iter().find_map(|datagram| Some(decoder.decode(datagram, keys)?.0))
        };
        for len in [0, 100, 65_507] {
            let message = vec![9; len];
            let mut datagrams = datagrams(&message, &new).unwrap();
            assert!(datagrams.iter().all(|datagram| datagram.len() <= 65_507));
            assert_eq!(decode(&ours, &datagrams), Some(Message::Gossip(message)));
            assert_eq!(decode(&theirs.clone().into(), &datagrams), None);
            datagrams[0][30] ^= 1;
            assert_eq!(decode(&ours, &datagrams), None);
        }
        let suspicion = [suspicion(&["n2"], &new).unwrap()];
        assert_eq!(decode(&ours, &suspicion), Some(Message::Suspicion(vec!["n2".into()])));
        assert_eq!(decode(&theirs.into(), &suspicion), None);
    }

    /// The datagrams of 0.1.0. A release of the gossip library must read and write this SYN alike.
    #[test]
    fn golden() {
        let (keys, mut decoder) = (Keys::from(Key::derive(&[7; 32])), Decoder::default());
        let mut decode =
            |kind: u8, rest: &[u8]| Some(decoder.decode(&[&[kind], rest].concat(), &keys)?.0);
        let [gossip, suspicion] = [
            "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXo6ebDfob3KaRBJ+Xc0RWPsYIAkzo/AKUck+/O8Kkjf4=",
            "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXqzX1P9hGnrDPQIXU2isWpChCE+Uc8g==",
        ]
        .map(|text| STANDARD.decode(text).unwrap());
        let syn = b"\x53\xb0\0\0\0\0\x08\0penstock";
        assert_eq!(decode(1, &gossip), Some(Message::Gossip(syn.into())));
        assert_eq!(decode(2, &gossip[..30]), None);
        assert_eq!(decode(3, &gossip[30..]), Some(Message::Gossip(syn.into())));
        assert_eq!(decode(4, &suspicion), Some(Message::Suspicion(vec!["n2".into()])));
        assert_eq!(ChitchatMessage::deserialize(&mut &syn[..]).unwrap().serialize_to_vec(), syn);
    }
}
