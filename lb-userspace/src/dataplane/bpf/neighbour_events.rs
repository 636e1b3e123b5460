//! Reads the programs' reports of other hosts' ARP and NDP packets about a VIP.

use std::{os::fd::AsFd, thread};

use anyhow::Result;
use aya::maps::RingBuf;
use lb_common::wire::claim::NeighbourEvent;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc;

use super::{Bpf, load};
use crate::shutdown;

const BACKLOG: usize = 8192;

impl Bpf {
    pub fn neighbour_events(&self) -> Result<mpsc::Receiver<NeighbourEvent>> {
        let mut ring: RingBuf<_> = load::map(&self.ebpf, "HEARD")?;
        let (sender, events) = mpsc::channel(BACKLOG);
        thread::spawn(move || {
            let _critical = shutdown::critical("the reader of others' claims");
            while !sender.is_closed() {
                let readable = PollFd::new(ring.as_fd(), PollFlags::POLLIN);
                let _ = poll(&mut [readable], PollTimeout::NONE);
                while let Some(item) = ring.next() {
                    let event = bytemuck::try_pod_read_unaligned(&item);
                    let _ = event.map(|it| sender.blocking_send(it));
                }
            }
        });
        Ok(events)
    }
}
