//! Binds TCP ports, and has the one accept loop, with a limit on connections for open ports.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use axum::serve::Listener;
use nix::errno::Errno;
use tokio::net::{TcpListener, TcpStream};
use tracing::debug;

/// `[::]` means every address, also on a kernel without IPv6.
pub async fn at(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let lacks_family =
        |error: &std::io::Error| error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32);
    let listener = match TcpListener::bind(address).await {
        Err(error) if address.ip().is_unspecified() && lacks_family(&error) => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        result => result,
    };
    listener.with_context(|| format!("cannot listen on {flag} {address}"))
}

/// Spawns `serve` for each connection. axum's [`Listener`] retries a failed accept, after a pause if
/// descriptors or memory have run out.
pub async fn accept_loop<L: Listener, F>(
    mut listener: L,
    mut serve: impl FnMut(L::Io, L::Addr) -> F,
) where
    F: Future<Output: Send> + Send + 'static,
{
    loop {
        let (stream, peer) = listener.accept().await;
        tokio::spawn(serve(stream, peer));
    }
}

/// Closes the connections beyond the `limit`, of which no one address gets more than a quarter.
pub async fn accept<F>(listener: TcpListener, limit: usize, serve: impl Fn(TcpStream) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    // Each connection holds a clone of its entry while it lasts.
    let mut open: Vec<Arc<IpAddr>> = Vec::new();
    let on_connection = move |stream, peer: SocketAddr| {
        open.retain(|entry| Arc::strong_count(entry) > 1);
        let own = open.iter().filter(|entry| ***entry == peer.ip()).count();
        let accepted = (open.len() < limit && own < limit / 4)
            .then(|| (open.push_mut(peer.ip().into()).clone(), serve(stream)));
        async move {
            if let Some((address, connection)) = accepted
                && let Err(error) = connection.await
            {
                debug!("a connection from {address} has ended: {error}");
            }
        }
    };
    accept_loop(listener, on_connection).await
}
