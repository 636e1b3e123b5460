//! The cluster key, and what is derived from it. Each derivation is one-way, so the cookie, which
//! crosses the network in the clear, tells nothing about the others.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use lb_common::wire::{claim::SigningKey, tunnel::Cookie};
use serde::{Deserialize, Serialize};

pub const MIN_LEN: usize = 32;
const MAX_LEN: u64 = 1 << 16;

/// `keys.json` stores these, so their spelling is fixed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    cookie: [u8; 8],
    #[serde(rename = "signet")]
    signing_key: [u64; 2],
    pub membership: [u8; 32],
    #[serde(rename = "inquiry")]
    pub rpc: [u8; 32],
}

impl Key {
    pub fn read(path: &Path) -> Result<Self> {
        const ADVICE: &str = "give every node the same file, made with `head -c 32 /dev/urandom`";
        let shown = path.display();
        let mut secret = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_LEN).read_to_end(&mut secret)).with_context(|| {
            format!("several nodes need a cluster key (--key-file; {ADVICE}), but {shown} cannot be read")
        })?;
        let len = secret.len();
        ensure!(
            len >= MIN_LEN,
            "the key file {shown} has {len} bytes and needs {MIN_LEN}; {ADVICE}"
        );
        Ok(Self::derive(&secret))
    }

    pub fn derive(secret: &[u8]) -> Self {
        let [a, b, c, d, e, f, g, h, ..] =
            blake3::derive_key("penstock.dev 2026 tunnel cookie", secret);
        let words: [u64; 4] =
            bytemuck::cast(blake3::derive_key("penstock.dev 2026 claims", secret));
        Self {
            cookie: [a, b, c, d, e, f, g, h],
            signing_key: [words[0], words[1]].map(u64::from_le),
            membership: blake3::derive_key("penstock.dev 2026 membership", secret),
            rpc: blake3::derive_key("penstock.dev 2026 inquiry", secret),
        }
    }

    pub fn cookie(&self) -> Cookie {
        Cookie::new(self.cookie)
    }

    pub fn signing_key(&self) -> SigningKey {
        SigningKey(self.signing_key)
    }

    pub fn for_http(&self) -> [u8; 32] {
        blake3::derive_key("penstock.dev 2026 http", &self.membership)
    }

    /// Tells keys apart, and nothing more.
    pub fn fingerprint(&self) -> String {
        let digest = blake3::derive_key("penstock.dev 2026 fingerprint", &self.membership);
        blake3::Hash::from(digest).to_hex()[..8].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change here cuts the nodes of one release off from those of another.
    #[test]
    fn golden() {
        let key = Key::derive(&[7; 32]);
        assert_eq!(
            (key.signing_key(), key.fingerprint()),
            (SigningKey([17695484323402473370, 2605600786055660158]), "b3538463".into())
        );
        assert_eq!(key.cookie(), Cookie::new([146, 182, 191, 48, 217, 45, 251, 145]));
        assert_eq!(key.membership[..4], [210, 201, 9, 22]);
        assert_eq!(key.rpc[..4], [37, 142, 220, 174]);
        assert_eq!(key.for_http()[..4], [150, 170, 25, 10]);
    }
}
