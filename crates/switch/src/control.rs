//! What is asked of a running switch. Its socket has an abstract name, and so leaves no file.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::PortOptions;
use crate::report::{Settings, Station, Summary};

/// The first byte of every message.
const PROTOCOL: u8 = 1;
pub(crate) const MAX_MESSAGE: usize = 128 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// A TAP device or a packet socket comes with it, so the switch itself needs no privilege.
    Add(Box<PortOptions>),
    Remove(String),
    List,
    Addresses,
    Reload,
    /// It lasts until the caller shuts its side down.
    Capture(String),
}

/// An order has any number of these, of which the last is `Done` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Failed(String),
    Port(Box<(Summary, Settings)>),
    Stations(Vec<Station>),
    Capturing,
    /// A pcapng block follows it in its message.
    Captured,
    Missed(u64),
}

pub(crate) fn address(fabric: &Path, name: &str) -> io::Result<SocketAddrUnix> {
    // FNV-1a, which no release changes.
    let path = fabric.canonicalize().unwrap_or_else(|_| fabric.into());
    let hash = (path.as_os_str().as_bytes().iter())
        .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
        });
    Ok(SocketAddrUnix::new_abstract_name(format!("cordage/switch/{hash:016x}/{name}").as_bytes())?)
}

pub(crate) fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, vec![PROTOCOL]).expect("a vector has room")
}

/// A message, and the bytes that follow it.
pub(crate) fn decode<M: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<(M, &[u8])> {
    let message = bytes.strip_prefix(&[PROTOCOL]).and_then(|it| postcard::take_from_bytes(it).ok());
    message.ok_or_else(|| anyhow::anyhow!("the switch and this command are of different releases"))
}

pub(crate) fn send(socket: impl AsFd, bytes: &[u8], device: Option<&OwnedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, device) = (SendAncillaryBuffer::new(&mut space), device.map(AsFd::as_fd));
    if device.is_some() {
        control.push(SendAncillaryMessage::ScmRights(device.as_slice()));
    }
    Ok(net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

/// A length of zero is the end.
pub(crate) fn receive(socket: impl AsFd, into: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(into)];
    let len = net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let device = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut devices) => devices.next(),
        _ => None,
    });
    Ok((len, device))
}
