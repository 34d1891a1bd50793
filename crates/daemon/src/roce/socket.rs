//! The interface and its UDP sockets. Nothing here needs a privilege.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use cordage_link::ethernet::{Ethernet, HOPS, MAX_ADDRESSES, Path};
use cordage_roce::{Envelope, UDP_PORT};
use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// What is asked for a socket's buffer. The kernel gives twice that, or twice its limit.
const BUFFER: c_int = 4 << 20;
/// The two bits of a traffic class that are for congestion: the sender reacts to it, and it was met.
const ECN_CAPABLE: u8 = 2;
pub(super) const CONGESTED: u8 = 3;

/// The interface with this name, as it is now.
pub(super) fn find_interface(name: &str) -> Result<Ethernet> {
    let listed = nix::ifaddrs::getifaddrs().context("cannot list the network interfaces")?;
    let addresses: Vec<_> =
        listed.filter(|it| it.interface_name == name).filter_map(|it| it.address).collect();
    let index = nix::net::if_::if_nametoindex(name);
    let index =
        index.with_context(|| format!("there is no network interface {name:?} for [roce]"))?;
    // A tunnel has none.
    let mac = addresses.iter().find_map(|address| address.as_link_addr()?.addr());
    let mut interface = Ethernet::new(name, index, mac.unwrap_or_default(), link_mtu(name)?);
    ensure!(
        interface.mtu().bytes() + Ethernet::OVERHEAD <= interface.link_mtu,
        "the MTU of {name:?} is too small for RoCE"
    );
    interface.addresses = addresses.iter().filter_map(socket_address).map(|it| it.ip()).collect();
    interface.addresses.sort_by_key(|address| (address.is_ipv6(), is_link_local(*address)));
    interface.addresses.truncate(MAX_ADDRESSES);
    ensure!(!interface.addresses.is_empty(), "{name:?} has no IP address, which [roce] needs");
    Ok(interface)
}

