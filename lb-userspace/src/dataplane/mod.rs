//! All that is written to the kernel or sent on the wire.

pub mod announce;
pub mod bpf;
pub mod netlink;
