//! TAP devices. One lasts as long as its descriptor, so none outlives the switch.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, anyhow, bail};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::interface::{Request, check_name};
use super::{Received, Sent, arrival, inlet};
use crate::forwarding::{Frame, Mac};

const GRANT: &str = "a TAP port needs CAP_NET_ADMIN, here and in its namespace: run this as root, \
    or grant that capability (in a container, --cap-add NET_ADMIN)";
const NSFS_MAGIC: u64 = 0x6e73_6673;

fn open_namespace(given: &str) -> Result<File> {
    let path = match given {
        _ if given.contains('/') => given.to_owned(),
        _ if given.parse::<u32>().is_ok() => format!("/proc/{given}/ns/net"),
        _ => format!("/run/netns/{given}"),
    };
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
    let file = opened.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            anyhow!("cannot open {path:?}: another user's namespace needs root, or CAP_SYS_PTRACE")
        }
        _ => anyhow!("there is no network namespace at {path:?}: {error}"),
    })?;
    if rustix::fs::fstatfs(&file)?.f_type as u64 != NSFS_MAGIC {
        bail!("{path:?} is not a network namespace");
    }
    Ok(file)
}

/// Makes a device, and brings it up in its namespace.
pub(crate) fn create(name: &str, netns: Option<&str>, mac: Mac, mtu: u32) -> Result<OwnedFd> {
    check_name(name)?;
    let namespace = netns.map(open_namespace).transpose()?;
    // The descriptor keeps alive the namespace in which it was opened. So the device is made here and
    // moved, and a container's namespace can end.
    let mut options = File::options();
    let tap = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let tap = tap.with_context(|| {
        format!("{GRANT}, with access to /dev/net/tun (in a container, --device /dev/net/tun)")
    })?;
    let mut request = Request::named("cordage-new%d");
    request.0.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    request.ask(tap.as_fd(), libc::TUNSETIFF).map_err(|error| explain(error, name))?;
    let offloads = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    // SAFETY: the call takes its argument by value.
    if unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)) }
        != 0
    {
        return Err(io::Error::last_os_error()).context("cannot set a TAP device's offloads");
    }
    let mut attributes = vec![
        (libc::IFLA_IFNAME, format!("{name}\0").into_bytes()),
        (libc::IFLA_ADDRESS, mac.0.into()),
        (libc::IFLA_MTU, mtu.to_ne_bytes().into()),
    ];
    let place = |file: &File| (libc::IFLA_NET_NS_FD, file.as_raw_fd().to_ne_bytes().into());
    attributes.extend(namespace.as_ref().map(place));
    bring_up(&mut request, &attributes).map_err(|error| explain(error, name))?;
    Ok(tap.into())
}

fn explain(error: io::Error, name: &str) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EPERM) => anyhow!(GRANT),
        Some(libc::EEXIST) => anyhow!("the namespace has an interface called {name} already"),
        _ => anyhow!("cannot make the TAP device {name} in that network namespace: {error}"),
    }
}

/// One `RTM_SETLINK`, which sets the attributes and then `IFF_UP`.
fn bring_up(device: &mut Request, attributes: &[(u16, Vec<u8>)]) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let index = device.ask(socket.as_fd(), libc::SIOCGIFINDEX)?.number();
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    // The length, which is filled in below, is followed by the rest of `nlmsghdr` and `ifinfomsg`.
    let mut message = vec![0; 4];
    message.extend([libc::RTM_SETLINK, flags].map(u16::to_ne_bytes).as_flattened());
    message
        .extend([0, 0, 0, index, libc::IFF_UP, libc::IFF_UP].map(i32::to_ne_bytes).as_flattened());
    for (kind, value) in attributes {
        message.extend([4 + value.len() as u16, *kind].map(u16::to_ne_bytes).as_flattened());
        message.extend(value);
        message.resize(message.len().next_multiple_of(4), 0);
    }
    let len = message.len() as u32;
    message[..4].copy_from_slice(&len.to_ne_bytes());
    net::send(&socket, &message, SendFlags::empty())?;
    let mut answer = [[0; 4]; 5];
    net::recv(&socket, answer.as_flattened_mut(), RecvFlags::empty())?;
    match i32::from_ne_bytes(answer[4]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}

pub(crate) struct Tap(pub OwnedFd);

impl Tap {
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        match rustix::io::read(&self.0, inlet(buffer)) {
            Ok(len) => arrival(buffer, len, None),
            Err(Errno::AGAIN) => Received::Nothing,
            // It has been deleted, alone or with its namespace.
            Err(Errno::BADFD | Errno::FAULT) => Received::Gone,
            Err(_) => Received::Bad(crate::forwarding::Reason::Malformed),
        }
    }

    /// Whether the device has been deleted, which a port that is not being read would not notice.
    pub fn is_gone(&self) -> bool {
        Request::named("").ask(self.0.as_fd(), libc::TUNGETIFF).is_err()
    }

    pub fn send(&self, frame: &Frame<'_>, tag: Option<[u8; 4]>) -> Sent {
        super::write(self.0.as_fd(), frame, tag)
    }
}
