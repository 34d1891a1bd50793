//! Learning of a process's death from things that the kernel releases.
//!
//! The [`Pulse`] is the truth and costs one load. The [`Lifeline`] wakes survivors who are asleep, and
//! exposes files left by a machine that lost power.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, OFlags};

use crate::bell::{make_fifo, open_fifo};
use crate::fork::ParentOnly;

/// FUTEX_OWNER_DIED: what the kernel leaves in a robust futex whose holder has gone.
const OWNER_DIED: u32 = 0x4000_0000;

/// A robust futex in shared memory, held by one thread for as long as its endpoint lives.
#[derive(Debug)]
#[repr(transparent)]
pub struct Pulse(AtomicU32);

/// The kernel's `robust_list_head`, followed by our one entry. Unlike a pthread mutex, this keeps the
/// list's pointers out of shared memory.
#[repr(C)]
struct RobustList {
    first: *const *const RobustList,
    futex_offset: isize,
    pending: usize,
    entry: *const RobustList,
}

impl Pulse {
    /// Holds the pulse while `live` runs. If the thread dies first, the kernel releases it.
    ///
    /// The calling thread must use no robust pthread mutex, then or later.
    pub fn hold<R>(&self, live: impl FnOnce() -> R) -> io::Result<R> {
        /// Withdraws the list before its memory goes away, when unwinding too.
        struct Held<'a>(&'a Pulse);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                self.0.0.store(OWNER_DIED, Ordering::Release);
                // SAFETY: a null list is valid; the kernel only stores the pointer.
                let _ = unsafe { set_robust_list(ptr::null()) };
            }
        }

        let mut storage =
            RobustList { first: ptr::null(), futex_offset: 0, pending: 0, entry: ptr::null() };
        let list = &raw mut storage;
        // SAFETY: `list` points to a local that outlives `held`, which withdraws it from the kernel.
        let registered = unsafe {
            let entry = &raw const (*list).entry;
            (*list).first = entry;
            (*list).entry = list;
            (*list).futex_offset = (self.0.as_ptr() as isize).wrapping_sub(entry as isize);
            set_robust_list(list)
        };
        let held = Held(self);
        registered?;
        self.0.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, Ordering::Release);
        let result = live();
        drop(held);
        Ok(result)
    }

    /// Whether the pulse was held and has been released. All that the holder wrote is then visible.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.0.load(Ordering::Acquire) & OWNER_DIED != 0
    }
}

/// # Safety
/// `list` must be null, or stay valid until it is replaced.
unsafe fn set_robust_list(list: *const RobustList) -> io::Result<()> {
    // SAFETY: the caller's promise; the length is that of the head alone.
    match unsafe { libc::syscall(libc::SYS_set_robust_list, list, 3 * size_of::<usize>()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The only reading end of a named pipe through which nothing is ever sent.
#[derive(Debug)]
pub struct Lifeline {
    _reader: ParentOnly,
}

impl Lifeline {
    /// Makes a lifeline under the name `draft` and renames it, so that `name` is never seen unheld.
    pub fn create(dir: BorrowedFd<'_>, draft: &str, name: &str) -> io::Result<Self> {
        make_fifo(dir, draft)?;
        let reader = ParentOnly::new(open_fifo(dir, draft, OFlags::RDONLY)?);
        fs::renameat(dir, draft, dir, name)?;
        Ok(Self { _reader: reader })
    }
}

/// A descriptor that polls as an error once somebody's [`Lifeline`] is gone.
#[derive(Debug)]
pub struct Watch(OwnedFd);

impl Watch {
    /// Watches a lifeline; `None` if it is gone already.
    pub fn open(dir: BorrowedFd<'_>, name: &str) -> io::Result<Option<Self>> {
        match open_fifo(dir, name, OFlags::WRONLY) {
            Ok(fd) => Ok(Some(Self(fd))),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
