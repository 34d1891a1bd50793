//! A socket that has joined a channel, and the ways in which it leaves.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::time::Duration;

use cordage_stream::{Channel, Ends, Home, Mirror, Reading, Reason, addresses, now};
use rustix::io::FdFlags;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::buffers::Buffers;
use crate::distant::{self, Link};
use crate::socket::{Nature, Socket};
use crate::{hidden, process};

/// How long the peer's process is waited for, to send the unread bytes by TCP. It takes microseconds
/// unless that process has been stopped.
pub const RETURN_WAIT: Duration = Duration::from_millis(500);

/// A channel that is removed when its last holder lets go.
pub struct Joined(ManuallyDrop<Channel>);

impl std::ops::Deref for Joined {
    type Target = Channel;

    #[inline]
    fn deref(&self) -> &Channel {
        &self.0
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.close();
    }
}

pub struct Connection {
    pub channel: Arc<Joined>,
    /// What joins a distant channel to its other end.
    pub link: Option<Arc<Link>>,
    /// The descriptor by which this process last wrote.
    pub fd: AtomicI32,
    /// The courier has it.
    pub watched: AtomicBool,
    /// This process has written since the courier last looked.
    pub written: AtomicBool,
    /// The kernel has reported it by an edge, which is not repeated for what a read leaves in the socket.
    pub stirred: AtomicBool,
    /// Counts the reads that ran dry while recalled bytes were on their way.
    pub dry_reads: AtomicU32,
    /// The last read blocked, and the ring answered it.
    pub brisk: AtomicBool,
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
    let stdio = (fd <= libc::STDERR_FILENO).then_some(Reason::Stdio);
    let obstacle = || reason.or(process::obstacle()).or(stdio).or_else(|| socket.obstacle());
    let channel = match home.rejoin(cookie) {
        None if !due => return Found::NotYet,
        found => found.or_else(|| join(home, &socket, cookie)),
    };
    let Some(channel) = channel else { return Found::Nothing };
    let channel = Arc::new(Joined(ManuallyDrop::new(channel)));
    obstacle().inspect(|reason| channel.retire(*reason));
    let link = (channel.is_distant() && channel.retired().is_none()).then(|| {
        let station = distant::station(process::daemon()?)?;
        Link::new(station, channel.clone(), addresses(socket.fd())?).map(Arc::new)
    });
    let connection = Arc::new(Connection {
        channel,
        link: link.flatten(),
        fd: fd.into(),
        watched: false.into(),
        written: false.into(),
        stirred: false.into(),
        dry_reads: 0.into(),
        brisk: false.into(),
    });
    if let Some(link) = &connection.link {
        link.connection.get_or_init(|| Arc::downgrade(&connection));
        link.station.adopt(link.clone());
    }
    Found::Channel(connection)
}

/// Memory is shared only with the same user, and only where a daemon would allow direct traffic.
fn join(home: &'static Home, socket: &Socket, cookie: u64) -> Option<Channel> {
    let near = Ends::of(socket.fd()).ok().filter(|_| process::may_share());
    match near.filter(|ends| !ends.stranger || process::daemon().is_none()) {
        Some(ends) => home.join(ends).ok(),
        None => {
            let inode = process::daemon().and_then(|_| rustix::fs::fstat(socket.fd()).ok())?.st_ino;
            home.join_distant(cookie, inode).ok()
        }
    }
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
    pub fn socket(&self, fd: c_int, flags: c_int) -> Socket<'_> {
        let mut socket = Socket::new(fd, self.channel.cookie(), flags);
        socket.link = self.link.as_deref();
        socket
    }

    /// Sends by TCP what the peer has not read. False if some of it is still in the ring.
    pub fn flush(&self, fd: c_int) -> bool {
        let mut socket = self.socket(fd, 0);
        // The lock also waits out a writer that has not yet heard that it must stop.
        let idle = self.channel.outstanding().is_none() && self.link.is_none();
        idle || !socket.is_same() || self.channel.recall(&mut socket).is_some()
    }

    /// Has the peer do the same. False if unread bytes remain.
    pub fn fetch(&self, fd: c_int, deadline: Duration) -> bool {
        if let Some(link) = &self.link {
            link.dismiss(false);
            link.await_until(|| !Mirror(&self.channel).is_inviting());
            return !self.channel.is_readable();
        }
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
    for (fd, connection) in connections {
        connection.close_by(fd, deadline);
        connection.link.as_ref().inspect(|link| link.end());
    }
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
        self.link.as_ref().inspect(|link| link.end());
    }
}
