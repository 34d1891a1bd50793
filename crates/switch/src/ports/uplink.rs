//! An interface of the host, through a packet socket. The interface is promiscuous only while the socket
//! is open, and nothing else of it changes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::interface::{Request, check_name};
use super::{Received, Sent, arrival, inlet};
use crate::forwarding::{Frame, Mac, Reason};

/// Enough to keep a card busy. Beyond it, frames wait in the switch, where they take turns.
const SEND_BUFFER: usize = 192 << 10;
const RECEIVE_BUFFER: usize = 4 << 20;

fn set<T>(socket: &OwnedFd, level: i32, option: i32, value: &T) -> io::Result<()> {
    let (pointer, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
    // SAFETY: the kernel only reads the value, and what a filter's value points to.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Opens an interface, and gives its address and MTU too.
pub(crate) fn open(name: &str) -> Result<(OwnedFd, Mac, u32)> {
    check_name(name)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None);
    let socket = socket.map_err(|error| match error {
        Errno::PERM | Errno::ACCESS => anyhow!(
            "an uplink needs CAP_NET_RAW: run this as root, or grant that capability (in a \
             container, --cap-add NET_RAW)"
        ),
        _ => anyhow!("cannot open a packet socket: {error}"),
    })?;
    let mut request = Request::named(name);
    let index = request.ask(socket.as_fd(), libc::SIOCGIFINDEX);
    let index =
        index.ok().with_context(|| format!("there is no interface called {name}"))?.number();
    let mtu = request.ask(socket.as_fd(), libc::SIOCGIFMTU)?.number() as u32;
    let address = request.ask(socket.as_fd(), libc::SIOCGIFHWADDR)?.address();
    ensure!(address.sa_family == libc::ARPHRD_ETHER, "{name} is not an Ethernet interface");
    attach(&socket, index).with_context(|| format!("cannot attach to {name}"))?;
    Ok((socket, Mac(std::array::from_fn(|at| address.sa_data[at] as u8)), mtu))
}

fn attach(socket: &OwnedFd, index: i32) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    // What is for the host itself is neither copied nor shown to anybody.
    let step = |code: u32, k: u32, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::PACKET_HOST.into(), 1),
        step(BPF_RET, u32::MAX, 0),
        step(BPF_RET, 0, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &filter)?;
    for option in [libc::PACKET_VNET_HDR, libc::PACKET_AUXDATA, libc::PACKET_IGNORE_OUTGOING] {
        set(socket, libc::SOL_PACKET, option, &1)?;
    }
    sockopt::set_socket_send_buffer_size(socket, SEND_BUFFER)?;
    sockopt::set_socket_recv_buffer_size_force(socket, RECEIVE_BUFFER)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(socket, RECEIVE_BUFFER))?;
    // SAFETY: both are plain data.
    let (mut place, mut all): (libc::sockaddr_ll, libc::packet_mreq) =
        unsafe { std::mem::zeroed() };
    (place.sll_family, place.sll_ifindex) = (libc::AF_PACKET as u16, index);
    place.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    let (pointer, len) = ((&raw const place).cast(), size_of_val(&place) as u32);
    // SAFETY: the kernel only reads the address.
    if unsafe { libc::bind(socket.as_raw_fd(), pointer, len) } != 0 {
        return Err(io::Error::last_os_error());
    }
    (all.mr_ifindex, all.mr_type) = (index, libc::PACKET_MR_PROMISC as u16);
    set(socket, libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &all)
}

pub(crate) struct Uplink {
    socket: OwnedFd,
    index: i32,
}

/// The one control message that comes with a frame.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

impl Uplink {
    pub fn new(socket: OwnedFd, name: &str) -> io::Result<Self> {
        let index = Request::named(name).ask(socket.as_fd(), libc::SIOCGIFINDEX)?.number();
        Ok(Self { socket, index })
    }

    /// Whether the interface has a carrier, or `None` if it has been deleted.
    pub fn is_running(&self) -> Option<bool> {
        let mut request = Request::named("");
        request.0.ifr_ifru.ifru_ifindex = self.index;
        request.ask(self.as_fd(), libc::SIOCGIFNAME).ok()?;
        // That fails if it has just been renamed.
        let flags = request.ask(self.as_fd(), libc::SIOCGIFFLAGS).map_or(0, Request::flags);
        Some(flags & libc::IFF_RUNNING != 0)
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        let into = inlet(buffer);
        let mut piece = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        // SAFETY: both are plain data.
        let (mut message, mut control): (libc::msghdr, Control) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Control>();
        let len = loop {
            // SAFETY: the message points to the buffer and to `control`, with their lengths.
            let len = unsafe { libc::recvmsg(self.socket.as_raw_fd(), &raw mut message, 0) };
            match usize::try_from(len).map_err(|_| io::Error::last_os_error().raw_os_error()) {
                Ok(len) => break len,
                // It says so once, and there may be frames behind that.
                Err(Some(libc::ENETDOWN)) => {}
                // The frame has an offload that a `virtio_net_hdr` cannot describe.
                Err(Some(libc::EINVAL)) => return Received::Bad(Reason::Malformed),
                Err(_) => return Received::Nothing,
            }
        };
        let data = control.data;
        let tag = (u32::from(data.tp_vlan_tpid) << 16 | u32::from(data.tp_vlan_tci)).to_be_bytes();
        arrival(buffer, len, (data.tp_status & libc::TP_STATUS_VLAN_VALID != 0).then_some(tag))
    }

    pub fn send(&self, frame: &Frame<'_>, tag: Option<[u8; 4]>) -> Sent {
        super::write(self.as_fd(), frame, tag)
    }
}

impl AsFd for Uplink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
