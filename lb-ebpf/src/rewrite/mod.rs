//! Changes to a frame's bytes. Which change a packet gets is decided in `forward`.

pub mod arp_ndp;
pub mod encap;
pub mod headers;
pub mod icmp;
pub mod nat;
pub mod proxy_protocol;
