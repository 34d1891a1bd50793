//! Doorbells. Without a daemon they are named pipes, which cross containers that share only a directory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::net::SendFlags;

pub(crate) fn make_fifo(dir: BorrowedFd<'_>, name: &str) -> io::Result<()> {
    Ok(fs::mknodat(dir, name, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?)
}

pub(crate) fn open_fifo(dir: BorrowedFd<'_>, name: &str, access: OFlags) -> io::Result<OwnedFd> {
    let flags = access | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    Ok(fs::openat(dir, name, flags, Mode::empty())?)
}

/// A doorbell. It is readable from a ring until the owner silences it.
#[derive(Debug)]
pub struct Bell {
    fd: OwnedFd,
    is_socket: bool,
}

impl Bell {
    /// Makes a new doorbell in `dir`.
    pub fn create(dir: BorrowedFd<'_>, name: &str) -> io::Result<Self> {
        make_fifo(dir, name)?;
        Self::open(dir, name)
    }

    /// Opens somebody's doorbell.
    pub fn open(dir: BorrowedFd<'_>, name: &str) -> io::Result<Self> {
        // Being a reader too means that ringing a dead owner raises no SIGPIPE.
        open_fifo(dir, name, OFlags::RDWR).map(Self::counter)
    }

    /// A non-blocking eventfd, or anything else that is rung by writing eight bytes.
    pub fn counter(fd: OwnedFd) -> Self {
        Self { fd, is_socket: false }
    }

    /// One end of a stream socket. Ringing it cannot be made to block by those who share it.
    pub fn socket(fd: OwnedFd) -> Self {
        Self { fd, is_socket: true }
    }

    /// Wakes the owner. Never blocks.
    pub fn ring(&self) {
        // The only failure is a full pipe, which is readable already.
        let _ = match self.is_socket {
            true => rustix::net::send(&self.fd, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
            false => rustix::io::write(&self.fd, &1u64.to_ne_bytes()),
        };
    }

    /// Forgets the rings so far.
    pub fn silence(&self) {
        // An empty pipe is silent already, and rings beyond the buffer cause one more wake-up.
        let _ = rustix::io::read(&self.fd, &mut [0; 1024]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
