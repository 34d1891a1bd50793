//! Waits for an event as a call on the kernel's device would.
//!
//! The calls are libc's, so that a thread can be cancelled in them. Nothing is owned meanwhile.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;

use cordage_ring::process::{can_interrupt, restarts};

use crate::border::errno;

unsafe extern "C-unwind" {
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// Whether a read of the descriptor would wait.
pub fn blocks(fd: RawFd) -> bool {
    // SAFETY: this command takes no argument.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    flags & libc::O_NONBLOCK == 0
}

/// Returns when the channel `fd` may have an event. `mixed` says that it is the kernel's channel too.
pub fn wait(fd: RawFd, mixed: bool) -> Result<(), c_int> {
    if !mixed {
        let mut count = 0u64;
        // SAFETY: the buffer has that size.
        let got = unsafe { read(fd, (&raw mut count).cast(), size_of::<u64>()) };
        return if got < 0 { Err(errno()) } else { Ok(()) };
    }
    let blocks = blocks(fd);
    loop {
        let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry.
        match unsafe { poll(&raw mut wanted, 1, if blocks { -1 } else { 0 }) } {
            0 => return Err(libc::EAGAIN),
            1 if wanted.revents & libc::POLLNVAL != 0 => return Err(libc::EBADF),
            1 => return Ok(()),
            _ => match errno() {
                libc::EINTR if every_handler_restarts() => {}
                error => return Err(error),
            },
        }
    }
}

/// Finishes a wait whose channel another thread has closed since the call began, and returns its error.
///
/// A call into the kernel keeps the file open and so goes on waiting. rping counts on that: it closes the
/// channel under its event thread, which ends the process with an error if its wait fails.
pub fn on_closed(fd: RawFd) -> c_int {
    // SAFETY: this command takes no argument.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    if flags >= 0 && flags & libc::O_NONBLOCK != 0 {
        return libc::EAGAIN;
    }
    loop {
        // SAFETY: there are no entries.
        unsafe { poll(std::ptr::null_mut(), 0, -1) };
        if !every_handler_restarts() {
            return libc::EINTR;
        }
    }
}

/// `poll` never restarts and does not say which signal came, so all that could have are asked.
fn every_handler_restarts() -> bool {
    restarts(can_interrupt) != Some(false)
}
