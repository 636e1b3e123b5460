//! Attaches the programs to devices, so that they stay when the agent goes and are replaced without
//! a gap when the next one comes.
//!
//! Each attachment has an entry in the folder of links: a pinned link or, where tc has no links
//! (before Linux 6.6), an empty folder that stands for a filter.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    programs::{
        Link, LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode,
        links::{FdLink, PinnedLink},
        tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
    },
    util::KernelVersion,
};
use futures_util::TryStreamExt;
use lb_common::net::IfIndex;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{Pins, sys};
use crate::{
    host::{Device, Host},
    plan::Links,
};

/// The first place among a device's filters, under a handle that nobody else will choose.
const PRIORITY: u16 = 1;
const HANDLE: TcHandle = TcHandle::new(0x70, 0x656e);

const XDP: &str = "xdp";
const INGRESS: &str = "ingress";
const EGRESS: &str = "egress";
/// Stands for a `clsact` qdisc that we added.
const QDISC: &str = "clsact";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Attach {
    /// Native XDP where it is available and safe, tc elsewhere
    Auto,
    /// Native XDP, or fail
    Native,
    /// tc only
    Tc,
}

/// How an uplink's incoming packets reach us.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "mode", rename_all = "lowercase")]
pub enum Mode {
    /// tc is attached as well, for the few packets that XDP cannot finish.
    Native,
    Tc {
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Role {
    Uplink(Mode),
    Pod,
}

pub struct Hooks {
    dir: PathBuf,
    attach: Attach,
    has_tcx: bool,
    attached: BTreeMap<IfIndex, Role>,
    /// Devices that should be attached to and are not. Each call tries them again.
    pub failures: BTreeMap<IfIndex, String>,
    /// Whether the folder may hold attachments that are no longer wanted.
    untidy: bool,
}

impl Hooks {
    pub fn new(dir: PathBuf, attach: Attach) -> Self {
        let has_tcx =
            KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0));
        Self {
            dir,
            attach,
            has_tcx,
            attached: BTreeMap::new(),
            failures: BTreeMap::new(),
            untidy: true,
        }
    }

    pub fn mode(&self, device: IfIndex) -> Option<&Mode> {
        match self.attached.get(&device)? {
            Role::Uplink(mode) => Some(mode),
            Role::Pod => None,
        }
    }

    pub fn pods(&self) -> usize {
        self.attached.values().filter(|role| **role == Role::Pod).count()
    }

    pub(super) fn reconcile(&mut self, ebpf: &mut Ebpf, host: &Host, links: &Links) {
        let before = self.attached.len() + self.failures.len();
        self.attached.retain(|index, role| {
            if *role == Role::Pod { &links.pods } else { &links.uplinks }.contains(index)
        });
        self.failures
            .retain(|index, _| links.pods.contains(index) || links.uplinks.contains(index));
        self.untidy |= self.attached.len() + self.failures.len() < before;

        for device in
            links.pods.iter().chain(&links.uplinks).filter_map(|index| host.devices.get(index))
        {
            if self.attached.contains_key(&device.index) {
                continue;
            }
            let role = if links.pods.contains(&device.index) {
                self.attach_tc(ebpf, device, "penstock_pod_in", "penstock_pod_out")
                    .map(|()| Role::Pod)
            } else {
                self.attach_uplink(ebpf, device).map(Role::Uplink)
            };
            self.failures.remove(&device.index);
            match role {
                Ok(role) => drop(self.attached.insert(device.index, role)),
                Err(error) => {
                    drop(self.failures.insert(
                        device.index,
                        format!("cannot attach to {}: {error:#}", device.name),
                    ))
                }
            }
        }

        if std::mem::take(&mut self.untidy) {
            for (index, hook, path) in entries(&self.dir) {
                let wanted = match hook.as_str() {
                    QDISC => host.devices.contains_key(&index),
                    XDP => links.uplinks.contains(&index),
                    _ => links.uplinks.contains(&index) || links.pods.contains(&index),
                };
                if !wanted && let Err(error) = remove(host.devices.get(&index), &hook, &path) {
                    warn!("cannot remove {}: {error:#}", path.display());
                }
            }
        }
    }

