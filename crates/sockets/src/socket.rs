//! The kernel's socket, as a channel sees it.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use cordage_ring::Bytes;
use cordage_stream::{Note, Reason, Reclaimed, Sending, Wire};
use libc::{IPPROTO_TCP, SOL_SOCKET, iovec};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};

use crate::border::HeldSignals;
use crate::distant::Link;
use crate::hidden::raw;

/// Together they are the quarter of an hour for which TCP repeats data that is not acknowledged.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBES: u32 = 90;

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECEIVED: u8 = 3;
const FIN_WAIT_1: u8 = 4;
const FIN_WAIT_2: u8 = 5;
const CLOSE_WAIT: u8 = 8;
const LISTEN: u8 = 10;

const SO_TIMESTAMP_NEW: c_int = 63;
const SO_TIMESTAMPNS_NEW: c_int = 64;
const SO_TIMESTAMPING_NEW: c_int = 65;

/// The options that only the kernel's queues can honour, each with its value when it is off.
const KERNEL_OPTIONS: [(c_int, c_int, c_int); 13] = [
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (SOL_SOCKET, libc::SO_TIMESTAMP, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (SOL_SOCKET, SO_TIMESTAMP_NEW, 0),
    (SOL_SOCKET, SO_TIMESTAMPNS_NEW, 0),
    (SOL_SOCKET, SO_TIMESTAMPING_NEW, 0),
    (SOL_SOCKET, libc::SO_MAX_PACING_RATE, -1),
    (IPPROTO_TCP, libc::TCP_INQ, 0),
    (IPPROTO_TCP, libc::TCP_ULP, 0),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0),
    (IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, 0),
];

/// Whether setting this option may take the connection off its channel.
pub fn needs_kernel(level: c_int, name: c_int) -> bool {
    KERNEL_OPTIONS.iter().any(|option| (option.0, option.1) == (level, name))
}

/// The part of `struct tcp_info` that Linux 4.19 has.
#[repr(C)]
struct Info {
    state: u8,
    _a: [u8; 119],
    bytes_acked: u64,
    bytes_received: u64,
    _b: [u8; 8],
    notsent_bytes: u32,
    _c: [u8; 52],
    bytes_sent: u64,
    bytes_retrans: u64,
}

const _: () = assert!(size_of::<Info>() == 216);

impl Info {
    fn written(&self) -> u64 {
        self.bytes_sent.wrapping_sub(self.bytes_retrans).wrapping_add(self.notsent_bytes.into())
    }
}

/// What a descriptor is.
#[derive(PartialEq)]
pub enum Nature {
    Connected,
    Connecting,
    Other,
}

/// A descriptor, for the length of one of the program's calls.
pub struct Socket<'a> {
    pub link: Option<&'a Link>,
    fd: c_int,
    /// The socket that it is expected to be.
    cookie: u64,
    /// `MSG_DONTWAIT` was given, or else what the descriptor says, once that is known.
    blocking: Option<bool>,
    signals: Option<HeldSignals>,
    /// The kernel's two counts of the written bytes have been seen to differ.
    pub miscounted: bool,
}

