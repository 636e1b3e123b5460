//! Opens the ports that flags name.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use nix::errno::Errno;
use tokio::net::TcpListener;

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
