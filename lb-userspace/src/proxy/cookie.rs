//! Reads cookies, and makes Penstock's own.
//!
//! Its value is a keyed hash of the Service and the backend. So it shows nothing, cannot be made
//! without the key, and every listener of every release knows it with no table to share.

use std::{fs, io::Write, path::Path};

use anyhow::Result;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use hyper::{
    HeaderMap,
    header::{COOKIE, HeaderValue, SET_COOKIE},
};

use crate::{model::Name, private_file};

/// The secret in use, and another that is accepted too. They differ only during a key rotation.
#[derive(Clone, PartialEq, Eq)]
pub struct Secrets(pub [[u8; 32]; 2]);

impl Secrets {
    /// For a node with no cluster key. The file holds the secret's bytes and nothing else.
    pub fn load_or_create(path: &Path) -> Result<Self> {
        if let Some(stored) = fs::read(path).ok().and_then(|bytes| bytes.try_into().ok()) {
            return Ok(Self([stored; 2]));
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)?;
        private_file::write(path, |out| out.write_all(&secret))?;
        Ok(Self([secret; 2]))
    }

    pub(super) fn derive(&self, purpose: &str) -> [[u8; 32]; 2] {
        self.0.map(|secret| blake3::derive_key(purpose, &secret))
    }

    /// The values that lead to a backend, under each secret.
    pub(super) fn tokens(&self, service: &Name) -> impl Fn(&str) -> [String; 2] {
        let keys = self.derive("penstock.dev 2026 cookie");
        move |identity| {
            let text = format!("{service} {identity}");
            keys.map(|key| {
                URL_SAFE_NO_PAD.encode(&blake3::keyed_hash(&key, text.as_bytes()).as_bytes()[..18])
            })
        }
    }
}

/// A client sends a host's cookies to all its ports, and Services may share an address.
pub fn default_name(service: &Name) -> String {
    format!("penstock-{}", &blake3::hash(service.to_string().as_bytes()).to_hex()[..8])
}

/// The values that a request has under a name.
pub fn sent<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers.get_all(COOKIE).into_iter().flat_map(pairs).filter_map(move |pair| named(pair, name))
}

/// Those that a response gives it.
pub fn set<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    headers.get_all(SET_COOKIE).into_iter().filter_map(move |line| named(pairs(line).next()?, name))
}

fn pairs(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    line.as_bytes().split(|&byte| byte == b';')
}

/// Some clients drop a value's quotes.
fn named<'a>(pair: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let rest = pair.trim_ascii().strip_prefix(name.as_bytes())?;
    match rest.trim_ascii_start().strip_prefix(b"=")?.trim_ascii_start() {
        [b'"', value @ .., b'"'] | value => Some(value).filter(|value| !value.is_empty()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cookie_is_found_by_its_whole_name() {
        let lines = [(COOKIE, "XSID=1; SID2=2;SID = \"3\""), (COOKIE, "SID=; SID=4=")];
        let lines =
            lines.into_iter().chain([(SET_COOKIE, "a=b; SID=5"), (SET_COOKIE, "SID=6; a=b")]);
        let headers = HeaderMap::from_iter(lines.map(|(name, it)| (name, it.parse().unwrap())));
        assert_eq!(Vec::from_iter(sent(&headers, "SID")), [&b"3"[..], b"4="]);
        assert_eq!(Vec::from_iter(set(&headers, "SID")), [b"6"]);
    }

    /// A change here moves every client to another backend.
    #[test]
    fn golden() {
        let (web, secrets) = (Name::new("default", "web"), Secrets([[7; 32], [8; 32]]));
        let [first, second] = secrets.tokens(&web)("web-0");
        assert_eq!(
            [default_name(&web), first, second],
            ["penstock-ed20c44a", "-rUAa1WGTW6N-FrHk1Mez4OD", "f4VLuN_QkUqFC7Px0-_cMCvw"]
        );
    }

    /// `cookie.key` is the bare secret, as 0.1.0 wrote it.
    #[test]
    fn golden_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("cookie.key");
        let created = Secrets::load_or_create(&path).unwrap();
        assert_eq!(fs::read(&path).unwrap(), created.0[0]);
        fs::write(&path, [7; 32]).unwrap();
        assert_eq!(Secrets::load_or_create(&path).unwrap().0, [[7; 32]; 2]);
    }
}
