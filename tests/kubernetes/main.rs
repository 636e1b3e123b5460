//! Penstock in real Kubernetes. These need root.

mod cluster;
mod controller;
mod watching;
