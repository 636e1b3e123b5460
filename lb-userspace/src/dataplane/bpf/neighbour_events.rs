//! Reads the programs' reports of other hosts' ARP and NDP packets about a VIP.

use std::{os::fd::AsFd, thread};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use lb_common::wire::claim::NeighbourEvent;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc;

use super::load;
use crate::shutdown;

const BACKLOG: usize = 8192;

pub fn follow(ebpf: &Ebpf) -> Result<mpsc::Receiver<NeighbourEvent>> {
    let mut ring: RingBuf<MapData> = load::map(ebpf, "HEARD")?;
    let (sender, events) = mpsc::channel(BACKLOG);
    thread::spawn(move || {
        let _critical = shutdown::critical("the reader of others' claims");
        while !sender.is_closed() {
            let _ = poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            while let Some(item) = ring.next() {
                let _ = bytemuck::try_pod_read_unaligned(&item).map(|it| sender.blocking_send(it));
            }
        }
    });
    Ok(events)
}
