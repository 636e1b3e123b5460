//! Sends netlink requests, many to a system call, and reads the kernel's refusals.

use std::{collections::BTreeMap, io};

use nix::{errno::Errno, libc};
use rtnetlink::{
    packet_core::{NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkSerializable},
    packet_route::RouteNetlinkMessage,
    sys::{Socket, protocols::NETLINK_ROUTE},
};

/// The kernel's refusals of so many must fit in the socket.
pub const AT_ONCE: usize = 64;
/// What is installed may be a moment old, so the work may be done already, or the device gone.
const HARMLESS: [Errno; 5] =
    [Errno::EEXIST, Errno::ESRCH, Errno::ENOENT, Errno::ENODEV, Errno::EADDRNOTAVAIL];

/// Changes the host's network, and returns the errors by the index of their request.
pub fn send(
    requests: impl Iterator<Item = (RouteNetlinkMessage, u16)>,
) -> io::Result<BTreeMap<u32, io::Error>> {
    let mut bytes = Vec::new();
    for (index, (message, flags)) in (0..).zip(requests) {
        append(&mut bytes, message.into(), flags, index);
    }
    let refusals = exchange(&Socket::new(NETLINK_ROUTE)?, &bytes)?.into_iter();
    let harmful = refusals.filter(|&(_, code)| !HARMLESS.contains(&Errno::from_raw(code)));
    Ok(harmful.map(|(index, code)| (index, io::Error::from_raw_os_error(code))).collect())
}

pub fn append(
    bytes: &mut Vec<u8>,
    mut request: NetlinkMessage<impl NetlinkSerializable>,
    flags: u16,
    sequence_number: u32,
) {
    request.header.flags = NLM_F_REQUEST | flags;
    request.header.sequence_number = sequence_number;
    request.finalize();
    let start = bytes.len();
    bytes.resize(start + request.buffer_len().next_multiple_of(4), 0);
    request.serialize(&mut bytes[start..]);
}

/// Returns the sequence number and the error code of each request that failed. The kernel has
/// answered by the time that it has taken them.
pub fn exchange(socket: &Socket, requests: &[u8]) -> io::Result<Vec<(u32, i32)>> {
    socket.set_non_blocking(true)?;
    socket.send(requests, 0)?;
    let mut refusals = Vec::new();
    loop {
        let (answer, _) = match socket.recv_from_full() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(refusals),
            // With more refusals than fit in the socket, the first read fails with `ENOBUFS`.
            result => result?,
        };
        let answer = NetlinkBuffer::new_checked(&answer).map_err(io::Error::other)?;
        let code = answer.payload().first_chunk().map_or(0, |&code| -i32::from_ne_bytes(code));
        if i32::from(answer.message_type()) == libc::NLMSG_ERROR && code != 0 {
            refusals.push((answer.sequence_number(), code));
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::{setsockopt, sockopt::RcvBuf};

    use super::*;

    #[test]
    fn refusals_that_overrun_the_socket_are_no_success() {
        // A bare header, of a type that the kernel does not know.
        let mut request = [0; 16];
        let mut header = NetlinkBuffer::new(&mut request[..]);
        header.set_length(16);
        header.set_message_type(u16::MAX);
        header.set_flags(NLM_F_REQUEST);

        let socket = Socket::new(NETLINK_ROUTE).unwrap();
        setsockopt(&socket, RcvBuf, &4096).unwrap();
        assert_eq!(exchange(&socket, &request).unwrap(), [(0, libc::EOPNOTSUPP)]);
        let error = exchange(&socket, &request.repeat(256)).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENOBUFS));
    }
}
