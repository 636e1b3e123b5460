//! Penstock, a pass-through load balancer in eBPF.
//!
//! ```text
//! source ─▶ model ─▶ policy ─▶ plan, election ─▶ dataplane      agent, on every node
//! source ─▶ model ─▶ policy ─▶ ipam ─▶ reservations, status     controller, in a cluster
//! ```
//!
//! Only the two ends do I/O. `docs/architecture.md` says what each module holds, and follows a change
//! through them. Start at `agent/mod.rs` or `controller/mod.rs`.
//!
//! The product's interface is its command line; this library only holds it.

#![deny(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod agent;
mod api;
mod backoff;
mod cli;
mod cluster;
mod controller;
mod dataplane;
mod diag;
mod election;
mod escape;
mod flags;
#[cfg(test)]
mod fuzz;
mod health;
mod ipam;
#[cfg(test)]
mod layers;
mod listen;
mod logging;
mod model;
mod monitoring;
mod plan;
mod policy;
mod preflight;
mod private_file;
mod proxy;
mod shutdown;
mod source;

pub use cli::main;
