//! Penstock, a pass-through load balancer in eBPF.
//!
//! Data flows one way, and only the edges do I/O:
//!
//! ```text
//! files ──────┐                               ┌─▶ datapath, host routes
//!             ├─▶ objects ─▶ resolve ─▶ plan ─┼─▶ elect ─▶ announce
//! kubernetes ─┘                 │        ▲    └─▶ probes ─┐
//!     ▲                         ▼        └─ host, peers ◀─┘
//!     └────── controller ◀── allocate
//! ```
//!
//! Beside that way, `errands` are what an agent finds out when asked, and `doctor` is what asks.
//! `http` is one more edge, for the Services whose requests must be read.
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
