//! Sends one health check, and says why it failed.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use lb_common::net::proxy::{V2_SIGNATURE, Version};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest},
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use super::{http, tls};
use crate::policy::{Exchange, HealthCheckKind, HealthCheckSpec};

/// How much a backend can make one health check read, TLS and HTTP's headers included.
const MAX_ANSWER: usize = 64 << 10;

/// Its text goes to the log and to every peer, so none quotes what the backend sent.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("no answer within {0:?}")]
    Silence(Duration),
    #[error("{}", .0.kind())]
    Socket(#[from] io::Error),
    #[error("the answer lacks the expected data")]
    Answer,
    #[error("the TLS handshake failed")]
    Tls,
    #[error("no HTTP response")]
    Http,
    #[error("HTTP status {0}")]
    Status(u16),
    #[error("the body does not match")]
    Body,
}

/// The outer error is our own, such as having no descriptor left, and says nothing of the backend.
pub async fn check(to: SocketAddr, spec: &HealthCheckSpec) -> io::Result<Result<(), Fault>> {
    let result = match &spec.kind {
        HealthCheckKind::Tcp(exchange) => {
            let stream = connect(to, Protocol::TCP, spec.proxy)?;
            timeout(spec.timeout, async { converse(stream.await?, exchange).await }).await
        }
        HealthCheckKind::Http(check) if check.tls => {
            let stream = connect(to, Protocol::TCP, spec.proxy)?;
            let tls = async { tls::connect(stream.await?, to.ip(), check.host.as_deref()).await };
            timeout(spec.timeout, async { http::get(tls.await?, to, check).await }).await
        }
        HealthCheckKind::Http(check) => {
            let stream = connect(to, Protocol::TCP, spec.proxy)?;
            timeout(spec.timeout, async { http::get(stream.await?, to, check).await }).await
        }
        HealthCheckKind::Sctp => {
            let stream = connect(to, Protocol::SCTP, Version::NONE)?;
            timeout(spec.timeout, async { stream.await.map(drop) }).await
        }
        HealthCheckKind::Udp(exchange) => {
            let any = match to {
                SocketAddr::V4(_) => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
                SocketAddr::V6(_) => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
            };
            let socket = UdpSocket::bind((any, 0)).await?;
            match timeout(spec.timeout, exchange_datagram(socket, to, exchange)).await {
                // Silence passes: few servers answer a datagram that they do not understand.
                Err(_) if exchange.response.is_empty() => Ok(Ok(())),
                result => result,
            }
        }
    };
    Ok(result.unwrap_or(Err(Fault::Silence(spec.timeout))))
}

/// Opens the socket at once, and connects when awaited. The stream has had its PROXY header, and ends
/// after [`MAX_ANSWER`]. SCTP's one-to-one sockets connect as TCP's do.
fn connect(
    to: SocketAddr,
    protocol: Protocol,
    proxy: Version,
) -> io::Result<impl Future<Output = Result<impl AsyncRead + AsyncWrite + Unpin, Fault>>> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), Some(protocol))?;
    Ok(async move {
        let mut stream = TcpSocket::from_std_stream(socket.into()).connect(to).await?;
        stream.write_all(&proxy_header(proxy, stream.local_addr()?, to)).await?;
        let (reader, writer) = stream.into_split();
        Ok(tokio::io::join(reader.take(MAX_ANSWER as u64), writer))
    })
}

/// For a connection that is the sender's own.
fn proxy_header(version: Version, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    /// The command LOCAL, no family, and nothing after it.
    const LOCAL: [u8; 4] = [0x20, 0, 0, 0];
    match version {
        // Version 1 has UNKNOWN for this, which some receivers refuse.
        Version::V1 => {
            let family = if to.is_ipv4() { "TCP4" } else { "TCP6" };
            format!("PROXY {family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port())
                .into()
        }
        Version::V2 => [&V2_SIGNATURE[..], &LOCAL].concat(),
        _ => Vec::new(),
    }
}

async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    Exchange { request, response }: &Exchange,
) -> Result<(), Fault> {
    stream.write_all(request).await?;
    let (mut answer, mut searched) = (Vec::new(), 0);
    while !contains(&answer[searched..], response) {
        searched = answer.len().saturating_sub(response.len());
        if stream.read_buf(&mut answer).await? == 0 {
            return Err(Fault::Answer);
        }
    }
    Ok(())
}

async fn exchange_datagram(
    socket: UdpSocket,
    to: SocketAddr,
    Exchange { request, response }: &Exchange,
) -> Result<(), Fault> {
    socket.connect(to).await?;
    socket.send(request).await?;
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    if let Some(error) = socket.take_error()? {
        return Err(error.into());
    }
    let mut answer = Vec::with_capacity(MAX_ANSWER);
    socket.recv_buf(&mut answer).await?;
    if contains(&answer, response) { Ok(()) } else { Err(Fault::Answer) }
}

fn contains(answer: &[u8], part: &[u8]) -> bool {
    part.is_empty() || answer.windows(part.len()).any(|window| window == part)
}
