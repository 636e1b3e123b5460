//! The cluster key, and what is derived from it. Each derivation is one-way, so the cookie, which
//! crosses the network in the clear, tells nothing about the others.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use lb_common::tunnel::Cookie;

pub const MIN_LEN: usize = 32;
const MAX_LEN: u64 = 1 << 16;

#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub cookie: Cookie,
    pub membership: [u8; 32],
    pub inquiry: [u8; 32],
}

impl Key {
    pub fn read(path: &Path) -> Result<Self> {
        const ADVICE: &str = "give every node the same file, made with `head -c 32 /dev/urandom`";
        let mut secret = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_LEN).read_to_end(&mut secret)).with_context(|| {
            format!("several nodes need a cluster key (--key-file; {ADVICE}), but {} cannot be read", path.display())
        })?;
        ensure!(
            secret.len() >= MIN_LEN,
            "the key file {} has {} bytes and needs {MIN_LEN}; {ADVICE}",
            path.display(),
            secret.len()
        );
        Ok(Self::derive(&secret))
    }

    pub fn derive(secret: &[u8]) -> Self {
        let [a, b, c, d, e, f, g, h, ..] =
            blake3::derive_key("penstock.dev 2026 tunnel cookie", secret);
        Self {
            cookie: Cookie::new([a, b, c, d, e, f, g, h]),
            membership: blake3::derive_key("penstock.dev 2026 membership", secret),
            inquiry: blake3::derive_key("penstock.dev 2026 inquiry", secret),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change here cuts the nodes of one release off from those of another.
    #[test]
    fn golden() {
        let key = Key::derive(&[7; 32]);
        assert_eq!(key.cookie, Cookie::new([146, 182, 191, 48, 217, 45, 251, 145]));
        assert_eq!(key.membership[..4], [210, 201, 9, 22]);
        assert_eq!(key.inquiry[..4], [37, 142, 220, 174]);
    }
}