fn link_mtu(name: &str) -> io::Result<u32> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: zeros are a valid request, the name leaves its last byte zero, and the call writes only
    // the MTU, which is an integer like the rest of the union.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let room = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
        room.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        match libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) {
            0 => Ok(request.ifr_ifru.ifru_mtu as u32),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let narrow = address.as_sockaddr_in().map(|it| SocketAddr::from(*it));
    narrow.or_else(|| address.as_sockaddr_in6().map(|it| SocketAddr::from(*it)))
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// A datagram that has arrived, or several that the kernel has joined.
pub(super) struct Received {
    pub(super) envelope: Envelope,
    pub(super) len: usize,
    /// The length of each but the last.
    pub(super) segment: usize,
    pub(super) class: u8,
    pub(super) hops: u8,
    /// How many the socket has had no room for since the last.
    pub(super) overrun: u32,
}

/// A socket that is never connected, since the IPv4 identifications of one that is cannot be foreseen.
pub(super) struct Socket {
    socket: UdpSocket,
    pub(super) address: SocketAddr,
    interface: u32,
    overruns: u32,
}

impl Socket {
    fn bind(ip: IpAddr, port: u16, interface: u32) -> io::Result<Self> {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(family, SocketType::DGRAM, flags, None)?.into();
        let mut bound = Self { socket, address: (ip, port).into(), interface, overruns: 0 };
        // A new IPv6 address cannot be bound otherwise until it is known to be unique.
        bound.set(IPPROTO_IP, libc::IP_FREEBIND, 1)?;
        bound.set_for_family(
            [libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER],
            libc::IP_PMTUDISC_DO,
        )?;
        net::bind(&bound.socket, &bound.scoped(ip, port))?;
        bound.address = bound.socket.local_addr()?;
        Ok(bound)
    }

    /// The socket at which an address's packets arrive.
    pub(super) fn listen(ip: IpAddr, interface: u32) -> io::Result<Self> {
        let socket = Self::bind(ip, UDP_PORT, interface)?;
        socket.set_for_family([libc::IP_RECVTOS, libc::IPV6_RECVTCLASS], 1)?;
        socket.set_for_family([libc::IP_RECVTTL, libc::IPV6_RECVHOPLIMIT], 1)?;
        // RoCEv2 leaves out the UDP checksum, which IPv6 otherwise insists on.
        socket.set(SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
        socket.set(SOL_UDP, libc::UDP_GRO, 1)?;
        socket.set(SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
        socket
            .set(SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER)
            .or_else(|_| socket.set(SOL_SOCKET, libc::SO_RCVBUF, BUFFER))?;
        Ok(socket)
    }

    /// The socket from which a path's packets leave. Its port spreads paths over a network's routes, and
    /// its buffer fills without holding up any other.
    pub(super) fn for_path(path: &Path, interface: u32) -> io::Result<Self> {
        let socket = Self::bind(path.local, 0, interface)?;
        socket
            .set_for_family([libc::IP_TOS, libc::IPV6_TCLASS], (path.class | ECN_CAPABLE).into())?;
        socket.set_for_family([libc::IP_TTL, libc::IPV6_UNICAST_HOPS], path.hops.into())?;
        socket.set(SOL_SOCKET, libc::SO_RCVBUF, 0)?;
        Ok(socket)
    }

    fn scoped(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(wide) if is_link_local(ip) => {
                SocketAddrV6::new(wide, port, 0, self.interface).into()
            }
            _ => (ip, port).into(),
        }
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (fd, len) = (self.socket.as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the call reads one integer.
        match unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn set_for_family(&self, [narrow, wide]: [c_int; 2], value: c_int) -> io::Result<()> {
        match self.address {
            SocketAddr::V4(_) => self.set(IPPROTO_IP, narrow, value),
            SocketAddr::V6(_) => self.set(IPPROTO_IPV6, wide, value),
        }
    }

    /// The bytes that its buffer holds, the kernel's bookkeeping included.
    pub(super) fn room(&self) -> usize {
        sockopt::socket_recv_buffer_size(&self.socket).unwrap_or(0)
    }

    pub(super) fn envelope(&self, destination: IpAddr) -> Envelope {
        Envelope { source: self.address, destination }
    }

    /// Sends packets of `segment` bytes each.
    #[inline]
    pub(super) fn send(&self, to: IpAddr, bytes: &[u8], segment: usize) -> nix::Result<()> {
        let (to, size) = (SockaddrStorage::from(self.scoped(to, UDP_PORT)), segment as u16);
        let cut = [ControlMessage::UdpGsoSegments(&size)];
        let control = &cut[..usize::from(bytes.len() > segment)];
        let fd = self.socket.as_raw_fd();
        socket::sendmsg(fd, &[IoSlice::new(bytes)], control, MsgFlags::empty(), Some(&to)).map(drop)
    }

    #[inline]
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Option<Received> {
        #[repr(align(8))]
        struct Control([u8; 128]);
        let (mut control, mut into) = (Control([0; _]), [IoSliceMut::new(buffer)]);
        let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
        let message = socket::recvmsg(fd, &mut into, Some(&mut control.0), flags).ok()?;
        let source = socket_address(&message.address?)?;
        let mut received = Received {
            envelope: Envelope { source, destination: self.address.ip() },
            len: message.bytes,
            segment: message.bytes,
            class: 0,
            hops: HOPS,
            overrun: 0,
        };
        for control in message.cmsgs().into_iter().flatten() {
            use ControlMessageOwned::*;
            match control {
                UdpGroSegments(size) => received.segment = size as usize,
                Ipv4Tos(class) => received.class = class,
                Ipv6TClass(class) => received.class = class as u8,
                Ipv4Ttl(hops) | Ipv6HopLimit(hops) => received.hops = hops as u8,
                RxqOvfl(all) => {
                    received.overrun = all.wrapping_sub(std::mem::replace(&mut self.overruns, all))
                }
                _ => {}
            }
        }
        Some(received)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
