//! Finding the other end of a connection, by asking the kernel.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use crate::Reason;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const TCP_LISTEN: u8 = 10;

/// The two sockets of one connection. A cookie is a number that the kernel never gives another socket.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// This end's cookie.
    pub ours: u64,
    /// The other end's.
    pub theirs: u64,
    /// This end's inode number.
    pub inode: u64,
}

/// A connected socket's own address and its peer's, as IPv4 addresses if they are.
pub fn addresses(socket: BorrowedFd<'_>) -> Option<(SocketAddr, SocketAddr)> {
    let plain = |address: net::SocketAddrAny| {
        let mut address = SocketAddr::try_from(address).ok()?;
        address.set_ip(address.ip().to_canonical());
        Some(address)
    };
    Some((plain(net::getsockname(socket).ok()?)?, plain(net::getpeername(socket).ok()??)?))
}

impl Ends {
    /// Looks for the other end in the socket's own network namespace.
    pub fn of(socket: BorrowedFd<'_>) -> Result<Self, Reason> {
        let (local, remote) = addresses(socket).ok_or(Reason::Elsewhere)?;
        let ours = net::sockopt::socket_cookie(socket).map_err(|_| Reason::Resources)?;
        let inode = rustix::fs::fstat(socket).map_err(|_| Reason::Resources)?.st_ino;
        let (family, kind) = (AddressFamily::NETLINK, SocketType::DGRAM);
        let kernel = net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG));
        let kernel = kernel.map_err(|_| Reason::Resources)?;
        // The answers are about this thread's namespace, which need not be the socket's.
        if look_up(&kernel, local, remote) != Some(ours) {
            return Err(Reason::Elsewhere);
        }
        let theirs = look_up(&kernel, remote, local).filter(|theirs| *theirs != ours);
        Ok(Self { ours, theirs: theirs.ok_or(Reason::Elsewhere)?, inode })
    }
}

/// The cookie of the TCP socket at `local` that is connected to `remote`. See `sock_diag(7)`.
fn look_up(kernel: &OwnedFd, local: SocketAddr, remote: SocketAddr) -> Option<u64> {
    let mut request = [0; 72];
    let mut put = |at: usize, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, &72u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &NLM_F_REQUEST.to_ne_bytes());
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    put(16, &[family.as_raw() as u8, net::ipproto::TCP.as_raw().get() as u8]);
    put(20, &[0xff; 4]);
    for (port, address, end) in [(24, 28, local), (26, 44, remote)] {
        put(port, &end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => put(address, &ip.octets()),
            IpAddr::V6(ip) => put(address, &ip.octets()),
        }
    }
    if let SocketAddr::V6(local) = local {
        put(60, &local.scope_id().to_ne_bytes());
    }
    put(64, &[0xff; 8]);
    net::send(kernel, &request, SendFlags::empty()).ok()?;

    let mut reply = [0; 512];
    let (len, _) = net::recv(kernel.as_fd(), &mut reply, RecvFlags::DONTWAIT).ok()?;
    let found = len >= 88 && reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    // Without such a connection, the kernel answers with the port's listener.
    let half = |at: usize| reply[at..].first_chunk().map(|half| u32::from_ne_bytes(*half).into());
    let (low, high): (u64, u64) = (half(60)?, half(64)?);
    (found && reply[17] != TCP_LISTEN).then_some(high << 32 | low)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn each_end_finds_the_other_and_no_third() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = || {
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let server = listener.accept().unwrap().0;
            [&client, &server].map(|end| Ends::of(end.as_fd()).unwrap())
        };
        let ([client, server], [other, _]) = (connect(), connect());
        assert_eq!((client.ours, client.theirs), (server.theirs, server.ours));
        assert!(other.theirs != client.theirs && client.ours != client.theirs);
        assert_eq!(Ends::of(listener.as_fd()).unwrap_err(), Reason::Elsewhere);
    }
}
