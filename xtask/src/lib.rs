//! What the lab shares with `cargo xtask`: the packages, so that its tests run what is shipped, and
//! the exit codes by which a test asks to be run in another way.

pub mod exit;
pub mod image;
pub mod package;
