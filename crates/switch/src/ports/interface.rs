//! Asking the kernel about network interfaces.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Result, ensure};

pub(super) fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"/:%".contains(&byte);
    ensure!(
        (1..libc::IFNAMSIZ).contains(&name.len()) && name.bytes().all(is_plain),
        "{name:?} is not an interface's name: that is 1 to 15 characters, without /, : and %"
    );
    Ok(())
}

/// An `ifreq`. It starts as zeros and is plain data, so any of its members can be read.
pub(super) struct Request(pub libc::ifreq);

impl Request {
    pub fn named(name: &str) -> Self {
        // SAFETY: it is plain data.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = byte as _;
        }
        Self(request)
    }

    /// `call` is one of those that take an `ifreq` without a pointer in it.
    pub fn ask(&mut self, fd: BorrowedFd<'_>, call: libc::c_ulong) -> io::Result<&Self> {
        // SAFETY: such a call reads and writes only the structure.
        match unsafe { libc::ioctl(fd.as_raw_fd(), call, &raw mut self.0) } {
            0 => Ok(self),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// An index or an MTU.
    pub fn number(&self) -> i32 {
        // SAFETY: see the type.
        unsafe { self.0.ifr_ifru.ifru_ifindex }
    }

    pub fn flags(&self) -> i32 {
        // SAFETY: see the type.
        unsafe { self.0.ifr_ifru.ifru_flags }.into()
    }

    pub fn address(&self) -> libc::sockaddr {
        // SAFETY: see the type.
        unsafe { self.0.ifr_ifru.ifru_hwaddr }
    }
}
