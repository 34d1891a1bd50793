//! Trunks over TCP, plain or with mutual TLS.

mod tls;

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use cordage_policy::config::cluster::{Cluster, Host};
use cordage_ring::Bytes;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use self::tls::Tls;
use crate::{Carrier, Stream};

/// What the kernel may hold of a stream without having sent it. The rest waits where weights apply.
const UNSENT: libc::c_int = 256 << 10;

/// The carrier that works on any IP network.
pub struct Tcp {
    listener: TcpListener,
    /// This host's address, by which a plain peer knows it.
    source: IpAddr,
    tls: Option<Tls>,
}

fn socket(address: SocketAddr) -> io::Result<std::os::fd::OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

impl Tcp {
    /// Reads the certificates, and listens.
    pub fn open(cluster: &Cluster) -> Result<Self> {
        let tls = cluster.tls.as_ref().map(|files| Tls::load(files, &cluster.name)).transpose()?;
        let listen = || -> io::Result<_> {
            let socket = socket(cluster.listen)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &cluster.listen)?;
            net::listen(&socket, 4096)?;
            Ok(socket.into())
        };
        let listener =
            listen().with_context(|| format!("cannot listen for trunks on {}", cluster.listen))?;
        Ok(Self { listener, source: cluster.own().address.ip(), tls })
    }
}

impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Carrier for Tcp {
    fn name(&self) -> &'static str {
        if self.tls.is_some() { "tls" } else { "plain" }
    }

    fn accept(&mut self) -> io::Result<Box<dyn Stream>> {
        let socket =
            net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        let plain = Plain::new(socket.into())?;
        match &self.tls {
            Some(tls) => tls.accept(plain),
            None => Ok(Box::new(plain)),
        }
    }

    fn dial(&mut self, host: &Host) -> io::Result<Box<dyn Stream>> {
        let socket = socket(host.address)?;
        if self.tls.is_none() && self.source.is_ipv4() == host.address.is_ipv4() {
            // Behind a translator the address is not ours to bind, and the kernel chooses.
            let _ = net::bind(&socket, &SocketAddr::new(self.source, 0));
        }
        match net::connect(&socket, &host.address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        let plain = Plain::new(socket.into())?;
        match &self.tls {
            Some(tls) => tls.dial(plain, &host.name),
            None => Ok(Box::new(plain)),
        }
    }

    fn reload(&mut self, cluster: &Cluster) -> Result<()> {
        if let (Some(tls), Some(files)) = (&mut self.tls, &cluster.tls) {
            *tls = Tls::load(files, &cluster.name)?;
        }
        Ok(())
    }
}

struct Plain {
    socket: TcpStream,
}

impl Plain {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let (level, name) = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
        // SAFETY: the value is an int of that size. A kernel without the option merely holds more.
        unsafe {
            libc::setsockopt(socket.as_raw_fd(), level, name, std::ptr::from_ref(&UNSENT).cast(), 4)
        };
        Ok(Self { socket })
    }
}

impl AsFd for Plain {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Stream for Plain {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(&self.socket, into, RecvFlags::empty())?.0)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.socket, bytes, SendFlags::NOSIGNAL)?)
    }

    fn write_through(&mut self, parts: &[Bytes<'_>]) -> io::Result<usize> {
        let part = |it: &Bytes<'_>| libc::iovec {
            iov_base: it.as_ptr().cast_mut().cast(),
            iov_len: it.len(),
        };
        let mut parts: Vec<_> = parts.iter().map(part).collect();
        // SAFETY: zero is a valid header. The kernel only reads the parts, which are readable.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
            libc::sendmsg(self.socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn source(&self) -> Option<SocketAddr> {
        let source = self.socket.peer_addr().ok()?;
        Some(SocketAddr::new(source.ip().to_canonical(), source.port()))
    }

    fn check_identity(&self, host: &Host) -> Result<(), String> {
        match self.source().is_some_and(|source| host.ips().any(|ip| ip == source.ip())) {
            true => Ok(()),
            false => Err(format!(
                "it claims to be host {}, whose address is {}",
                host.name,
                host.address.ip()
            )),
        }
    }
}
