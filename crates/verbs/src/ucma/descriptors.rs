//! Which descriptors are event channels. Every `write` and `close` asks, so asking takes no lock.
//!
//! A mark is a hint: a descriptor can be closed in ways that no hook sees, and its number used again.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One bit for each descriptor up to Linux's default ceiling. Pages that hold no mark cost nothing.
static MARKS: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
/// The file system that eventfds and epoll sets are on.
static ANONYMOUS: AtomicU64 = AtomicU64::new(0);

fn place(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    let fd = usize::try_from(fd).ok()?;
    Some((MARKS.get(fd / 64)?, 1 << (fd % 64)))
}

fn file_system(fd: RawFd) -> Option<u64> {
    // SAFETY: it is not -1, and a descriptor that is not open only makes the call fail.
    let fd = (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?;
    rustix::fs::fstat(fd).ok().map(|status| status.st_dev)
}

#[inline]
pub fn is_marked(fd: RawFd) -> bool {
    place(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

/// Whether it is what a thread reads from a channel that another has just freed. rping's event thread
/// does that if it is preempted after its last event, and has to wait as if it had come in time.
#[inline]
pub fn is_garbage(fd: RawFd) -> bool {
    fd != -1 && place(fd).is_none() && file_system(fd).is_none()
}

/// Whether a marked descriptor is still the kind of file that a channel is.
pub fn is_plausible(fd: RawFd) -> bool {
    file_system(fd) == Some(ANONYMOUS.load(Relaxed))
}

/// `None` if the number is too high.
pub fn mark(fd: RawFd) -> Option<()> {
    ANONYMOUS.store(file_system(fd)?, Relaxed);
    place(fd).map(|(word, bit)| _ = word.fetch_or(bit, Relaxed))
}

pub fn unmark(fd: RawFd) {
    if let Some((word, bit)) = place(fd) {
        word.fetch_and(!bit, Relaxed);
    }
}
