//! Sparse files that several processes map.

use std::io;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, FallocateFlags, Mode};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// A layout that may live in memory which other processes write.
///
/// # Safety
/// The type must be `repr(C)` and hold nothing but atomic integers, at any depth: no address, and
/// nothing that a write of arbitrary bits at an arbitrary time could make invalid.
pub unsafe trait Shared: Sync {}

/// A mapping of a whole file as a `T`. Forked children do not inherit it.
///
/// Touching a hole in a full file system raises SIGBUS, so each part must be [reserved](Self::reserve)
/// by somebody before anybody reads or writes it.
#[derive(Debug)]
pub struct Segment<T: Shared>(NonNull<T>);

// SAFETY: a segment gives out nothing but `&T`, and `T` is `Sync`.
unsafe impl<T: Shared> Send for Segment<T> {}
// SAFETY: as above.
unsafe impl<T: Shared> Sync for Segment<T> {}

impl<T: Shared> Segment<T> {
    /// Sizes a new, empty file for a `T`, makes it private to its owner, and maps it.
    pub fn create(file: BorrowedFd<'_>) -> io::Result<Self> {
        fs::fchmod(file, Mode::RUSR | Mode::WUSR)?;
        fs::ftruncate(file, size_of::<T>() as u64)?;
        Self::open(file)
    }

    /// Maps a file. One of another size than a `T` is `InvalidData`.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::check_size(file)?;
        Self::open_array(file)
    }

    /// Maps a BPF array. It has no size to ask for, but the kernel refuses to map past its end.
    pub fn open_array(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(file, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Maps a file that is sealed against writing. Storing to it raises SIGSEGV.
    pub fn open_read_only(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::check_size(file)?;
        Self::map(file, ProtFlags::READ)
    }

    fn check_size(file: BorrowedFd<'_>) -> io::Result<()> {
        let right = fs::fstat(file)?.st_size as u64 == size_of::<T>() as u64;
        if right { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    fn map(file: BorrowedFd<'_>, access: ProtFlags) -> io::Result<Self> {
        let len = size_of::<T>();
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)? };
        let segment = Self(NonNull::new(start.cast()).ok_or(Errno::NOMEM)?);
        // A core dump would fill the holes.
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is our mapping, and neither advice changes its contents.
            unsafe { mm::madvise(start, len, advice)? };
        }
        Ok(segment)
    }

    fn offset_of<P: ?Sized>(&self, part: &P) -> usize {
        let offset = ptr::from_ref(part).cast::<u8>().addr().wrapping_sub(self.0.addr().get());
        assert!(offset <= size_of::<T>() && size_of_val(part) <= size_of::<T>() - offset);
        offset
    }

    /// Gives `part` its memory, or fails with `ENOSPC`. `file` is the segment's file.
    ///
    /// # Panics
    /// If `part` is not in the segment.
    pub fn reserve<P: ?Sized>(&self, file: BorrowedFd<'_>, part: &P) -> io::Result<()> {
        Self::allocate(file, self.offset_of(part) as u64, size_of_val(part) as u64)
    }

    /// The same for everything up to the end of `part`.
    pub fn reserve_through<P: ?Sized>(&self, file: BorrowedFd<'_>, part: &P) -> io::Result<()> {
        Self::allocate(file, 0, (self.offset_of(part) + size_of_val(part)) as u64)
    }

    fn allocate(file: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<()> {
        // tmpfs abandons the call for any signal, whatever SA_RESTART says.
        Ok(rustix::io::retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), offset, len))?)
    }

    /// As [`reserve`](Self::reserve), for one who no longer has the file. It needs Linux 5.14.
    pub fn populate<P: ?Sized>(&self, part: &P) -> io::Result<()> {
        let (offset, page) = (self.offset_of(part), rustix::param::page_size());
        let start = self.0.as_ptr().wrapping_byte_add(offset - offset % page).cast();
        let len = offset % page + size_of_val(part);
        // SAFETY: the range is in our mapping, and the advice does not change its contents.
        Ok(unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) }?)
    }

    /// [Populates](Self::populate) `part`, which takes all its page faults in one call. If that fails,
    /// `reserve` says why, or succeeds on an older kernel.
    pub fn populate_or<P: ?Sized, E>(
        &self,
        part: &P,
        reserve: impl FnOnce(&P) -> Result<(), E>,
    ) -> Result<(), E> {
        self.populate(part).or_else(|_| reserve(part))
    }

    /// Lets forked children inherit the mapping.
    pub fn bequeath(&self) -> io::Result<()> {
        // SAFETY: the range is our mapping, and the advice does not change its contents.
        Ok(unsafe { mm::madvise(self.0.as_ptr().cast(), size_of::<T>(), Advice::LinuxDoFork) }?)
    }

    /// Zeroes `part`, and gives the memory of its whole pages back where the file system can.
    ///
    /// # Panics
    /// If `part` is not in the segment.
    pub fn discard(&self, part: &[AtomicU64]) {
        let (offset, page) = (self.offset_of(part), rustix::param::page_size());
        let (front, rest) =
            part.split_at(((offset.next_multiple_of(page) - offset) / 8).min(part.len()));
        let (pages, back) = rest.split_at(rest.len() / (page / 8) * (page / 8));
        // SAFETY: the range is in our mapping, and is atomics, for which becoming zero is a store.
        let removed = unsafe {
            mm::madvise(pages.as_ptr().cast_mut().cast(), size_of_val(pages), Advice::LinuxRemove)
        };
        let kept = if removed.is_ok() { &[] } else { pages };
        [front, kept, back].into_iter().flatten().for_each(|word| word.store(0, Ordering::Relaxed));
    }
}

impl<T: Shared> Deref for Segment<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as large as a `T`, for which any bits are valid.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shared> Drop for Segment<T> {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and every reference into it borrowed from `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
