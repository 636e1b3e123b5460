//! A frontend: what a client connects to.

use std::net::{IpAddr, SocketAddr};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use super::Protocol;

/// One port of a Service in one address family.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("{}/{protocol}", self.socket())]
pub struct Frontend {
    pub address: IpAddr,
    pub port: u16,
    pub protocol: Protocol,
}

impl Frontend {
    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}