    fn pin(&self, device: &Device, hook: &str) -> PathBuf {
        self.dir.join(format!("{}-{hook}", device.index.0))
    }

    fn attach_uplink(&self, ebpf: &mut Ebpf, device: &Device) -> Result<Mode> {
        let objection = match self.attach {
            Attach::Tc => Some("asked for with --attach tc".into()),
            Attach::Native => self
                .attach_xdp(ebpf, device)
                .context("use --attach auto to fall back to tc")
                .map(|()| None)?,
            Attach::Auto => objection(device)
                .or_else(|| self.attach_xdp(ebpf, device).err().map(|error| format!("{error:#}"))),
        };
        self.attach_tc(ebpf, device, "penstock_in", "penstock_out")?;
        let Some(reason) = objection else {
            info!("{}: attached with native XDP", device.name);
            return Ok(Mode::Native);
        };
        let earlier = self.pin(device, XDP);
        if earlier.exists() {
            remove(Some(device), XDP, &earlier)?;
        }
        info!("{}: attached with tc: {reason}", device.name);
        Ok(Mode::Tc { reason })
    }

    fn attach_xdp(&self, ebpf: &mut Ebpf, device: &Device) -> Result<()> {
        let program: &mut Xdp =
            ebpf.program_mut("penstock_xdp").context("no XDP program")?.try_into()?;
        let pin = self.pin(device, XDP);
        if let Some(id) = pinned(&pin).and_then(|link| program.attach_to_link(link).ok()) {
            // The pin holds it now.
            return Ok(program.take_link(id).map(drop)?);
        }
        let id = program
            .attach_to_if_index(device.index.0, XdpMode::Driver)
            .map_err(|error| explain(error.into()))?;
        keep(program.take_link(id)?.try_into()?, &pin)
    }

    /// Egress first, so that no request is translated whose reply would not be.
    fn attach_tc(
        &self,
        ebpf: &mut Ebpf,
        device: &Device,
        ingress: &str,
        egress: &str,
    ) -> Result<()> {
        for (name, hook) in [(egress, EGRESS), (ingress, INGRESS)] {
            let program: &mut SchedClassifier =
                ebpf.program_mut(name).context("no tc program")?.try_into()?;
            if self.has_tcx {
                self.attach_link(program, device, hook)
            } else {
                self.attach_filter(program, device, hook)
            }?;
        }
        Ok(())
    }

    fn attach_link(
        &self,
        program: &mut SchedClassifier,
        device: &Device,
        hook: &str,
    ) -> Result<()> {
        let pin = self.pin(device, hook);
        if let Some(id) = pinned(&pin).and_then(|link| program.attach_to_link(link).ok()) {
            // The pin holds it now.
            return Ok(program.take_link(id).map(drop)?);
        }
        let id = program.attach_with_options(
            &device.name,
            direction(hook),
            TcAttachOptions::TcxOrder(LinkOrder::first()),
        )?;
        keep(program.take_link(id)?.try_into()?, &pin)
    }

    fn attach_filter(
        &self,
        program: &mut SchedClassifier,
        device: &Device,
        hook: &str,
    ) -> Result<()> {
        // The kernel would take both filters, and run both on ingress.
        ensure!(
            !device.has_ingress_qdisc,
            "it has an `ingress` qdisc; before Linux 6.6, replace that by `clsact`"
        );
        if tc::qdisc_add_clsact(&device.name).is_ok() {
            fs::create_dir_all(self.pin(device, QDISC))?;
        }
        fs::create_dir_all(self.pin(device, hook))?;
        let options = TcAttachOptions::Netlink(NlOptions {
            priority: PRIORITY,
            handle: HANDLE,
            classid: None,
        });
        let id = match program.attach_with_options(&device.name, direction(hook), options) {
            Ok(id) => id,
            Err(_) => program.attach_to_link(filter(device, hook)?)?,
        };
        // Dropped, it would remove the filter.
        std::mem::forget(program.take_link(id)?);
        Ok(())
    }
}

