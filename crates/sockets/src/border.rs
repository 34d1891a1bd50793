//! Keeping this library's work apart from the program's: `errno`, panics, signals and re-entry.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, ptr};

use cordage_ring::process::restarts;
use libc::sigset_t;
use rustix::io::Errno;

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs work of this library's own, which must reach no cancellation point. `None` if it panics, or if
/// the thread is in such work already: a signal handler's calls then go straight to the kernel, which a
/// channel allows for.
#[inline]
pub fn inside<T>(work: impl FnOnce() -> T) -> Option<T> {
    if INSIDE.replace(true) {
        return None;
    }
    let saved = SavedErrno::new();
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
    saved.restore();
    INSIDE.set(false);
    result
}

/// Enters such work until [`leave`]. False if the thread is in it already.
pub fn enter() -> bool {
    !INSIDE.replace(true)
}

pub fn is_inside() -> bool {
    INSIDE.get()
}

pub fn leave() {
    INSIDE.set(false);
}

/// The program's `errno`, for a call that succeeds after steps that failed.
#[derive(Clone, Copy)]
pub struct SavedErrno(*mut c_int, c_int);

impl SavedErrno {
    #[inline]
    pub fn new() -> Self {
        // SAFETY: the location is this thread's, and always valid.
        unsafe { Self(libc::__errno_location(), *libc::__errno_location()) }
    }

    #[inline]
    pub fn restore(self) {
        // SAFETY: as above; the pointer keeps the value on its thread.
        unsafe { *self.0 = self.1 }
    }

    /// Returns a result as libc does.
    #[inline]
    pub fn finish(self, result: rustix::io::Result<usize>) -> isize {
        Self(self.0, result.err().map_or(self.1, Errno::raw_os_error)).restore();
        result.map_or(-1, |count| count as isize)
    }
}

pub fn last_error() -> Errno {
    Errno::from_raw_os_error(SavedErrno::new().1.clamp(1, 4095))
}

/// What a libc call returned.
#[inline]
pub fn checked(result: isize) -> rustix::io::Result<usize> {
    usize::try_from(result).map_err(|_| last_error())
}

/// What a C function returns when it sets `errno`.
pub trait Failed {
    const VALUE: Self;
}

macro_rules! failed {
    ($($type:ty = $value:expr),*) => {$(impl Failed for $type { const VALUE: Self = $value; })*};
}
failed!(i32 = -1, i64 = -1, isize = -1, () = (), *mut libc::FILE = ptr::null_mut());

pub fn fail<T: Failed>(errno: c_int) -> T {
    SavedErrno::new().finish(Err(Errno::from_raw_os_error(errno)));
    T::VALUE
}

/// Keeps this thread's signal handlers from running while it lives.
pub struct HeldSignals(sigset_t);

impl HeldSignals {
    pub fn new() -> Self {
        // SAFETY: all zeros is a signal set, and the calls only use the two sets.
        unsafe {
            let (mut all, mut before) = mem::zeroed::<(sigset_t, sigset_t)>();
            libc::sigfillset(&mut all);
            // The kernel kills a thread that causes one of these while it is blocked.
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGSYS, libc::SIGTRAP] {
                libc::sigdelset(&mut all, fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
            Self(before)
        }
    }

    /// The program's own mask.
    pub fn mask(&self) -> &sigset_t {
        &self.0
    }

    /// If a handler is waiting to run, whether all those that are ask for calls to be restarted.
    pub fn waiting(&self) -> Option<bool> {
        // SAFETY: all zeros is a signal set, and the calls only use sets.
        unsafe {
            let mut pending = mem::zeroed();
            libc::sigpending(&mut pending);
            restarts(|signal| {
                libc::sigismember(&pending, signal) == 1 && libc::sigismember(&self.0, signal) == 0
            })
        }
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        let saved = SavedErrno::new();
        // SAFETY: the set is valid.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
        saved.restore();
    }
}
