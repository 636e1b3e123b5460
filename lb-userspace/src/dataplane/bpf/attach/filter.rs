//! tc programs as filters on a `clsact` qdisc, for kernels before 6.6.
//!
//! Filters run by priority, and of one priority the newest runs first. All of one priority must be
//! of one kind, and for one protocol.

use anyhow::{Result, ensure};
use aya::programs::{
    Link, SchedClassifier,
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
};
use futures_util::TryStreamExt;
use nix::libc::ETH_P_ALL;
use rtnetlink::{
    Handle,
    packet_route::tc::{self as message, TcAttribute, TcFilterBpfOption, TcMessage, TcOption},
};

use super::tc::{Direction, Position};
use crate::model::Device;

/// Our filter's handle, which nobody else will choose.
const HANDLE: TcHandle = TcHandle::new(0x70, 0x656e);
/// The handle of the filter that does the work while ours moves.
const TEMPORARY: TcHandle = TcHandle::new(0x70, 0x656f);

#[derive(derive_more::Display)]
#[display("the filter {name} (priority {priority})")]
struct Filter {
    priority: u16,
    handle: TcHandle,
    /// It is a BPF filter for all protocols, so ours can have the same priority.
    is_like_ours: bool,
    /// Its program's, or else its kind's.
    name: String,
}

impl Filter {
    /// `None` for the heading of a priority, and for a filter that runs only when jumped to.
    fn read(TcMessage { header, attributes, .. }: TcMessage) -> Option<Self> {
        let (mut kind, mut program) = (String::new(), None);
        for attribute in attributes {
            match attribute {
                TcAttribute::Chain(1..) => return None,
                TcAttribute::Kind(name) => kind = name,
                TcAttribute::Options(options) => {
                    program = options.into_iter().find_map(|option| match option {
                        TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => Some(name),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        let (priority, protocol) = ((header.info >> 16) as u16, u16::from_be(header.info as u16));
        (header.handle != message::TcHandle::UNSPEC).then(|| Self {
            priority,
            handle: u32::from(header.handle).into(),
            is_like_ours: kind == "bpf" && protocol == ETH_P_ALL as u16,
            name: program.unwrap_or(kind),
        })
    }
}

/// The filters of one direction of a device, in the order in which they run.
pub struct Chain<'a> {
    device: &'a Device,
    direction: Direction,
    filters: Vec<Filter>,
}

impl<'a> Chain<'a> {
    pub async fn read(netlink: &Handle, device: &'a Device, direction: Direction) -> Result<Self> {
        let messages = dump(netlink, device, direction).await?;
        let filters = messages.into_iter().filter_map(Filter::read).collect();
        Ok(Self { device, direction, filters })
    }

    pub fn position(&self) -> Position {
        match (self.find(HANDLE), self.filters.first()) {
            (Some(_), Some(first)) if first.handle != HANDLE => Position::Behind(first.to_string()),
            (Some(_), _) => Position::First,
            (None, _) => Position::None,
        }
    }

    pub fn describe(&self) -> Vec<String> {
        self.filters.iter().map(Filter::to_string).collect()
    }

    /// Replaces our filter's program, or adds the filter.
    pub fn attach(&self, program: &mut SchedClassifier) -> Result<()> {
        match self.find(HANDLE) {
            Some(ours) => {
                let id = program.attach_to_link(self.link(ours)?)?;
                keep(program.take_link(id)?);
            }
            None => keep(self.add(program, HANDLE)?),
        }
        // An agent may have died while it moved.
        self.remove(TEMPORARY)
    }

    pub fn move_to_front(&self, program: &mut SchedClassifier) -> Result<()> {
        let is_stuck = self.filters.first().is_some_and(|first| first.priority < self.priority());
        ensure!(!is_stuck, "it has the first priority, and is of a kind that ours cannot join");
        let _temporary = self.add(program, TEMPORARY)?;
        self.remove(HANDLE)?;
        self.add(program, HANDLE).map(keep)
    }

    pub fn detach(&self) -> Result<()> {
        self.remove(HANDLE).and(self.remove(TEMPORARY))
    }

    fn find(&self, handle: TcHandle) -> Option<&Filter> {
        self.filters.iter().find(|filter| filter.is_like_ours && filter.handle == handle)
    }

    /// As near the front as the other filters allow.
    fn priority(&self) -> u16 {
        let is_open = |priority: &u16| {
            self.filters.iter().all(|filter| filter.priority != *priority || filter.is_like_ours)
        };
        (1..u16::MAX).find(is_open).unwrap_or(u16::MAX)
    }

    fn add(&self, program: &mut SchedClassifier, handle: TcHandle) -> Result<SchedClassifierLink> {
        let priority = self.priority();
        let options = TcAttachOptions::Netlink(NlOptions { priority, handle, classid: None });
        let id = program.attach_with_options(&self.device.name, self.direction.into(), options)?;
        Ok(program.take_link(id)?)
    }

    fn remove(&self, handle: TcHandle) -> Result<()> {
        let Some(filter) = self.find(handle) else { return Ok(()) };
        Ok(self.link(filter)?.detach()?)
    }

    fn link(&self, &Filter { priority, handle, .. }: &Filter) -> Result<SchedClassifierLink> {
        let (device, direction) = (&self.device.name, self.direction.into());
        Ok(SchedClassifierLink::attached(device, direction, priority, handle, None)?)
    }
}

/// Dropped, the link would remove its filter.
fn keep(link: SchedClassifierLink) {
    std::mem::forget(link);
}

async fn dump(netlink: &Handle, device: &Device, direction: Direction) -> Result<Vec<TcMessage>> {
    let request = netlink.traffic_filter(device.index.0 as i32).get();
    let request = match direction {
        Direction::Ingress => request.ingress(),
        Direction::Egress => request.egress(),
    };
    Ok(request.execute().try_collect().await?)
}

/// Makes sure of a `clsact` qdisc, and returns whether that took a new one.
pub async fn add_qdisc(netlink: &Handle, device: &Device) -> Result<bool> {
    if tc::qdisc_add_clsact(&device.name).is_ok() {
        return Ok(true);
    }
    let qdiscs: Vec<_> = netlink.qdisc().get().execute().try_collect().await?;
    let is_in_the_way = |qdisc: &TcMessage| {
        qdisc.header.index == device.index.0 as i32
            && qdisc.attributes.contains(&TcAttribute::Kind("ingress".into()))
    };
    // The kernel would take both filters, and run both on ingress.
    ensure!(
        !qdiscs.iter().any(is_in_the_way),
        "it has an `ingress` qdisc; before Linux 6.6, replace that by `clsact`"
    );
    Ok(false)
}

pub async fn remove_qdisc_if_unused(netlink: &Handle, device: &Device) -> Result<()> {
    for direction in Direction::BOTH {
        if !dump(netlink, device, direction).await?.is_empty() {
            return Ok(());
        }
    }
    let mut request = netlink.qdisc().del(device.index.0 as i32);
    request.message_mut().header.parent = message::TcHandle::CLSACT;
    // Someone else may have put a qdisc of another kind in its place, or removed it.
    request.message_mut().attributes.push(TcAttribute::Kind("clsact".into()));
    let _ = request.execute().await;
    Ok(())
}
