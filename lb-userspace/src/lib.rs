//! Penstock, a pass-through load balancer in eBPF.
//!
//! Data flows one way, and only the edges do I/O:
//!
//! ```text
//! files ─▶ objects ─▶ resolve ─▶ plan ─┬─▶ datapath, host routes
//!                                 ▲    ├─▶ announce
//!                                 │    └─▶ probes ─┐
//!                           host, peers ◀──────────┘
//! ```
//!
//! The product's interface is its command line; this library only holds it.

#![deny(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod agent;
mod announce;
mod cli;
mod datapath;
mod files;
mod host;
mod objects;
mod peers;
mod plan;
mod probes;
mod resolve;

pub use cli::main;
