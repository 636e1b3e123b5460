//! A pod's health endpoint, which answers health checks as it is told to.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use lab::Pod;
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
    runtime::{Builder, Runtime},
};
use tokio_rustls::TlsAcceptor;

/// For TCP and UDP.
pub const PORT: u16 = 9000;
pub const TLS_PORT: u16 = 9443;

/// Over TCP it takes a request to end with an empty line. Dropping it stops it.
pub struct Responder {
    script: Arc<Mutex<Script>>,
    _runtime: Runtime,
}

#[derive(Default)]
struct Script {
    answer: &'static str,
    requests: Vec<Vec<u8>>,
}

impl Responder {
    pub fn start(pod: &Pod, answer: &'static str) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
        let script = Arc::new(Mutex::new(Script { answer, ..Script::default() }));
        for address in pod.addresses {
            let bind = async {
                let at = |port| SocketAddr::new(address, port);
                tokio::try_join!(
                    TcpListener::bind(at(PORT)),
                    TcpListener::bind(at(TLS_PORT)),
                    UdpSocket::bind(at(PORT))
                )
            };
            let (plain, secure, udp) = pod.enter(|| runtime.block_on(bind)).unwrap();
            runtime.spawn(accept(plain, None, script.clone()));
            runtime.spawn(accept(secure, Some(self_signed()), script.clone()));
            runtime.spawn(answer_datagrams(udp, script.clone()));
        }
        Self { script, _runtime: runtime }
    }

    /// An answer that ends in `...` goes on with dots for as long as it is read.
    pub fn answer(&self, answer: &'static str) {
        self.script.lock().unwrap().answer = answer;
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.script.lock().unwrap().requests)
    }
}

impl Script {
    fn respond(&mut self, request: &[u8]) -> &'static str {
        self.requests.push(request.into());
        self.answer
    }
}

#[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
fn self_signed() -> TlsAcceptor {
    let made = rcgen::generate_simple_self_signed(["another.example".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config.with_no_client_auth().with_single_cert(vec![made.cert.into()], key)
            });
    Arc::new(config.unwrap()).into()
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, script: Arc<Mutex<Script>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let (tls, script) = (tls.clone(), script.clone());
        tokio::spawn(async move {
            match tls {
                Some(tls) => converse(tls.accept(stream).await?, &script).await,
                None => converse(stream, &script).await,
            }
        });
    }
}

async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    script: &Mutex<Script>,
) -> io::Result<()> {
    let mut request = Vec::new();
    while !request.ends_with(b"\r\n\r\n") && stream.read_buf(&mut request).await? > 0 {}
    let answer = script.lock().unwrap().respond(&request);
    stream.write_all(answer.as_bytes()).await?;
    if answer.ends_with("...") {
        tokio::io::copy(&mut tokio::io::repeat(b'.'), &mut stream).await?;
    }
    stream.shutdown().await
}

async fn answer_datagrams(socket: UdpSocket, script: Arc<Mutex<Script>>) {
    let mut buffer = [0; 2048];
    while let Ok((len, peer)) = socket.recv_from(&mut buffer).await {
        let answer = script.lock().unwrap().respond(&buffer[..len]);
        if !answer.is_empty() {
            socket.send_to(answer.as_bytes(), peer).await.unwrap();
        }
    }
}
