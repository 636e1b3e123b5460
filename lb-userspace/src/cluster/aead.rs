//! Encrypts and authenticates a message.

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

    pub fn close(&self, message: &[u8]) -> Result<Vec<u8>> {
        let nonce = XNonce::try_generate()?;
        Ok([&nonce[..], &self.0.encrypt(&nonce, message)?].concat())
    }

    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, ciphertext) = sealed.split_first_chunk::<NONCE_LEN>()?;
        self.0.decrypt(&(*nonce).into(), ciphertext).ok()
    }
}
