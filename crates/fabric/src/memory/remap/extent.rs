//! A run of pages that has been moved.
//!
//! The mapping that held them is kept aside, empty. Putting that one back, and not a new one, restores its
//! flags and its policy, and lets the kernel join it to its neighbours again.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering};

use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::areas::{self, Area, Backing};
use super::others::{Barrier, Exclusive, is_alone};
use super::{Span, common, fitness};
use crate::memory::mappable::{self, KEPT, Origin};

/// The most that is moved at once. For a moment it is in memory twice.
const MAX_LEN: usize = 1 << 30;
const KEEP_SOURCE: MremapFlags = MremapFlags::MAYMOVE.union(MremapFlags::DONTUNMAP);

/// What hooks and fork handlers know of an extent. It changes only under an [`Exclusive`].
pub(super) struct Slot {
    /// Zero if it is free. It is set last.
    token: AtomicU64,
    start: AtomicUsize,
    len: AtomicUsize,
    aside: AtomicUsize,
    descriptor: AtomicI32,
    inode: AtomicU64,
}

static SLOTS: [Slot; KEPT] = [const {
    Slot {
        token: AtomicU64::new(0),
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        aside: AtomicUsize::new(0),
        descriptor: AtomicI32::new(-1),
        inode: AtomicU64::new(0),
    }
}; KEPT];

fn at(address: usize) -> *mut c_void {
    address as *mut c_void
}

impl Slot {
    pub(super) fn in_use() -> impl Iterator<Item = &'static Self> {
        SLOTS.iter().filter(|slot| slot.token() != 0)
    }

    /// Passes each mapping of moved pages to `each`, wherever it is now. False if not all could be read.
    pub(super) fn each_area(mut each: impl FnMut(&'static Self, Area)) -> bool {
        let mut reached_stack = false;
        areas::search(c"/proc/thread-self/maps", |line| {
            reached_stack |= line.ends_with("[stack]");
            let area = Area::parse(line)?;
            let slot = Self::in_use().find(|slot| area.backing == Backing::File(slot.token()))?;
            if area.span.len() != mappable::view_len(slot.span().len()) {
                each(slot, area);
            }
            None::<()>
        });
        reached_stack
    }

    fn token(&self) -> u64 {
        self.token.load(Ordering::Acquire)
    }

    /// Where its pages were when they were moved.
    pub(super) fn span(&self) -> Span {
        let start = self.start.load(Ordering::Relaxed);
        start..start + self.len.load(Ordering::Relaxed)
    }

    /// How they were mapped then, which is all that is known where `/proc` cannot be read.
    pub(super) fn first_area(&self) -> Area {
        let protection = MprotectFlags::READ | MprotectFlags::WRITE;
        Area { span: self.span(), protection, offset: 0, backing: Backing::File(self.token()) }
    }

    /// Makes a mapping of its file private memory again. False leaves it as it was.
    ///
    /// # Safety
    /// Nothing else may write to the area meanwhile, or change what is mapped there.
    pub(super) unsafe fn restore(&self, _: &Exclusive, area: &Area) -> bool {
        let len = area.span.len().min(self.span().len().saturating_sub(area.offset));
        let (place, aside) =
            (at(area.span.start), at(self.aside.load(Ordering::Relaxed) + area.offset));
        let writable = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the caller's promise. The range aside is ours, and takes the area's place with the same
        // bytes and the same protection.
        let put_back = || unsafe {
            mm::mprotect(place, len, area.protection | MprotectFlags::READ)?;
            mm::mprotect(aside, len, writable)?;
            aside.cast::<u8>().copy_from_nonoverlapping(place.cast(), len);
            mm::mprotect(aside, len, area.protection)?;
            mm::mremap_fixed(aside, len, len, KEEP_SOURCE, place).map(drop)
        };
        len == 0 || put_back().is_ok()
    }

    /// Its file, unless the program has closed that.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is only asked what it is, until it is known to be ours.
        let file = unsafe { BorrowedFd::borrow_raw(self.descriptor.load(Ordering::Relaxed)) };
        let inode = self.inode.load(Ordering::Relaxed);
        let is_ours = rustix::fs::fcntl_get_seals(file)
            .is_ok_and(|it| it.contains(mappable::SEALS))
            && rustix::fs::fstat(file).is_ok_and(|status| status.st_ino == inode);
        is_ours.then_some(file)
    }

    /// Frees the pages that were moved from a part of its span.
    pub(super) fn discard(&self, part: &Span) {
        let start = self.span().start;
        self.file().inspect(|file| mappable::empty(*file, part.start - start..part.end - start));
    }

    /// Closes the file. With `empty`, its pages are freed first.
    pub(super) fn close(&self, _: &Exclusive, empty: bool) {
        if empty {
            self.discard(&self.span());
        }
        // SAFETY: it is ours, and the slot is freed next.
        self.file().inspect(|file| unsafe { io::close(file.as_raw_fd()) });
    }

    pub(super) fn free(&self, _: &Exclusive) {
        // SAFETY: the range aside is ours.
        let _ = unsafe { mm::munmap(at(self.aside.load(Ordering::Relaxed)), self.span().len()) };
        self.token.store(0, Ordering::Release);
    }
}

