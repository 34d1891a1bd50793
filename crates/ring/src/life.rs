//! Learning of a process's death from things that the kernel releases.
//!
//! The [`Pulse`] is the truth and costs one load. The [`Lifeline`] wakes survivors who are asleep, and
//! exposes files left by a machine that lost power.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, OFlags};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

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
    first: *const u8,
    futex_offset: isize,
    pending: usize,
    entry: *const u8,
}

/// Room for two entries. The kernel finds every entry's futex at the same distance from it, so each
/// pulse's page is mapped again, behind a private one.
struct Twins(*mut u8);

impl Twins {
    /// Returns the places of the entries, each a page before its pulse.
    fn new(pulses: [&Pulse; 2]) -> io::Result<(Self, [*mut u8; 2])> {
        let (page, access) = (page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), 4 * page, access, MapFlags::PRIVATE)? };
        let (twins, mut entries) = (Self(start.cast()), [ptr::null_mut(); 2]);
        for (index, pulse) in pulses.into_iter().enumerate() {
            let (private, within) =
                (twins.0.wrapping_add(2 * index * page), pulse.0.as_ptr().addr() % page);
            let (shared, alias) =
                (pulse.0.as_ptr().wrapping_byte_sub(within), private.wrapping_add(page));
            if within + size_of::<usize>() > page {
                return Err(io::ErrorKind::InvalidInput.into());
            }
            // SAFETY: with an old size of zero the pulse's mapping stays, and the page replaced is ours.
            unsafe {
                mm::mremap_fixed(shared.cast(), 0, page, MremapFlags::MAYMOVE, alias.cast())?
            };
            entries[index] = private.wrapping_add(within);
        }
        Ok((twins, entries))
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and the kernel's list no longer leads to it.
        let _ = unsafe { mm::munmap(self.0.cast(), 4 * page_size()) };
    }
}

impl Pulse {
    /// Holds the pulse while `live` runs. If the thread dies first, the kernel releases it.
    ///
    /// The calling thread must use no robust pthread mutex, then or later.
    pub fn hold<R>(&self, live: impl FnOnce() -> R) -> io::Result<R> {
        self.hold_with(None, |_| live())
    }

    /// The same for two pulses in shared mappings. `live` is told whether the second is held, which
    /// some sandboxes do not allow.
    pub fn hold_with<R>(
        &self,
        other: Option<&Self>,
        live: impl FnOnce(bool) -> R,
    ) -> io::Result<R> {
        /// Withdraws the list before its memory goes away, when unwinding too.
        struct Held<'a>([Option<&'a Pulse>; 2]);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                // The first goes last: once it has, the second may be given to somebody else.
                self.0
                    .iter()
                    .rev()
                    .flatten()
                    .for_each(|it| it.0.store(OWNER_DIED, Ordering::Release));
                // SAFETY: a null list is valid; the kernel only stores the pointer.
                let _ = unsafe { set_robust_list(ptr::null()) };
            }
        }

        let twins = other.and_then(|other| Twins::new([other, self]).ok());
        let mut storage =
            RobustList { first: ptr::null(), futex_offset: 0, pending: 0, entry: ptr::null() };
        let list = &raw mut storage;
        // SAFETY: `list` points to a local, and the entries into that or into the twins' private pages.
        // Both outlive `held`, which withdraws them from the kernel.
        let registered = unsafe {
            if let Some((_, [first, second])) = &twins {
                first.cast::<*mut u8>().write_unaligned(*second);
                second.cast::<*mut RobustList>().write_unaligned(list);
                ((*list).first, (*list).futex_offset) = (*first, page_size() as isize);
            } else {
                let entry = (&raw const (*list).entry).cast::<u8>();
                ((*list).first, (*list).entry) = (entry, list.cast());
                (*list).futex_offset = (self.0.as_ptr() as isize).wrapping_sub(entry as isize);
            }
            set_robust_list(list)
        };
        let held = Held([Some(self), other.filter(|_| twins.is_some())]);
        registered?;
        let thread = rustix::thread::gettid().as_raw_nonzero().get() as u32;
        held.0.iter().flatten().for_each(|pulse| pulse.0.store(thread, Ordering::Release));
        let result = live(twins.is_some());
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
