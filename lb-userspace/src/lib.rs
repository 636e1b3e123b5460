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
mod allocate;
mod announce;
mod cli;
mod controller;
mod datapath;
mod doctor;
mod elect;
mod errands;
mod escape;
mod files;
mod flags;
#[cfg(test)]
mod fuzz;
mod host;
mod http;
mod kubernetes;
mod listen;
mod logging;
mod monitoring;
mod objects;
mod peers;
mod plan;
mod private;
mod probes;
mod resolve;
mod stop;

pub use cli::main;