impl Socket<'_> {
    #[inline]
    pub fn new(fd: c_int, cookie: u64, flags: c_int) -> Self {
        let blocking = (flags & libc::MSG_DONTWAIT != 0).then_some(false);
        Self { link: None, fd, cookie, blocking, signals: None, miscounted: false }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the program has lent the number to this call. If it is closed, calls on it fail.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    /// Fills in as much of a `T` as the option has, and returns how much that was.
    ///
    /// # Safety
    /// Any bits are a `T`.
    #[inline]
    unsafe fn option<T>(&self, level: c_int, name: c_int) -> Option<(T, usize)> {
        let mut len = size_of::<T>() as libc::socklen_t;
        // SAFETY: the caller's promise, and the kernel writes no more than `len` bytes.
        unsafe {
            let mut value: T = std::mem::zeroed();
            let result = libc::getsockopt(self.fd, level, name, (&raw mut value).cast(), &mut len);
            (result == 0).then_some((value, len as usize))
        }
    }

    fn number(&self, level: c_int, name: c_int) -> Option<c_int> {
        // SAFETY: any bits are an integer.
        unsafe { self.option(level, name) }.map(|(value, _)| value)
    }

    #[inline]
    fn info(&self) -> Option<Info> {
        // SAFETY: it is integers throughout.
        let (info, len) = unsafe { self.option(IPPROTO_TCP, libc::TCP_INFO) }?;
        (len == size_of::<Info>()).then_some(info)
    }

    fn queue(&self, which: libc::Ioctl) -> Option<u64> {
        let mut len: c_int = 0;
        // SAFETY: these requests store one integer.
        unsafe { raw(libc::SYS_ioctl, [self.fd as usize, which as usize, &raw mut len as usize]) }
            .ok()?;
        len.try_into().ok()
    }

    pub fn nature(&self) -> Nature {
        let is_tcp = || self.number(SOL_SOCKET, libc::SO_PROTOCOL) == Some(IPPROTO_TCP);
        match self.info().filter(|_| is_tcp()).map(|info| info.state) {
            None | Some(LISTEN) => Nature::Other,
            Some(SYN_SENT | SYN_RECEIVED) => Nature::Connecting,
            Some(_) => Nature::Connected,
        }
    }

    pub fn cookie(&self) -> Option<u64> {
        sockopt::socket_cookie(self.fd()).ok()
    }

    /// Whether the number still means the same socket.
    pub fn is_same(&self) -> bool {
        self.cookie() == Some(self.cookie)
    }

    /// The bytes that have arrived by TCP, and one more after a FIN.
    pub fn received(&self) -> Option<u64> {
        self.info().map(|info| info.bytes_received)
    }

    /// Whether the peer has sent its last byte.
    pub fn has_ended(&self) -> bool {
        !self.info().is_some_and(|info| matches!(info.state, ESTABLISHED | FIN_WAIT_1 | FIN_WAIT_2))
    }

    /// Why only the kernel can serve this socket as it is now set up, if that is so.
    pub fn obstacle(&self) -> Option<Reason> {
        let is_on = |&(level, name, off): &_| self.number(level, name).is_some_and(|it| it != off);
        let signals = rustix::fs::fcntl_getfl(self.fd()).is_ok_and(|it| it.contains(OFlags::ASYNC));
        (signals || KERNEL_OPTIONS.iter().any(is_on)).then_some(Reason::Option)
    }

    /// Which of these events it has now, or an error or a hang-up. `poll` and epoll number them alike.
    pub fn poll(&self, events: u32) -> u32 {
        let events = PollFlags::from_bits_retain(events as u16);
        let mut entry = [PollFd::from_borrowed_fd(self.fd(), events)];
        // Even a poll that does not wait is ended by a signal, if it has nothing to report.
        let _ = rustix::event::poll(&mut entry, Some(&Timespec::default()));
        entry[0].revents().difference(PollFlags::NVAL).bits().into()
    }

    /// A far end whose bytes the fabric has lost resets the connection. That is one segment, and what
    /// lost the bytes may lose it too. A reader would then wait for ever, unless its kernel asks.
    fn keep_alive(&self) -> Result<()> {
        if sockopt::socket_keepalive(self.fd())? {
            return Ok(());
        }
        sockopt::set_tcp_keepidle(self.fd(), PROBE_EVERY)?;
        sockopt::set_tcp_keepintvl(self.fd(), PROBE_EVERY)?;
        sockopt::set_tcp_keepcnt(self.fd(), PROBES)?;
        sockopt::set_socket_keepalive(self.fd(), true)
    }

    pub fn timeout(&self, which: Timeout) -> Option<Duration> {
        sockopt::socket_timeout(self.fd(), which).ok().flatten()
    }
}

