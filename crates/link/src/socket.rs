//! Messages with descriptors on a sequenced-packet socket.
//!
//! A packet is a version, a byte that is 1 if more packets follow, and a part of the encoded message.
//! Descriptors travel with the first.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;

use crate::calls::{Reply, Request};

/// The version of the packets and of the [calls](crate::calls).
pub const VERSION: u8 = 1;
/// The largest packet, and so the largest request.
pub const PACKET: usize = 16 << 10;
const MAX_FDS: usize = 5;

/// A new socket of the kind that the daemon speaks on.
pub fn new(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | flags,
        None,
    )?)
}

/// The address of `name` in `folder`, which is open at `path`. Addresses are shorter than paths may be.
pub fn address(path: &Path, folder: BorrowedFd<'_>, name: &Path) -> io::Result<SocketAddrUnix> {
    let by_descriptor =
        || Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
    Ok(SocketAddrUnix::new(path.join(name)).or_else(|_| SocketAddrUnix::new(by_descriptor()))?)
}

/// A message's packets.
pub fn encode(message: &impl Serialize) -> io::Result<Vec<Vec<u8>>> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let count = bytes.len().div_ceil(PACKET - 2);
    let packet =
        |(index, part): (usize, &[u8])| [&[VERSION, u8::from(index + 1 < count)], part].concat();
    Ok(bytes.chunks(PACKET - 2).enumerate().map(packet).collect())
}

/// The request in a packet. Another version is `Unsupported`.
pub fn decode(packet: &[u8]) -> io::Result<Request> {
    match packet {
        [VERSION, 0, bytes @ ..] => {
            postcard::from_bytes(bytes).map_err(|_| io::ErrorKind::InvalidInput.into())
        }
        [VERSION, ..] | [] => Err(io::ErrorKind::InvalidInput.into()),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// Sends one packet. It waits for room unless the socket is non-blocking.
pub fn send(socket: BorrowedFd<'_>, packet: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)));
    retry_on_intr(|| {
        net::sendmsg(socket, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

/// Sends a request without waiting for a reply.
pub fn tell(socket: BorrowedFd<'_>, request: &Request) -> io::Result<()> {
    encode(request)?.iter().try_for_each(|packet| send(socket, packet, &[]))
}

/// Sends a short request that has no reply and may be lost. It neither waits nor allocates.
pub fn hint(socket: BorrowedFd<'_>, request: &Request) {
    let mut packet = [0; 16];
    if let Ok(packet) = postcard::to_slice(&(VERSION, 0u8, request), &mut packet) {
        let _ = net::send(socket, packet, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

/// Sends a request and waits for the reply. A reply of another version is `InvalidData`.
pub fn call(socket: BorrowedFd<'_>, request: &Request) -> io::Result<(Reply, Vec<OwnedFd>)> {
    tell(socket, request)?;
    let (mut bytes, mut fds, mut short_of_fds) = (Vec::new(), Vec::new(), false);
    let mut packet = vec![0; PACKET];
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            net::recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut packet)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        short_of_fds |= received.flags.contains(ReturnFlags::CTRUNC);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        match &packet[..received.bytes] {
            [] => return Err(rustix::io::Errno::CONNRESET.into()),
            [VERSION, more, part @ ..] => {
                bytes.extend_from_slice(part);
                if *more == 0 {
                    break;
                }
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
    if short_of_fds {
        return Err(rustix::io::Errno::MFILE.into());
    }
    Ok((postcard::from_bytes(&bytes).map_err(|_| io::ErrorKind::InvalidData)?, fds))
}
