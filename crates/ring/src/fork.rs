//! Telling a forked child from its parent, without a system call.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Descriptors to close in a child; -1 marks a free place.
static UNINHERITED: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    for place in &UNINHERITED {
        let fd = place.swap(-1, Ordering::Relaxed);
        if fd >= 0 {
            // SAFETY: a `ParentOnly` owns it, and sees from the generation that it is closed.
            unsafe { rustix::io::close(fd) };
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

/// A descriptor that forked children do not keep. Beyond 64 at a time, they do.
#[derive(Debug)]
pub(crate) struct ParentOnly {
    fd: Option<OwnedFd>,
    place: Option<&'static AtomicI32>,
    generation: Generation,
}

impl ParentOnly {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        let generation = Generation::current();
        let raw = fd.as_raw_fd();
        let claim = |place: &&AtomicI32| {
            place.compare_exchange(-1, raw, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        Self { fd: Some(fd), place: UNINHERITED.iter().find(claim), generation }
    }
}

impl Drop for ParentOnly {
    fn drop(&mut self) {
        match self.place {
            Some(_) if self.generation.is_inherited() => {
                // The fork closed it, and the number may be somebody else's by now.
                let _ = self.fd.take().map(IntoRawFd::into_raw_fd);
            }
            Some(place) => place.store(-1, Ordering::Relaxed),
            None => {}
        }
    }
}
