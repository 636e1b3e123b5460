//! Real Kubernetes on the lab's network. `cargo xtask` installs its programs.

mod api;
mod control_plane;
mod daemon;
mod relay;

use std::path::PathBuf;

pub use self::{
    control_plane::{ControlPlane, USERS},
    daemon::Daemon,
};
use crate::binary;

/// A running `penstock controller`.
pub type Controller = Daemon;

/// One of Kubernetes' programs, `etcd` or `helm`.
pub fn program(name: &str) -> PathBuf {
    let path = binary().ancestors().nth(2).unwrap().join("kubernetes/bin").join(name);
    assert!(path.is_file(), "{} is not installed; use `cargo xtask`", path.display());
    path
}
