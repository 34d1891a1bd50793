//! Keeps the view's port counters live.
//!
//! The files in the view are placeholders. However one was reached, by a relative path too, its
//! descriptor is replaced by one that holds the fabric's total at that moment.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{AsRawFd, BorrowedFd};

use cordage_abi::view::{COUNTERS, DEVICES, ROOT};
use cordage_fabric::{Fabric, Options};
use rustix::fs::{MemfdFlags, fstat, memfd_create, stat};
use rustix::io::{FdFlags, fcntl_getfd, pwrite};

use super::view::root;
use crate::border::{Errno, Result, catch, keeping_errno, uncancellable};

/// # Safety
/// `fd` is what opening `path` has just returned.
#[inline]
pub unsafe fn refresh(path: *const c_char, fd: c_int) {
    if fd < 0 {
        return;
    }
    // SAFETY: the kernel took `path` for a string, and `fd` is open.
    let (path, fd) = unsafe { (CStr::from_ptr(path).to_bytes(), BorrowedFd::borrow_raw(fd)) };
    if let Some(index) = COUNTERS.iter().position(|name| path.ends_with(name.as_bytes())) {
        // On failure the placeholder's zero stands: there is no fabric to have counted anything.
        let _ = keeping_errno(|| uncancellable(|| catch(|| replace(index, fd))));
    }
}

#[cold]
fn replace(index: usize, fd: BorrowedFd<'_>) -> Result<()> {
    let name = COUNTERS[index];
    let (root, opened) = (root().ok_or(Errno(libc::ENOENT))?, fstat(fd)?);
    let is_placeholder = |device: &str| {
        let path = format!("{ROOT}/sys/class/infiniband/{device}/ports/1/counters/{name}");
        stat([root, path.as_bytes()].concat())
            .is_ok_and(|it| (it.st_dev, it.st_ino) == (opened.st_dev, opened.st_ino))
    };
    if !DEVICES.iter().any(|device| is_placeholder(device.name)) {
        return Ok(());
    }

    let totals = Fabric::open(&Options::from_env()?)?.snapshot()?.totals;
    // InfiniBand counts data in words of four bytes.
    let values: [u64; COUNTERS.len()] = [
        totals.bytes_sent / 4,
        totals.bytes_received / 4,
        totals.messages_sent,
        totals.messages_received,
        totals.drops,
    ];
    let live = memfd_create(name, MemfdFlags::CLOEXEC)?;
    pwrite(&live, format!("{}\n", values[index]).as_bytes(), 0)?;
    let flags = if fcntl_getfd(fd)?.contains(FdFlags::CLOEXEC) { libc::O_CLOEXEC } else { 0 };
    // SAFETY: both are open, and the program has not seen the one that is replaced.
    unsafe { libc::dup3(live.as_raw_fd(), fd.as_raw_fd(), flags) };
    Ok(())
}