/// Moved pages. They stay so until they are [retired](Extent::retire).
pub(crate) struct Extent(&'static Slot);

impl Extent {
    /// Moves whole pages onto a file, if that is harmless.
    ///
    /// # Safety
    /// They must be the program's to give to the device, and no other process may be writing to them.
    pub(crate) unsafe fn new(span: Span) -> Option<Self> {
        let is_wanted = span.len() <= MAX_LEN && Slot::in_use().count() < KEPT;
        if !is_wanted || fitness::has_pins() || !fitness::is_fit(&span) {
            return None;
        }
        let (file, token) = mappable::create(span.len()).ok()?;
        let inode = rustix::fs::fstat(&file).ok()?.st_ino;
        let exclusive = Exclusive::take();
        let slot = SLOTS.iter().find(|slot| slot.token() == 0)?;
        let barrier = match exclusive.halt_all() {
            true => None,
            false => Some(Barrier::around(&span)?),
        };
        // SAFETY: the caller's promise, and other threads are halted or held up.
        let aside = unsafe { exchange(&span, file.as_fd()) };
        drop(barrier);
        slot.aside.store(aside.ok()?, Ordering::Relaxed);
        slot.start.store(span.start, Ordering::Relaxed);
        slot.len.store(span.len(), Ordering::Relaxed);
        slot.descriptor.store(file.into_raw_fd(), Ordering::Relaxed);
        slot.inode.store(inode, Ordering::Relaxed);
        slot.token.store(token, Ordering::Release);
        Some(Self(slot))
    }

    pub(crate) fn span(&self) -> Span {
        self.0.span()
    }

    pub(crate) fn origin(&self) -> Origin {
        let descriptor = self.0.descriptor.load(Ordering::Relaxed) as u32;
        Origin { token: self.0.token(), descriptor, base: self.span().start as u64 }
    }

    /// Whether it has some of `span`, all of which is still where it was put.
    pub(crate) fn serves(&self, span: &Span) -> bool {
        let Some(span) = common(span, &self.span()) else { return false };
        let mut found = 0;
        Slot::each_area(|slot, area| {
            if std::ptr::eq(slot, self.0) && area.span.start == self.span().start + area.offset {
                found += area.within(&span).map_or(0, |part| part.span.len());
            }
        });
        found == span.len()
    }

    /// Ends it, if its pages can be made private again or have been unmapped. No peer may be using it.
    ///
    /// The program may have freed them already, so any thread could be using them for anything.
    pub(crate) fn retire(&self) -> bool {
        let may_restore = is_alone() && !fitness::has_pins();
        let exclusive = Exclusive::take();
        let may_restore = may_restore && exclusive.halt_all();
        let mut is_left = false;
        let is_known = Slot::each_area(|slot, area| {
            if std::ptr::eq(slot, self.0) {
                // SAFETY: no other thread runs.
                is_left |= !(may_restore && unsafe { self.0.restore(&exclusive, &area) });
            }
        });
        let is_over = is_known && !is_left;
        if is_over {
            self.0.close(&exclusive, true);
            self.0.free(&exclusive);
        }
        is_over
    }
}

/// Puts `file` in the place of some pages, with their bytes. Returns where their mapping has gone.
///
/// # Safety
/// Nothing else may touch the pages meanwhile, unless it waits at a missing one.
unsafe fn exchange(span: &Span, file: BorrowedFd<'_>) -> io::Result<usize> {
    let (place, len) = (at(span.start), span.len());
    // SAFETY: the caller's promise. Either the file or the same pages are there afterwards.
    unsafe {
        let aside = mm::mmap_anonymous(at(0), len, ProtFlags::empty(), MapFlags::PRIVATE)?;
        mm::mremap_fixed(place, len, len, KEEP_SOURCE, aside)
            .inspect_err(|_| _ = mm::munmap(aside, len))?;
        let fill = || {
            let mut left = std::slice::from_raw_parts(aside.cast::<u8>(), len);
            while !left.is_empty() {
                let written = io::write(file, left)?;
                left = left.get(written..).filter(|_| written > 0).ok_or(Errno::NOSPC)?;
            }
            let access = ProtFlags::READ | ProtFlags::WRITE;
            mm::mmap(place, len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0)
        };
        if let Err(error) = fill() {
            let _ = mm::mremap_fixed(aside, len, len, MremapFlags::MAYMOVE, place);
            return Err(error);
        }
        let _ = mm::madvise(aside, len, Advice::LinuxDontNeed);
        let _ = mm::madvise(place, len, Advice::LinuxPopulateWrite);
        Ok(aside.addr())
    }
}
