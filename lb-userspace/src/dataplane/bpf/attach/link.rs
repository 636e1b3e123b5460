//! Pinned links, which hold a program on a hook while no process does.

use std::{fs, path::Path};

use anyhow::Result;
use aya::programs::links::{FdLink, PinnedLink};

use crate::dataplane::bpf::sys;

pub fn open(pin: &Path) -> Option<FdLink> {
    PinnedLink::from_pin(pin).ok().map(FdLink::from)
}

/// Pins a link in place of whichever was there.
pub fn keep(link: FdLink, pin: &Path) -> Result<()> {
    remove(pin)?;
    // Someone may have removed the pins by the directory.
    pin.parent().map(fs::create_dir_all).transpose()?;
    Ok(link.pin(pin).map(drop)?)
}

/// Detaches and unpins a link, if there is one.
pub fn remove(pin: &Path) -> Result<()> {
    if pin.exists() {
        sys::detach(pin)?;
        fs::remove_file(pin)?;
    }
    Ok(())
}
