//! The AEAD for all that agents send each other: XChaCha20-Poly1305, with a random nonce in front.

use anyhow::Result;
use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305, XNonce,
    aead::{Aead, Generate},
};

const NONCE_LEN: usize = 24;

pub struct Cipher(XChaCha20Poly1305);

impl Cipher {
    pub fn new(key: [u8; 32]) -> Self {
        Self(XChaCha20Poly1305::new(&key.into()))
    }

    pub fn encrypt(&self, message: &[u8]) -> Result<Vec<u8>> {
        let nonce = XNonce::try_generate()?;
        Ok([&nonce[..], &self.0.encrypt(&nonce, message)?].concat())
    }

    pub fn decrypt(&self, message: &[u8]) -> Option<Vec<u8>> {
        let (nonce, ciphertext) = message.split_first_chunk::<NONCE_LEN>()?;
        self.0.decrypt(&(*nonce).into(), ciphertext).ok()
    }
}