/// Why native XDP might attach to a device and still lose packets.
fn objection(device: &Device) -> Option<String> {
    match device.kind.as_deref()? {
        "veth" => Some(
            "on a veth, native XDP works only if the other end has `tx off` and `gro on`, which \
             cannot be seen from here; if it has, use --attach native"
                .into(),
        ),
        kind => Some(format!("a {kind} device has no native XDP of its own")),
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    let errno =
        error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error());
    match errno.map(Errno::from_raw) {
        Some(Errno::EBUSY | Errno::EEXIST) => anyhow::anyhow!("another XDP program is attached"),
        Some(Errno::EOPNOTSUPP) => {
            anyhow::anyhow!("the driver has no native XDP, or none with these settings")
        }
        Some(Errno::ERANGE) => anyhow::anyhow!("the MTU is too large for native XDP"),
        _ => error.context("the driver refused native XDP"),
    }
}

fn direction(hook: &str) -> TcAttachType {
    if hook == INGRESS { TcAttachType::Ingress } else { TcAttachType::Egress }
}

fn filter(device: &Device, hook: &str) -> Result<SchedClassifierLink> {
    Ok(SchedClassifierLink::attached(&device.name, direction(hook), PRIORITY, HANDLE, None)?)
}

fn pinned<L: TryFrom<FdLink>>(pin: &Path) -> Option<L> {
    FdLink::from(PinnedLink::from_pin(pin).ok()?).try_into().ok()
}

fn keep(link: FdLink, pin: &Path) -> Result<()> {
    // What is there is the link of a device that is gone, and whose index this one has taken.
    let _ = fs::remove_file(pin);
    Ok(link.pin(pin).map(drop)?)
}

fn entries(dir: &Path) -> Vec<(IfIndex, String, PathBuf)> {
    let parse = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (index, hook) = name.split_once('-')?;
        Some((IfIndex(index.parse().ok()?), hook.into(), entry.path()))
    };
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(parse).collect()
}

fn remove(device: Option<&Device>, hook: &str, path: &Path) -> Result<()> {
    if !path.is_dir() {
        sys::detach(path)?;
        return Ok(fs::remove_file(path)?);
    }
    if let Some(device) = device.filter(|_| hook != QDISC) {
        // Someone may have removed the filter already.
        let _ = filter(device, hook)?.detach();
    }
    Ok(fs::remove_dir(path)?)
}

/// Takes every program of ours off every device.
pub async fn remove_all(pins: &Pins, host: &Host, netlink: &rtnetlink::Handle) -> Result<()> {
    let mut entries = entries(&pins.links());
    entries.sort_by_key(|(_, hook, _)| {
        [XDP, INGRESS, EGRESS, QDISC].iter().position(|known| known == hook)
    });
    for (index, hook, path) in entries {
        if hook == QDISC && host.devices.contains_key(&index) {
            remove_qdisc_if_unused(netlink, index.0 as i32).await?;
        }
        remove(host.devices.get(&index), &hook, &path)
            .with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

async fn remove_qdisc_if_unused(netlink: &rtnetlink::Handle, device: i32) -> Result<()> {
    let filters = || netlink.traffic_filter(device).get();
    let incoming: Vec<_> = filters().ingress().execute().try_collect().await?;
    let outgoing: Vec<_> = filters().egress().execute().try_collect().await?;
    if incoming.is_empty() && outgoing.is_empty() {
        let mut request = netlink.qdisc().del(device);
        request.message_mut().header.parent = rtnetlink::packet_route::tc::TcHandle::CLSACT;
        // Someone may have removed it already.
        let _ = request.execute().await;
    }
    Ok(())
}
