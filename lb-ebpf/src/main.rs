//! Penstock's XDP and tc programs.
//!
//! A hook parses a packet, [`decide`]s what becomes of it without changing it, and has [`act`]
//! carry that out. Both are written once, for either family and either kind of [`kernel::Frame`].
//!
//! Every function is `#[inline(always)]`. Those that should be called instead are named in a
//! `subprogram!`.
//!
//! The crate also builds for the host, so that it can be linted; it does nothing there.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![deny(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod act;
mod backends;
mod choices;
mod decide;
mod explain;
mod express;
mod flows;
mod hooks;
mod kernel;
mod packet;
mod runtime;

#[cfg(not(target_arch = "bpf"))]
fn main() {}
