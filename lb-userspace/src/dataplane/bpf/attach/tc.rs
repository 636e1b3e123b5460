//! Our position among a device's tc programs. It should be the first, since any program can end the
//! chain; ours never does for a packet that goes on.

use std::{fmt, fs, path::Path};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{LinkOrder, SchedClassifier, TcAttachType, loaded_programs, tc::TcAttachOptions},
};

use super::{
    entries::{Entries, Hook},
    filter::{self, Chain},
    is_linux_at_least, link,
};
use crate::{dataplane::bpf::sys, model::Device};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    /// Egress first, so that no request is translated whose reply would not be.
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];
}

impl fmt::Display for Direction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Ingress { "ingress" } else { "egress" })
    }
}

impl From<Direction> for TcAttachType {
    fn from(direction: Direction) -> Self {
        if direction == Direction::Ingress { Self::Ingress } else { Self::Egress }
    }
}

pub enum Position {
    First,
    /// With a description of who is first.
    Behind(String),
    None,
}

/// Uses links where the kernel has them, and filters elsewhere.
pub struct Tc {
    entries: Entries,
    has_links: bool,
}

impl Tc {
    pub fn new(entries: Entries) -> Self {
        Self { entries, has_links: is_linux_at_least(6, 6) }
    }

    pub async fn position(&self, device: &Device, direction: Direction) -> Result<Position> {
        if !self.has_links {
            return Ok(Chain::read(&self.entries.netlink, device, direction).await?.position());
        }
        let all = sys::tc_programs(device.index, direction == Direction::Ingress)?;
        let ours = linked_program(&self.entries.path(device.index, Hook::Tc(direction)));
        Ok(match (ours.filter(|ours| all.contains(ours)), all.first()) {
            (Some(ours), Some(&first)) if ours != first => Position::Behind(describe(first)),
            (Some(_), _) => Position::First,
            (None, _) => Position::None,
        })
    }

    /// Takes the place of an earlier program of ours without a gap, or else the first.
    pub async fn attach(
        &self,
        ebpf: &mut Ebpf,
        name: &str,
        device: &Device,
        direction: Direction,
    ) -> Result<()> {
        let program = program(ebpf, name)?;
        let entry = self.entries.path(device.index, Hook::Tc(direction));
        if self.has_links {
            // This fails if the link is detached, or is that of a device that had this index.
            let replace = |link| program.attach_to_link(link).ok();
            return match link::open(&entry).and_then(|link| link.try_into().ok()).and_then(replace)
            {
                // The pin holds it now.
                Some(id) => Ok(program.take_link(id).map(drop)?),
                None => link_first(program, device, direction, &entry),
            };
        }
        let chain = Chain::read(&self.entries.netlink, device, direction).await?;
        if matches!(chain.position(), Position::None)
            && filter::add_qdisc(&self.entries.netlink, device).await?
        {
            fs::create_dir_all(self.entries.path(device.index, Hook::Qdisc))?;
        }
        fs::create_dir_all(entry)?;
        chain.attach(program)
    }

    /// Takes the first place before it gives up the old one: a reply that passed untranslated could
    /// draw a reset, while one that passes twice is no longer ours the second time.
    pub async fn move_to_front(
        &self,
        ebpf: &mut Ebpf,
        name: &str,
        device: &Device,
        direction: Direction,
    ) -> Result<()> {
        let program = program(ebpf, name)?;
        if self.has_links {
            let pin = self.entries.path(device.index, Hook::Tc(direction));
            link_first(program, device, direction, &pin)
        } else {
            Chain::read(&self.entries.netlink, device, direction).await?.move_to_front(program)
        }
    }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    Ok(ebpf.program_mut(name).context("no tc program")?.try_into()?)
}

fn link_first(
    program: &mut SchedClassifier,
    device: &Device,
    direction: Direction,
    pin: &Path,
) -> Result<()> {
    // A hook takes no program twice, but it does take a copy.
    let present = sys::tc_programs(device.index, direction == Direction::Ingress)?;
    if program.info().ok().is_none_or(|info| present.contains(&info.id())) {
        let _ = program.unload();
        program.load()?;
    }
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let id = program.attach_with_options(&device.name, direction.into(), first)?;
    link::keep(program.take_link(id)?.try_into()?, pin)
}

fn linked_program(pin: &Path) -> Option<u32> {
    Some(link::open(pin)?.info().ok()?.program_id())
}

/// Without `CAP_SYS_ADMIN`, the kernel does not tell another's program's name.
pub fn describe(id: u32) -> String {
    let program = loaded_programs().map_while(Result::ok).find(|program| program.id() == id);
    match program.as_ref().and_then(|program| program.name_as_str()) {
        Some(name) => format!("the program {name} (id {id})"),
        None => format!("the program with id {id}"),
    }
}
