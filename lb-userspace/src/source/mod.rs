//! Where objects come from. Each source yields a [`Snapshot`](crate::model::Snapshot).

pub mod files;
pub mod kubernetes;
