//! Finding the other end of a connection, by asking the kernel.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use cordage_link::tcp::Sockets;
use rustix::net;

use crate::Reason;

/// The two sockets of one connection. A cookie is a number that the kernel never gives another socket.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// This end's cookie.
    pub ours: u64,
    /// The other end's.
    pub theirs: u64,
    /// This end's inode number.
    pub inode: u64,
    /// Whether another user made or accepted the other end.
    pub stranger: bool,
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
        let sockets = Sockets::open().map_err(|_| Reason::Resources)?;
        // The answers are about this thread's namespace, which need not be the socket's.
        sockets.find(local, remote).filter(|it| it.cookie == ours).ok_or(Reason::Elsewhere)?;
        let theirs = sockets.find(remote, local).filter(|it| it.cookie != ours);
        let theirs = theirs.ok_or(Reason::Elsewhere)?;
        let stranger = theirs.is_open && theirs.user != rustix::process::geteuid().as_raw();
        Ok(Self { ours, theirs: theirs.cookie, inode, stranger })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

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
