//! Telling a forked child from its parent, without a system call.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Descriptors to close in a child; -1 marks a free place.
static UNINHERITED: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    for place in &UNINHERITED {
        let fd = place.swap(-1, Ordering::Relaxed);
        if fd >= 0 {
            // A fork copies descriptors before memory, so one that is new may be missing here.
            // SAFETY: a `ParentOnly` owns it, and sees from the generation that it is closed. `errno` is
            // this thread's own.
            unsafe {
                let errno = *libc::__errno_location();
                libc::close(fd);
                *libc::__errno_location() = errno;
            }
        }
    }
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    /// This process.
    pub fn current() -> Self {
        static WATCH: Once = Once::new();
        // SAFETY: the handler only uses atomics and `close`, as a child of threads must.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked descendant of that process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }
}

/// State of which a forked child gets its own, since a thread that it lacks may hold the parent's lock.
/// No value is ever dropped.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    /// One that no process has used.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// This process's value, which starts as the default.
    pub fn get(&self) -> &T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: it is null or leaked.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| !it.0.is_inherited()) {
                return value;
            }
            // A thread that loses this race leaks one empty value.
            let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
            let _ = self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

/// A descriptor that forked children do not keep. Beyond 64 at a time, they do.
#[derive(Debug)]
pub struct ParentOnly {
    fd: ManuallyDrop<OwnedFd>,
    place: Option<&'static AtomicI32>,
    generation: Generation,
}

impl ParentOnly {
    /// Takes charge of `fd`.
    pub fn new(fd: OwnedFd) -> Self {
        let generation = Generation::current();
        let raw = fd.as_raw_fd();
        let claim = |place: &&AtomicI32| {
            place.compare_exchange(-1, raw, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        Self { fd: ManuallyDrop::new(fd), place: UNINHERITED.iter().find(claim), generation }
    }

    /// Whether this is a forked child, which may not use it.
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }
}

/// Only the process that made it may use it.
impl AsFd for ParentOnly {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(!self.generation.is_inherited());
        self.fd.as_fd()
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        match self.place {
            // The fork closed it, and the number may be somebody else's by now.
            Some(_) if self.generation.is_inherited() => return,
            Some(place) => place.store(-1, Ordering::Relaxed),
            None => {}
        }
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.fd) };
    }
}
