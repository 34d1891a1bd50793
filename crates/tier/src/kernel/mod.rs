//! Linux's interfaces to another process's memory.

pub mod faults;
pub mod maps;

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;

/// An `ioctl` that reads and writes `N` words, numbered as `_IOWR` does.
///
/// # Safety
/// Whatever addresses of this process the words hold must be good for what the call does with them.
unsafe fn call<const N: usize>(
    fd: impl AsFd,
    (group, number): (u8, u8),
    words: &mut [u64; N],
) -> Result<usize, Errno> {
    // SAFETY: the caller's promise.
    unsafe { call_as(fd, libc::_IOWR::<[u64; N]>(group.into(), number.into()), words) }
}

/// # Safety
/// As for [`call`], and `request` takes no more than `words`.
unsafe fn call_as(fd: impl AsFd, request: libc::Ioctl, words: &mut [u64]) -> Result<usize, Errno> {
    // SAFETY: the caller's promise.
    let result = unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, words.as_mut_ptr()) };
    let errno = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(result).map_err(|_| errno())
}
