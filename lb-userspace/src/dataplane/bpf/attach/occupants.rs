//! Lists the programs on a device, whoever's they are.

use std::pin::pin;

use anyhow::Result;
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::link::{LinkAttribute, LinkXdp},
};

use super::{
    filter::Chain,
    tc::{Direction, HAS_LINKS, describe},
};
use crate::{dataplane::bpf::sys, model::Device};

/// A description of each, by its hook: `XDP`, `ingress` or `egress`.
pub async fn occupants(netlink: &Handle, device: &Device) -> Result<Vec<(String, String)>> {
    let link = pin!(netlink.link().get().match_index(device.index.0).execute()).try_next().await?;
    let mut found = Vec::new();
    for attribute in link.into_iter().flat_map(|link| link.attributes) {
        let LinkAttribute::Xdp(held) = attribute else { continue };
        found.extend(held.into_iter().filter_map(|part| match part {
            LinkXdp::ProgId(id) => Some(("XDP".into(), describe(id))),
            _ => None,
        }));
    }
    for direction in Direction::BOTH {
        let mut programs = Vec::new();
        if *HAS_LINKS {
            let linked = sys::tc_programs(device.index, direction == Direction::Ingress)?;
            programs.extend(linked.into_iter().map(describe));
        }
        programs.extend(Chain::read(netlink, device, direction).await?.describe());
        found.extend(programs.into_iter().map(|program| (direction.to_string(), program)));
    }
    Ok(found)
}
