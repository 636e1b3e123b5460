//! Opens TCP ports, and shares them fairly among their callers.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::errno::Errno;
use tokio::{
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tracing::debug;

/// `[::]` means every address, also on a kernel without IPv6.
pub async fn at(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let lacks_family =
        |error: &std::io::Error| error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32);
    let listener = match TcpListener::bind(address).await {
        Err(error) if address.ip().is_unspecified() && lacks_family(&error) => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        outcome => outcome,
    };
    listener.with_context(|| format!("cannot listen on {flag} {address}"))
}

/// Has `converse` serve each caller. No one address can take more than a quarter of the `places`.
pub async fn accept<F>(listener: TcpListener, places: usize, converse: impl Fn(TcpStream) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    // An entry for each call, of which that holds a clone while it lasts.
    let mut calls: Vec<Arc<IpAddr>> = Vec::new();
    loop {
        let Ok((stream, caller)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        calls.retain(|call| Arc::strong_count(call) > 1);
        let own = calls.iter().filter(|call| ***call == caller.ip()).count();
        if calls.len() < places && own < places / 4 {
            let (place, call) = (calls.push_mut(caller.ip().into()).clone(), converse(stream));
            tokio::spawn(async move {
                if let Err(error) = call.await {
                    debug!("a call from {place} has ended: {error}");
                }
            });
        }
    }
}
