//! Requests to the API server, as its administrator. They cost far less than a run of kubectl.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, pki_types::CertificateDer,
};
use serde_json::Value;

use super::{ControlPlane, control_plane::API_PORT};
use crate::{PATIENCE, WAS_COSTLY, items, scaled};

/// Trusts only `authority`.
pub fn tls(authority: CertificateDer<'static>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(authority).unwrap();
    #[expect(deprecated, reason = "the other provider is not built")]
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    builder.with_root_certificates(roots).with_no_client_auth().into()
}

impl ControlPlane {
    /// The object or list at a path such as `/api/v1/namespaces/default/services/web`, if any.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        let (code, body) = self.request("GET", path, &Value::Null).unwrap();
        assert!(code == 200 || code == 404, "GET {path}: {body}");
        (code == 200).then_some(body)
    }

    /// The objects in the list at `path`.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        items(&self.demand("GET", path, &Value::Null)["items"]).cloned().collect()
    }

    /// Adds an object to the list at `path`, and returns it as it was stored.
    #[track_caller]
    pub fn create(&self, path: &str, object: Value) -> Value {
        self.demand("POST", path, &object)
    }

    /// A JSON merge patch. The path may end in `/status`, and in `?fieldManager=NAME`.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.demand("PATCH", path, &patch)
    }

    /// Does not wait for finalizers.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.demand("DELETE", path, &Value::Null);
    }

    /// The status code and the body of any request. A body that is not JSON comes as a string.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> io::Result<(u16, Value)> {
        WAS_COSTLY.set(true);
        let address = self.netns.addresses[0];
        let socket = self.netns.enter(|| TcpStream::connect((address, API_PORT)))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(scaled(PATIENCE)))?;
        let session = ClientConnection::new(Arc::clone(&self.tls), address.into()).unwrap();
        let mut stream = StreamOwned::new(session, socket);

        let body = if body.is_null() { String::new() } else { body.to_string() };
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        // HTTP/1.0 has no chunks: the answer ends with the connection.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nAuthorization: Bearer admin\r\nUser-Agent: lab\r\n\
             Content-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
        let code = head.split(' ').nth(1).unwrap().parse().unwrap();
        Ok((code, serde_json::from_str(body).unwrap_or_else(|_| body.into())))
    }

    #[track_caller]
    fn demand(&self, method: &str, path: &str, body: &Value) -> Value {
        let (code, answer) = self.request(method, path, body).unwrap();
        assert!(code < 300, "{method} {path}: {}", answer["message"]);
        answer
    }
}
