//! Sends frames past this node's own hooks, as another host would, and receives what comes back.

use std::{
    io::{self, Read},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::net::{IfIndex, mark};
use nix::{
    libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET},
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::dataplane::bpf::sys::link_address;

const SNAP_LEN: u32 = 256;

/// Frames of one type that have a value at some offset. Classic BPF picks them out.
pub struct FrameFilter {
    pub ether_type: u16,
    pub offset: u32,
    /// `BPF_H` for a value of two bytes, or `BPF_W` for one of four.
    pub width: u32,
    pub value: u32,
}

impl FrameFilter {
    fn open(&self) -> io::Result<Socket> {
        let instruction =
            |code: u32, skip_if_not, value| SockFilter::new(code as u16, 0, skip_if_not, value);
        let protocol = i32::from(self.ether_type.to_be()).into();
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol))?;
        socket.attach_filter(&[
            instruction(BPF_LD | self.width | BPF_ABS, 0, self.offset),
            instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, self.value),
            instruction(BPF_RET | BPF_K, 0, SNAP_LEN),
            instruction(BPF_RET | BPF_K, 0, 0),
        ])?;
        Ok(socket)
    }
}

pub struct PacketSocket {
    sender: Socket,
    receivers: Vec<Socket>,
}

impl PacketSocket {
    pub fn open(filters: &[FrameFilter]) -> Result<Self> {
        let open = || {
            let sender = Socket::new(Domain::PACKET, Type::RAW, None)?;
            sender.set_mark(mark::ALREADY_TRANSLATED)?;
            let receivers = filters.iter().map(FrameFilter::open).collect::<io::Result<_>>()?;
            io::Result::Ok(Self { sender, receivers })
        };
        open().context("cannot open a packet socket")
    }

    /// A frame that cannot be sent is one that gets no answer.
    pub fn send(&self, frame: &[u8], device: IfIndex) {
        let _ = self.sender.send_to(frame, &link_address(device));
    }

    /// Hands frames to `on_frame` until that returns true, or the time is up.
    pub fn receive(&self, timeout: Duration, mut on_frame: impl FnMut(&[u8]) -> bool) {
        let (end, mut frame) = (Instant::now() + timeout, [0; SNAP_LEN as usize]);
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let waits =
                self.receivers.iter().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
            let left = PollTimeout::try_from(left.max(Duration::from_millis(1)));
            let _ = poll(&mut Vec::from_iter(waits), left.unwrap_or(PollTimeout::ZERO));
            for mut socket in &self.receivers {
                if socket.read(&mut frame).is_ok_and(|len| on_frame(&frame[..len])) {
                    return;
                }
            }
        }
    }
}
