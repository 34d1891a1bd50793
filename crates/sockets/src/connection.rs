//! A socket that has joined a channel, and the ways in which it leaves.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;

use cordage_stream::{Channel, Ends, Reading, Reason, now};
use rustix::io::FdFlags;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::buffers::Buffers;
use crate::socket::{Nature, Socket};
use crate::{hidden, process};

/// How long the peer's process is waited for, to send the unread bytes by TCP. It takes microseconds
/// unless that process has been stopped.
const RETURN_WAIT: Duration = Duration::from_millis(500);

pub struct Connection {
    pub channel: ManuallyDrop<Channel>,
    /// The descriptor by which this process last wrote.
    pub fd: AtomicI32,
    /// The courier has it.
    pub watched: AtomicBool,
    /// This process has written since the courier last looked.
    pub written: AtomicBool,
    /// It is, or was, in an epoll set that reports only changes.
    pub edge_triggered: AtomicBool,
}

pub enum Found {
    /// The descriptor will never have a channel.
    Nothing,
    NotYet,
    Channel(Arc<Connection>),
}

/// Finds a descriptor's channel, making it if that is `due`. With a `reason`, it is given up at once.
pub fn find(fd: c_int, due: bool, reason: Option<Reason>) -> Found {
    let socket = Socket::new(fd, 0, 0);
    let home = match socket.nature() {
        Nature::Connected => process::home(),
        Nature::Connecting => return Found::NotYet,
        Nature::Other => None,
    };
    let Some((home, cookie)) = home.zip(socket.cookie()) else { return Found::Nothing };
    let channel = match home.rejoin(cookie) {
        Some(channel) => channel,
        None if !due => return Found::NotYet,
        None => match Ends::of(socket.fd()).map(|ends| home.join(ends)) {
            Ok(Ok(channel)) => channel,
            _ => return Found::Nothing,
        },
    };
    let connection = Arc::new(Connection {
        channel: ManuallyDrop::new(channel),
        fd: fd.into(),
        watched: false.into(),
        written: false.into(),
        edge_triggered: false.into(),
    });
    let stdio = (fd <= libc::STDERR_FILENO).then_some(Reason::Stdio);
    if let Some(reason) = reason.or(process::obstacle()).or(stdio).or_else(|| socket.obstacle()) {
        connection.channel.retire(reason);
    }
    Found::Channel(connection)
}

/// What becomes of unread bytes whose writer has died, when the descriptor leaves this library's sight.
#[derive(Clone, Copy, PartialEq)]
pub enum Orphans {
    /// The descriptor is replaced by one that holds them.
    Move,
    /// The same, but the socket's other holders can still read them. This is for an exec, which hands
    /// on descriptors that the new program may know nothing of.
    Copy,
}

impl Connection {
    #[inline]
    pub fn socket(&self, fd: c_int, flags: c_int) -> Socket {
        Socket::new(fd, self.channel.cookie(), flags)
    }

    /// Sends by TCP what the peer has not read.
    pub fn flush(&self, fd: c_int) {
        if self.channel.outstanding().is_some() {
            let mut socket = self.socket(fd, 0);
            if socket.is_same() {
                self.channel.recall(&mut socket);
            }
        }
    }

    /// Has the peer do the same. False if unread bytes remain.
    fn fetch(&self, fd: c_int, deadline: Duration) -> bool {
        let socket = self.socket(fd, 0);
        self.channel.turn_away();
        self.channel.await_empty(deadline, || socket.has_ended())
    }

    /// Before the descriptor is closed. The kernel resets a connection that is closed with bytes
    /// unread, so it must have those too.
    pub fn close(&self, fd: c_int) {
        self.close_by(fd, now() + RETURN_WAIT);
    }

    fn close_by(&self, fd: c_int, deadline: Duration) {
        self.flush(fd);
        if self.channel.is_readable() && self.socket(fd, 0).is_same() {
            self.fetch(fd, deadline);
        }
    }

    /// Puts every byte in the kernel, for a user of the socket that cannot see the channel. The channel
    /// is used again once somebody reads through this library.
    pub fn hand_over(&self, fd: c_int, orphans: Orphans) {
        self.flush(fd);
        let socket = self.socket(fd, 0);
        if !self.fetch(fd, now() + RETURN_WAIT) && socket.has_ended() && socket.is_same() {
            self.replace(fd, orphans);
        }
    }

    /// The same, for good.
    pub fn retire(&self, fd: c_int, reason: Reason) {
        self.channel.retire(reason);
        self.hand_over(fd, Orphans::Move);
    }

    /// Nothing can be put in the socket any more, so the rest of the stream goes in another.
    fn replace(&self, fd: c_int, orphans: Orphans) -> Option<()> {
        let mut socket = self.socket(fd, 0);
        let len = self.channel.count(|| rustix::io::ioctl_fionread(socket.fd())).ok()?;
        let mut rest = vec![0u8; len as usize];
        let part = libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() };
        // SAFETY: the one part is the vector, which outlives the buffers.
        let mut sink = unsafe { Buffers::new(fd, &part, 1, false) }?;
        let len =
            self.channel.receive(&mut socket, &mut sink, Reading { peek: true, thorough: true });
        let substitute = holding(&rest[..len.ok()?])?;
        if orphans == Orphans::Move {
            let part = libc::iovec { iov_len: len.ok()?, ..part };
            // SAFETY: nothing is written.
            let mut sink = unsafe { Buffers::new(fd, &part, 1, true) }?;
            self.channel.receive(&mut socket, &mut sink, Reading::default()).ok()?;
        }
        rustix::fs::fcntl_setfl(&substitute, rustix::fs::fcntl_getfl(socket.fd()).ok()?).ok()?;
        let closes = rustix::io::fcntl_getfd(socket.fd()).ok()?.contains(FdFlags::CLOEXEC);
        let flags = if closes { libc::O_CLOEXEC } else { 0 };
        let arguments = [substitute.as_raw_fd(), fd, flags].map(|it| it as usize);
        // SAFETY: the number stays open, and reads as it would have.
        unsafe { hidden::raw(libc::SYS_dup3, arguments) }.ok().map(drop)
    }
}

/// As [`Connection::close`] for all of them, with one wait.
pub fn close_all(connections: impl Iterator<Item = (c_int, Arc<Connection>)>) {
    let deadline = now() + RETURN_WAIT;
    connections.for_each(|(fd, connection)| connection.close_by(fd, deadline));
}

/// A descriptor that reads as `bytes` and then ends: a socket, unless they are too many for one.
fn holding(bytes: &[u8]) -> Option<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let (near, far) = net::socketpair(family, kind, SocketFlags::CLOEXEC, None).ok()?;
    let _ = net::sockopt::set_socket_send_buffer_size(&far, 2 * bytes.len() + 4096);
    if net::send(&far, bytes, SendFlags::DONTWAIT) == Ok(bytes.len()) {
        return Some(near);
    }
    let file = rustix::fs::memfd_create(c"cordage", rustix::fs::MemfdFlags::CLOEXEC).ok()?;
    (rustix::io::pwrite(&file, bytes, 0) == Ok(bytes.len())).then_some(file)
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::take(&mut self.channel) }.close();
    }
}
