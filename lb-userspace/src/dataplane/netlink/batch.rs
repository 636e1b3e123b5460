//! Sends changes to the host's network, dozens to a system call.

use std::io;

use nix::{errno::Errno, libc};
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage},
    packet_route::RouteNetlinkMessage,
    sys::{Socket, protocols::NETLINK_ROUTE},
};

/// The kernel's refusals of so many must fit in the socket.
pub const AT_ONCE: usize = 64;
/// What is installed may be a moment old, so the work may be done already, or the device gone.
const HARMLESS: [Errno; 5] =
    [Errno::EEXIST, Errno::ESRCH, Errno::ENOENT, Errno::ENODEV, Errno::EADDRNOTAVAIL];

/// Returns the index of each that failed. The kernel has answered by the time that it has taken them.
pub fn send(
    requests: impl Iterator<Item = (RouteNetlinkMessage, u16)>,
) -> io::Result<Vec<(usize, io::Error)>> {
    let mut bytes = Vec::new();
    for (index, (message, flags)) in (0..).zip(requests) {
        let (mut message, start) = (NetlinkMessage::from(message), bytes.len());
        (message.header.flags, message.header.sequence_number) = (NLM_F_REQUEST | flags, index);
        message.finalize();
        bytes.resize(start + message.buffer_len().next_multiple_of(4), 0);
        message.serialize(&mut bytes[start..]);
    }
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.set_non_blocking(true)?;
    socket.send(&bytes, 0)?;

    let mut refusals = Vec::new();
    while let Ok((answer, _)) = socket.recv_from_full() {
        let answer = NetlinkBuffer::new_checked(&answer).map_err(io::Error::other)?;
        let code = answer.payload().first_chunk().map_or(0, |&code| -i32::from_ne_bytes(code));
        if i32::from(answer.message_type()) == libc::NLMSG_ERROR
            && !HARMLESS.contains(&Errno::from_raw(code))
        {
            refusals.push((answer.sequence_number() as usize, io::Error::from_raw_os_error(code)));
        }
    }
    Ok(refusals)
}
