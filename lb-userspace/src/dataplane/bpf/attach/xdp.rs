//! Native XDP on a device, and the reasons why it cannot be had.

use std::{io, path::Path};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf,
    programs::{Xdp, XdpMode},
};
use nix::errno::Errno;

use super::{is_linux_at_least, link};
use crate::{
    dataplane::bpf::sys,
    model::{Device, Host},
};

/// Why native XDP might attach to a device and still lose packets, or take other people's.
pub fn objection(host: &Host, device: &Device) -> Option<String> {
    match device.kind.as_deref() {
        None => vlan_on_top(host, device).or_else(|| old_virtio(device)),
        Some("veth") => Some(
            "on a veth, native XDP works only if the other end has `tx off` and `gro on`, which \
             cannot be seen from here; if it has, use --attach native"
                .into(),
        ),
        Some(kind) => Some(format!("a {kind} device has no native XDP of its own")),
    }
}

fn vlan_on_top(host: &Host, device: &Device) -> Option<String> {
    let mut on_top = host.devices.values().filter(|other| other.parent == Some(device.index));
    let vlan = on_top.find(|other| other.kind.as_deref() == Some("vlan"))?;
    Some(format!(
        "the VLAN device {} is on top of it, and with VLAN offload XDP would take tagged frames for \
         untagged ones",
        vlan.name
    ))
}

/// Other drivers refuse an MTU that their XDP cannot carry. This one takes it, and then refuses to
/// let go of the program, so it is too late to fall back by then.
fn old_virtio(device: &Device) -> Option<String> {
    (device.is_virtio && !is_linux_at_least(6, 3)).then(|| {
        "before Linux 6.3, virtio with XDP drops everyone's jumbo frames once the MTU is raised; if \
         it never will be, use --attach native"
            .into()
    })
}

pub fn is_attached(device: &Device, pin: &Path) -> bool {
    sys::linked_device(pin).is_ok_and(|linked| linked == device.index)
}

/// Takes the place of an earlier program of ours without a gap, and leaves that there on failure.
pub fn attach(ebpf: &mut Ebpf, device: &Device, pin: &Path) -> Result<()> {
    let program: &mut Xdp =
        ebpf.program_mut("penstock_xdp").context("no XDP program")?.try_into()?;
    let refusal = |error| explain(anyhow::Error::new(error), device);
    if let Some(earlier) = link::open(pin).filter(|_| is_attached(device, pin)) {
        let id = program.attach_to_link(earlier.try_into()?).map_err(refusal)?;
        // The pin holds it now.
        return Ok(program.take_link(id).map(drop)?);
    }
    let id = program.attach_to_if_index(device.index.0, XdpMode::Driver).map_err(refusal)?;
    link::keep(program.take_link(id)?.try_into()?, pin)
}

fn explain(error: anyhow::Error, device: &Device) -> anyhow::Error {
    let errno = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    match errno.map(Errno::from_raw) {
        Some(Errno::EBUSY | Errno::EEXIST) => anyhow!("another XDP program is attached"),
        Some(Errno::EOPNOTSUPP) => {
            anyhow!("the driver has no native XDP, or none with these settings")
        }
        Some(Errno::ERANGE) => anyhow!("the driver has no native XDP at MTU {}", device.mtu),
        _ => error.context(format!("the driver refused native XDP at MTU {}", device.mtu)),
    }
}
