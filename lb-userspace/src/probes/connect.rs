//! Sends one probe.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use tokio::{
    io::Interest,
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use crate::resolve::{Probe, ProbeKind};

/// The outer error is our own, such as having no descriptor left, and says nothing of the backend.
pub async fn probe(mut backend: SocketAddr, probe: &Probe) -> io::Result<Result<(), String>> {
    backend.set_port(probe.port.unwrap_or(backend.port()));
    let result = match probe.kind {
        ProbeKind::TcpConnect => {
            let socket = if backend.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            let Ok(connected) = timeout(probe.timeout, socket.connect(backend)).await else {
                return Ok(Err(format!("no answer within {:?}", probe.timeout)));
            };
            connected.map(drop)
        }
        ProbeKind::UdpConnect => {
            let any: SocketAddr = if backend.is_ipv4() {
                (Ipv4Addr::UNSPECIFIED, 0).into()
            } else {
                (Ipv6Addr::UNSPECIFIED, 0).into()
            };
            let socket = UdpSocket::bind(any).await?;
            // Silence passes: few servers answer an empty datagram.
            timeout(probe.timeout, knock(&socket, backend)).await.unwrap_or(Ok(()))
        }
    };
    Ok(result.map_err(|error| error.kind().to_string()))
}

async fn knock(socket: &UdpSocket, backend: SocketAddr) -> io::Result<()> {
    socket.connect(backend).await?;
    socket.send(&[]).await?;
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    socket.take_error()?.map_or(Ok(()), Err)
}
