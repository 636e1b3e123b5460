//! Finds out what is wrong: `doctor`, `explain`, and probes over the wire.

pub mod arping;
pub mod doctor;
pub mod explain;
pub mod packet_socket;
pub mod probe;