impl Wire for Socket<'_> {
    #[inline]
    fn sending(&mut self) -> Option<Sending> {
        let info = self.info().filter(|info| matches!(info.state, ESTABLISHED | CLOSE_WAIT))?;
        Some(Sending {
            written: info.written(),
            backlog: info.notsent_bytes != 0,
            established: info.state == ESTABLISHED,
        })
    }

    fn room(&mut self, written: u64) -> Option<u64> {
        // A packet that a filter drops is counted as sent twice, so sequence numbers are the check.
        let (before, queued, after) = (self.info()?, self.queue(libc::TIOCOUTQ)?, self.info()?);
        let still = |info: &Info| (info.bytes_acked, info.written());
        if still(&before) != still(&after) || after.written() != written || !self.is_same() {
            return None;
        }
        // The side that connected counts its SYN as well.
        self.miscounted = (after.bytes_acked + queued).wrapping_sub(written) > 1;
        let buffer =
            sockopt::socket_send_buffer_size(self.fd()).ok().filter(|_| !self.miscounted)?;
        // Half of the buffer is for the kernel's own overhead.
        (buffer as u64 / 2).checked_sub(queued)
    }

    fn send(&mut self, pieces: [Bytes<'_>; 2]) -> usize {
        let mut parts =
            pieces.map(|it| iovec { iov_base: it.as_ptr().cast_mut().cast(), iov_len: it.len() });
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
        // SAFETY: all zeros is an empty message, and the kernel only reads the pieces.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len());
            raw(libc::SYS_sendmsg, [self.fd as usize, &raw const message as usize, flags])
        };
        self.push();
        sent.unwrap_or(0)
    }

    fn push(&mut self) {
        // Replies that go by the ring carry no acknowledgement, for which Nagle's algorithm would wait.
        if self.queue(libc::SIOCOUTQNSD).is_some_and(|unsent| unsent != 0)
            && let Ok(before) = sockopt::tcp_nodelay(self.fd())
        {
            let _ = sockopt::set_tcp_nodelay(self.fd(), true);
            let _ = sockopt::set_tcp_nodelay(self.fd(), before);
        }
    }

    fn taken(&mut self) -> Option<u64> {
        let mut before = self.info()?;
        loop {
            let (queued, after) = (self.queue(libc::FIONREAD)?, self.info()?);
            if (before.bytes_received, before.state) == (after.bytes_received, after.state) {
                // A FIN counts as a byte.
                let ended = !matches!(after.state, ESTABLISHED | FIN_WAIT_1 | FIN_WAIT_2);
                return Some(after.bytes_received.saturating_sub(queued + u64::from(ended)));
            }
            before = after;
        }
    }

    // The suppression for valgrind names it.
    #[inline(never)]
    fn available(&mut self, limit: usize) -> Result<usize> {
        let flags = (libc::MSG_PEEK | libc::MSG_TRUNC | libc::MSG_DONTWAIT) as usize;
        // SAFETY: with `MSG_TRUNC`, TCP writes nothing.
        let available = unsafe { raw(libc::SYS_recvfrom, [self.fd as usize, 0, limit, flags]) }?;
        // TCP may have overtaken bytes that are still on the fabric.
        if self.link.is_none_or(Link::fence) { Ok(available) } else { Err(Errno::AGAIN) }
    }

    fn is_blocking(&mut self) -> bool {
        let ask =
            || rustix::fs::fcntl_getfl(self.fd()).is_ok_and(|it| !it.contains(OFlags::NONBLOCK));
        let blocking = self.blocking.unwrap_or_else(ask);
        *self.blocking.insert(blocking)
    }

    fn hold_signals(&mut self) {
        self.signals.get_or_insert_with(HeldSignals::new);
    }

    fn is_signalled(&mut self) -> bool {
        self.signals.as_ref().is_some_and(|signals| signals.waiting().is_some())
    }

    fn invite(&mut self) {
        if let Some(link) = self.link {
            let _ = self.keep_alive();
            link.tell(Note::Invite);
        }
    }

    #[inline]
    fn forward(&mut self) {
        self.link.inspect(|link| link.forward());
    }

    fn await_reader(&mut self, moved: impl Fn() -> bool) -> bool {
        self.link.is_some_and(|link| link.await_until(moved))
    }

    fn reclaim(&mut self) -> Reclaimed {
        self.link.map_or(Reclaimed::Yes, Link::reclaim)
    }

    fn release(&mut self, sent: u64) {
        self.link.inspect(|link| link.release(sent));
    }

    fn abort(&mut self) {
        let _ = rustix::net::connect_unspec(self.fd());
    }
}
